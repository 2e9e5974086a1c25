"""How `rank` and `fit` scale, what the default probe config costs, and how fast the command starts.

`--only baseline` times the whole `rank` command against plain_transformers.py, and `--only fit` a large fit.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from common import COMMAND, load_candidates, measure_process, parse_arguments, time_call, use_empty_cache

from latentcode import Engine, Probe, Ranker, Sample, write_rows
from latentcode.probes.config import NEUTRAL, ProbeConfig

LARGE_FIT_SCRIPT = """
import numpy as np
from latentcode.probes.estimators import TrainingSet, fit_ridge
from latentcode.probes.activation_store import ActivationStore
rows, rng = np.arange(100_000), np.random.default_rng(0)
with ActivationStore(len(rows)) as store:
    for row in rows:
        store.write_row(row, rng.standard_normal((1, 4096), np.float32) + (row % 2) * 0.05)
    data = TrainingSet(rows, rows % 2 == 1, rows // 8, (rows // 8).astype(str), np.zeros((len(rows), 1)))
    fit_ridge(store, data, 0)
"""


def measure_rank_command(title, groups, data, repeat=False):
    with use_empty_cache() as directory:
        rows = [{"task_id": task.task_id, "solution": code} for task, codes in groups for code in codes]
        write_rows(directory / "samples.jsonl", rows)
        command = [
            COMMAND,
            "rank",
            directory / "samples.jsonl",
            "--tasks",
            data / "tasks/HumanEval.jsonl.gz",
            "--json",
            "--probe",
            "small",
        ]
        seconds, description = measure_process(*command)
        print(f"{title}: {description}", flush=True)
        if repeat:
            print(f"  again, cached: {measure_process(*command)[1]}", flush=True)
    return seconds


def compare_with_transformers(groups, data):
    """Time whole processes. The cache is empty, so `rank` also hashes and quantizes the weights."""
    seconds = measure_rank_command(f"rank, {len(groups)} tasks x 8", groups, data)
    script, model_directory = Path(__file__).with_name("plain_transformers.py"), Engine().checkpoint.directory
    for name, texts in (
        ("programs alone", [code for _, codes in groups for code in codes]),
        ("each with its task", [task.prompt + code for task, codes in groups for code in codes]),
    ):
        with use_empty_cache() as directory:
            (texts_path := directory / "texts.json").write_text(json.dumps(texts))
            baseline_seconds, description = measure_process(sys.executable, script, model_directory, texts_path)
        print(f"transformers, {name}: {description}, {baseline_seconds / seconds:.2f}x", flush=True)


def measure_config_cost(groups):
    """Time the small probe against last-token activations of every layer, in process and without loading."""
    ranker = Ranker.load("small")
    layers = tuple(range(1, ranker.engine.layer_count + 1))
    card = ranker.probe.card.model_copy(
        update={"recipe": ProbeConfig(framing=NEUTRAL, readouts=("last",), layers=layers)}
    )
    baseline = replace(ranker, probe=Probe(card, np.zeros((len(layers), ranker.engine.config.hidden_size))))
    ranker.engine.model_runner.compress_weights()
    seconds = []
    for timed_ranker, timed_groups in ((ranker, groups[:1]), (ranker, groups), (baseline, groups)):
        with use_empty_cache():
            samples = [Sample(task, code) for task, codes in timed_groups for code in codes]
            seconds.append(time_call(partial(timed_ranker.rank_samples, samples))[0])
    print(f"library, {len(groups)} tasks: {seconds[1]:.1f} s, {seconds[1] / seconds[2] - 1:+.0%} on states alone")


def main():
    options = parse_arguments(__doc__, tasks=5, only="")
    if options.only == "baseline":
        compare_with_transformers(load_candidates(options.data)[: options.tasks], options.data)
        return
    if options.only == "fit":
        with use_empty_cache():
            print(
                "fit, 100,000 programs, one block of width 4,096:",
                measure_process(sys.executable, "-c", LARGE_FIT_SCRIPT)[1],
            )
        return
    print(f"--help: {np.median([measure_process(COMMAND, '--help')[0] for _ in range(9)]):.2f} s")
    with use_empty_cache():
        print(f"demo: {measure_process(COMMAND, 'demo')[1]}; again: {measure_process(COMMAND, 'demo')[1]}")
    groups = load_candidates(options.data)
    large_input = sorted(groups[: 10 * options.tasks], key=lambda group: len(group[0].prompt) + sum(map(len, group[1])))
    small_input = large_input[5::10]  # of the same mix of lengths
    measure_rank_command(f"{len(small_input)} tasks x 8", small_input, options.data, repeat=True)
    measure_rank_command(f"{len(large_input)} tasks x 8", large_input, options.data)
    measure_rank_command(
        "1 task x 200", [(groups[0][0], [code for _, codes in groups[:25] for code in codes])], options.data
    )
    measure_config_cost(small_input)


if __name__ == "__main__":
    main()
