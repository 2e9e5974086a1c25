"""Ranking five 100-token candidates with a 3B model, against llama.cpp's prompt processing of as many tokens.

`--gguf` is the model converted to Q8_0. Besides the large probe, it times probes with random weights,
which cost the same as fitted ones. llama-bench runs every layer, and computes logits for the last token only.
"""

import json
import subprocess

import numpy as np
import torch
from common import COMMAND, load_candidates, measure_process, parse_arguments, time_call, use_empty_cache

from latentcode import Engine, Probe, Ranker
from latentcode.engine.trie import Trie
from latentcode.jobs.cache import DiskCache
from latentcode.probes.activations import build_passage
from latentcode.probes.config import AS_WRITTEN, ProbeConfig
from latentcode.probes.serialization import ModelIdentity

CANDIDATE_TOKENS = 100


def create_random_probe(engine, layer, logprobs):
    config = ProbeConfig(framing=AS_WRITTEN, readouts=("mean", "last"), layers=(layer,), logprobs=logprobs)
    card = Probe.load("small").card.model_copy(update={"model": ModelIdentity.from_engine(engine), "recipe": config})
    return Probe(card, np.random.default_rng(0).standard_normal((2, engine.config.hidden_size), np.float32))


def select_candidates(engine, data):
    """Return the task and the five programs whose lengths are closest to `CANDIDATE_TOKENS`."""

    def measure_deviation(code):
        return abs(len(engine.chat.tokenizer.encode(code)) - CANDIDATE_TOKENS)

    groups = [(task, sorted(codes, key=measure_deviation)[:5]) for task, codes in load_candidates(data)]
    return min(groups, key=lambda group: sum(map(measure_deviation, group[1])))


def time_llama_bench(options, token_count):
    """Return the seconds that llama.cpp takes for `token_count` tokens, after its own warm-up."""
    arguments = {"-m": options.gguf, "-p": token_count, "-n": 0, "-r": 1, "-t": torch.get_num_threads(), "-o": "json"}
    command = [options.llama_bench, *(str(part) for argument in arguments.items() for part in argument)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)[0]["avg_ns"] / 1e9


def main():
    options = parse_arguments(__doc__, model="HuggingFaceTB/SmolLM3-3B", gguf="", llama_bench="llama-bench")
    engine = Engine(options.model, device="cpu", dtype="fastest")
    task, codes = select_candidates(engine, options.data)
    probes = {
        "middle layer": create_random_probe(engine, engine.layer_count // 2, logprobs=False),
        "all layers": create_random_probe(engine, engine.layer_count, logprobs=False),
        "all layers and log-probabilities": create_random_probe(engine, engine.layer_count, logprobs=True),
    }
    sequences = [build_passage(engine, probes["all layers"].card.recipe, task, code).tokens for code in codes]
    distinct_count = len(Trie(sequences))
    print(f"{engine.dtype}: {sum(map(len, sequences))} tokens, {distinct_count} distinct", flush=True)

    with use_empty_cache() as directory:
        for index, code in enumerate(codes):
            (directory / f"{index}.py").write_text(code)
        (directory / "task.md").write_text(task.prompt)
        arguments = [*directory.glob("*.py"), "--spec", directory / "task.md", "--probe", "large"]
        description = measure_process(COMMAND, "rank", *arguments, "--json")[1]
        print(f"first `rank` with the large probe, with hashing and quantizing: {description}", flush=True)
        (directory / "task.md").write_text(f"Solve this task.\n\n{task.prompt}")  # so that no result is cached
        print(f"a later `rank`: {measure_process(COMMAND, 'rank', *arguments, '--json')[1]}", flush=True)
        if not options.gguf:
            return
        *_, largest_probe = probes.values()
        DiskCache("activations").clear()
        seconds = time_call(lambda: Ranker(largest_probe, engine).rank("Return 1.", ["def f():\n    return 1"]))[0]
        print(f"loading the cached weights and ranking one short program: {seconds:.1f} s", flush=True)
        timings = {
            name: time_call(lambda probe=probe: Ranker(probe, engine).rank(task, codes))[0]
            for name, probe in probes.items()
        }
    engine.unload_weights()
    llama_seconds = time_llama_bench(options, distinct_count)
    print(f"llama.cpp, the distinct tokens: {llama_seconds:.1f} s, {distinct_count / llama_seconds:.0f} tokens/s")
    for name, seconds in timings.items():
        print(f"latentcode, {name}: {seconds:.1f} s, {llama_seconds / seconds:.2f}x")


if __name__ == "__main__":
    main()
