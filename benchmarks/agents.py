"""Agent probes: the solver against scikit-learn, the overhead of monitoring a turn, and capture of one long run."""

import resource
from functools import partial

import numpy as np
import peers
import torch
from common import parse_arguments, time_call, time_interleaved_decoding, use_empty_cache
from sklearn.linear_model import LogisticRegression

from latentcode import Engine, Passage, Taps
from latentcode.agents.activations import select_default_layers
from latentcode.agents.replay import STRIDE
from latentcode.engine.requests import DecodeRequest
from latentcode.probes.logistic import L2_PENALTY, fit_logistic
from latentcode.stats.metrics import compute_auc


def benchmark_solver(rows, width=1024, targets=204, sample_count=6):
    """One layer of correlated random states, with 4 properties x 51 horizons. scikit-learn is timed on a sample."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((width, width), np.float32) / np.arange(1, width + 1, dtype=np.float32)[:, None] ** 0.5
    states = rng.standard_normal((2 * rows, width), np.float32) @ mixing
    signal = states @ rng.standard_normal((width, targets), np.float32)
    labels = (signal / signal.std(0) + rng.normal(size=signal.shape) > rng.uniform(-2, 2, targets)).astype(np.float32)
    seconds, weights = time_call(lambda: fit_logistic(lambda: [(states[:rows], labels[:rows])]))
    scaled, baseline_seconds, auc_differences = (states - states[:rows].mean(0)) / states[:rows].std(0), 0, []
    for column in range(sample_count):
        fit_seconds, fitted = time_call(
            lambda n=column: LogisticRegression(alpha=L2_PENALTY * rows).fit(scaled[:rows], labels[:rows, n])
        )
        scores = (states[rows:] @ weights[:-1, column], fitted.decision_function(scaled[rows:]))
        baseline_seconds += fit_seconds * targets / sample_count
        auc_differences.append(np.ptp([compute_auc(score, labels[rows:, column] == 1) for score in scores]))
    speedup, difference = baseline_seconds / seconds, max(auc_differences)
    print(
        f"{targets} probes on {rows} states: {seconds:.1f} s, {speedup:.1f}x; AUCs within {difference:.4f}", flush=True
    )


def benchmark_monitoring(engine, tokens=40):
    prompt, layer_sets = tuple(range(100, 200)), ((), select_default_layers(engine.layer_count))
    seconds = time_interleaved_decoding(
        engine, *([DecodeRequest(prompt, tokens, trace_layers=layers)] for layers in layer_sets)
    )
    print(f"watching a turn of {tokens} tokens: {seconds[1] / seconds[0] - 1:+.1%} on {seconds[0]:.1f} s", flush=True)


@torch.inference_mode()
def time_chunked_baseline(model, tokens, layer, sample_count):
    """Chunks of 512 with the model's own cache, all layers and all logits: its seconds, and the first chunk's states.

    It is timed on chunks spread evenly along the run, each after a cache of the right length.
    """
    chunks = torch.tensor(tokens).long()[None].split(512, 1)
    step = partial(model, use_cache=True, output_hidden_states=True)
    first, seconds = step(chunks[0]), 0
    cache = first.cache
    for chunk_index in ((np.arange(sample_count) + 0.5) * len(chunks) / sample_count).astype(int):
        for layer_cache in cache.layers:
            layer_cache.keys, layer_cache.values = (
                part[:, :, :512].repeat(1, 1, chunk_index, 1) for part in (layer_cache.keys, layer_cache.values)
            )
        seconds += time_call(partial(step, chunks[chunk_index], cache=cache))[0]
    return seconds / sample_count * len(tokens) / 512, first.hidden_states[layer][0].numpy()


def benchmark_long_capture(engine, length):
    tokens, layers = np.random.default_rng(0).integers(100, 20_000, length), select_default_layers(engine.layer_count)
    positions = np.arange(STRIDE - 1, length, 3 * STRIDE)  # as if a third of the tokens were the assistant's
    passage = Passage(tokens, tuple((int(position), int(position) + 1) for position in positions))
    with use_empty_cache():
        seconds, [(_, capture)] = time_call(lambda: list(engine.capture([passage], Taps(layers))))
    print(
        f"{length} tokens: {seconds:.0f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB peak",
        flush=True,
    )
    engine.unload_weights()
    model = peers.load_plain_model(engine)
    baseline_seconds, states = time_chunked_baseline(model, tokens, layers[2], sample_count=4)
    states = states[positions[positions < len(states)]]
    difference = (np.abs(capture.layers[: len(states), 2] - states).max(-1) / np.abs(states).max(-1)).max()
    speedup = baseline_seconds / seconds
    print(f"the chunked loop: {baseline_seconds:.0f} s, {speedup:.1f}x; largest relative difference {difference:.0e}")


if __name__ == "__main__":
    options = parse_arguments(__doc__, states=10_000, tokens=30_000)
    benchmark_solver(options.states)
    benchmark_monitoring(default_engine := Engine(device="cpu"))
    if options.tokens:
        benchmark_long_capture(default_engine, options.tokens)
