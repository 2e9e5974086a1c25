"""Capture against a tuned nnsight loop, on the same tokens and layers. `--all-baselines 1` adds slower loops."""

from functools import partial

import numpy as np
import peers
import torch
from common import capture_all_layers, load_candidates, parse_arguments, time_call
from nnsight import NNsight

from latentcode import Engine, Passage
from latentcode.engine.trie import Trie
from latentcode.probes.activations import build_passage
from latentcode.probes.config import NEUTRAL, ProbeConfig


def time_warm_call(function):
    """Return the seconds of the second of two calls of `function`."""
    function()
    return time_call(function)[0]


def tune_nnsight(engine, passages):
    """Return the name and the capture function of nnsight in its fastest dtype and batch size on `passages`."""
    models = {dtype: NNsight(peers.load_plain_model(engine, dtype)) for dtype in (torch.float32, torch.bfloat16)}
    short = [Passage(passages[0].tokens[:32], ((0, 32),))]
    dtype = min(models, key=lambda dtype: time_warm_call(partial(peers.capture_with_nnsight, models[dtype], short, 1)))
    capture = partial(peers.capture_with_nnsight, models[dtype])
    batch_size = min((1, 2, 4), key=lambda size: time_call(partial(capture, passages, size))[0])
    return f"nnsight ({dtype}, batch {batch_size})", partial(capture, batch_size=batch_size)


def main():
    options = parse_arguments(__doc__, tasks=20, single_tasks=20, dtype="fastest", all_baselines=0)
    engine, config = (
        Engine(device="cpu", dtype=options.dtype),
        ProbeConfig(framing=NEUTRAL, readouts=("mean", "last"), layers=()),
    )
    *groups, warmup = [
        [build_passage(engine, config, task, code) for code in codes]
        for task, codes in load_candidates(options.data)[: max(options.tasks, options.single_tasks) + 1]
    ]
    baselines, engines = dict([tune_nnsight(engine, warmup[:4])]), [engine]
    if options.all_baselines:
        engines.append(Engine(device="cpu", dtype="float32"))
        baselines["latentcode in float32"] = partial(capture_all_layers, engines[1])
        baselines["the papers' loop"] = partial(peers.capture_like_papers, peers.load_plain_model(engines[1]))
    for warmed_engine in engines:  # loading stays outside the timers
        warmed_engine.model_runner.compress_weights()
        capture_all_layers(warmed_engine, warmup[:1])

    for title, passages in (
        (f"{options.tasks} tasks x 8", [passage for group in groups[: options.tasks] for passage in group]),
        (f"{options.single_tasks} tasks x 1", [group[0] for group in groups[: options.single_tasks]]),
    ):
        distinct_count = len(Trie([passage.tokens for passage in passages]))
        print(f"\n{title}: {sum(len(passage.tokens) for passage in passages)} tokens, {distinct_count} distinct")
        seconds, actual = time_call(partial(capture_all_layers, engine, passages))
        print(f"latentcode ({engine.dtype}): {seconds:.1f} s, {distinct_count / seconds:.0f} distinct tokens/s")
        for name, capture_baseline in baselines.items():
            baseline_seconds, expected = time_call(partial(capture_baseline, passages))
            errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            print(
                f"{name}: {baseline_seconds:.1f} s, {baseline_seconds / seconds:.2f}x; "
                f"relative difference of a vector: mean {errors.mean():.1e}, largest {errors.max():.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
