"""The directions sweep against the authors' method, and mutants against a tuned plain loop."""

from collections import Counter

import numpy as np
import peers
from common import capture_all_layers, parse_arguments, time_call, use_empty_cache

from latentcode import Engine, Sandbox, load_samples, load_tasks, mutate
from latentcode.probes.activations import build_passage
from latentcode.probes.config import NEUTRAL, ProbeConfig
from latentcode.probes.directions import DIRECTION_METHODS
from latentcode.ranking.studies.candidate_sets import (
    assign_task_folds,
    build_candidate_sets,
    build_outer_splits,
    equalize_sizes,
    normalize_program,
    truncate_sets,
)
from latentcode.ranking.studies.corpus import FRAMINGS, POOLINGS
from latentcode.ranking.studies.sweep import SweepConfig, run_sweep


def run_authors_fold(engine, model, split):
    """Extract this fold's programs under each framing, then test every configuration on them."""

    def extract_activations(sets, framing):
        correct, wrong = (ProbeConfig(framing=template, readouts=POOLINGS, layers=()) for template in FRAMINGS[framing])
        passages = [
            build_passage(engine, wrong if index else correct, candidates.task, code)
            for candidates in sets
            for index, code in enumerate((candidates.correct, *candidates.wrong))
        ]
        activations = peers.capture_like_papers(model, passages)
        return activations.reshape(len(sets), -1, *activations.shape[1:])  # [tasks, programs, poolings, layers, width]

    train = {framing: extract_activations(split.train, framing) for framing in FRAMINGS}
    held_out = {
        framing: [extract_activations(part, framing) for part in (split.validation, split.test)]
        for framing in ("neutral", "concept")
    }
    accuracies = {}
    for config in (
        SweepConfig(m, r, f, t) for m in DIRECTION_METHODS for r in POOLINGS for f in FRAMINGS for t in held_out
    ):
        readout, pairs = POOLINGS.index(config.readout), train[config.fit_framing]
        by_layer = (pairs[:, 0, readout] - pairs[:, 1, readout]).transpose(1, 0, 2)
        directions = np.array([DIRECTION_METHODS[config.method](layer, np.ones(len(layer))) for layer in by_layer])
        validation, test = (
            np.einsum("tpld,ld->ltp", part[:, :, readout], directions) for part in held_out[config.test_framing]
        )
        wins = (validation[..., 0] > validation[..., 1]).sum(1)
        accuracies[config] = (test[np.flatnonzero(wins == wins.max())[-1]].argmax(1) == 0).mean()
    return accuracies


def benchmark_sweep(engine, model, samples, count):
    sets = equalize_sizes(build_candidate_sets(samples, "paper"))[:count]
    splits = build_outer_splits(truncate_sets(sets), truncate_sets(sets), sets, assign_task_folds(sets, 0))
    with use_empty_cache():
        seconds, results = time_call(lambda: run_sweep(engine, {"": splits}, list(FRAMINGS)))
    fold_seconds, expected = time_call(lambda: run_authors_fold(engine, model, splits[0]))
    match_count = sum(
        np.isclose(np.nanmean(trials[0].top1), expected[config]) for config, trials in results[""].directions.items()
    )
    print(f"sweep of {count} tasks: {seconds:.0f} s; the authors' method {fold_seconds:.0f} s per fold", end=", ")
    print(
        f"so {10 * fold_seconds / seconds:.0f}x; {match_count} of {len(expected)} accuracies equal on that fold",
        flush=True,
    )


def benchmark_mutants(engine, model, tasks, count):
    with use_empty_cache(), Sandbox() as sandbox:
        seconds, result = time_call(lambda: mutate(tasks, sandbox))
    mutated = Counter(mutant.task for mutant in result.killed)
    counts = dict(result.outcome_counts)
    print(f"all mutants: {seconds:.0f} s, {counts}, in {len(mutated)} tasks, skipped {result.skipped}")
    print(Counter(mutant.operator for mutant in result.killed).most_common())
    tasks = list(mutated)[7::50][:count]
    config = ProbeConfig(framing=NEUTRAL, readouts=POOLINGS, layers=())
    passages = [
        build_passage(engine, config, m.task, normalize_program(m.task, m.code))
        for m in result.killed
        if m.task in tasks
    ]
    (seconds, actual), (baseline_seconds, expected) = (
        time_call(lambda: capture_all_layers(engine, passages)),
        time_call(lambda: peers.capture_with_hooks(model, passages)),
    )
    error = (np.abs(actual - expected).max(-1) / np.abs(expected).max(-1)).max()
    print(
        f"{len(passages)} mutants of {count} tasks: {seconds:.1f} s, {baseline_seconds / seconds:.1f}x the tuned loop",
        end="; ",
    )
    print(f"largest relative difference {error:.1e}", flush=True)


if __name__ == "__main__":
    options = parse_arguments(__doc__, tasks=20, mutated_tasks=3)
    humaneval = load_tasks(options.data / "tasks/HumanEval.jsonl.gz")
    engine = Engine(device="cpu")
    engine.model_runner.compress_weights()  # loading stays outside the timers
    model = peers.load_plain_model(engine)
    capture_all_layers(
        engine,
        [build_passage(engine, ProbeConfig(framing=NEUTRAL, readouts=POOLINGS, layers=()), next(iter(humaneval)), "x")],
    )
    benchmark_mutants(engine, model, humaneval, options.mutated_tasks)
    graded = load_samples(options.data / "samples/humaneval/one-model-20-per-task.jsonl.gz", humaneval)
    benchmark_sweep(engine, model, graded, options.tasks)
