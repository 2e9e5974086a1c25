"""How much of the gap between a random pick and the best one each tier closes, and how well it is calibrated.

    python benchmarks/selection.py DATA [--sets humaneval everyday small-model] [--max-groups N] [--mixed-only]
        [--probe NAME] [--input-model NAME]

Nothing was fitted or tuned on these groups. Scores and runs are cached, so it continues if it is run again.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "training"))

from selection_groups import (
    has_both_verdicts,
    read_everyday_groups,
    read_humaneval_groups,
    shuffle_groups,
    split_by_task_and_author,
)

from latentcode import Engine, LocalAuthor, Ranker, RunOptions, Sandbox, load_samples, load_tasks
from latentcode.scorers import ConsensusScorer, ExecutionScorer, LengthScorer, NgramScorer
from latentcode.stats.bootstrap import bootstrap_mean
from latentcode.stats.metrics import compute_auc, compute_top1_accuracy
from latentcode.stats.rates import estimate_gap_closed

ALL_CORRECT_STRIDE = 5  # most HumanEval groups hold only correct programs: a fifth of them stands for all
BIN_COUNT = 10


def read_weighted_groups(name, data_directory):
    if name == "everyday":
        return [(group, 1) for group in read_everyday_groups("test")]
    if name == "small-model":
        tasks = load_tasks(data_directory / "tasks/HumanEvalPlus-v0.1.10.jsonl.gz")
        samples = load_samples(Path(__file__).parents[1] / "training/granite-humaneval.jsonl.gz", tasks)
        return [(group, 1) for group in shuffle_groups(split_by_task_and_author(samples)) if has_both_verdicts(group)]
    groups = read_humaneval_groups(data_directory)
    correct = [group for group in groups if all(sample.passed for sample in group)][::ALL_CORRECT_STRIDE]
    kept = shuffle_groups(correct + [group for group in groups if not all(sample.passed for sample in group)])
    return [(group, ALL_CORRECT_STRIDE if all(sample.passed for sample in group) else 1) for group in kept]


def select_first_mixed_groups(weighted_groups):
    first_groups = {}
    for group, _ in weighted_groups:
        if has_both_verdicts(group):
            first_groups.setdefault(group[0].task, group)
    return [(group, 1) for group in first_groups.values()]


def separate_tasks(groups):
    """Give each group a task of its own, so that one call ranks them all apart."""
    tasks = [replace(group[0].task, task_id=f"{group[0].task.task_id}#{index}") for index, group in enumerate(groups)]
    return [replace(sample, task=task) for task, group in zip(tasks, groups, strict=True) for sample in group]


def print_gaps(values_by_name, groups):
    offsets = np.cumsum(list(map(len, groups)))[:-1]
    mixed = [index for index, group in enumerate(groups) if has_both_verdicts(group)]
    passed = [np.array([sample.passed for sample in groups[index]]) for index in mixed]
    chance, task_ids = [own.mean() for own in passed], [groups[index][0].task.task_id for index in mixed]
    print(f"{len(mixed)} groups of {len(set(task_ids))} tasks are mixed; a random pick passes {np.mean(chance):.0%}")
    metrics = {}
    for name, values in values_by_name.items():
        scores = np.split(np.nan_to_num(np.array(values, float), nan=-np.inf), offsets)
        picked, aucs = metrics[name] = tuple(
            [metric(scores[index], own) for index, own in zip(mixed, passed, strict=True)]
            for metric in (compute_top1_accuracy, compute_auc)
        )
        gap, auc = estimate_gap_closed(picked, chance, task_ids), bootstrap_mean(aucs, task_ids)
        print(f"  {name:28} gap closed {gap}  AUC {auc}")
    for name in ("rank", "rank --run"):
        picked, aucs = np.subtract(metrics[name], metrics[f"{name}, no probe"])
        gap, auc = bootstrap_mean(picked / (1 - np.mean(chance)), task_ids), bootstrap_mean(aucs, task_ids)
        print(f"  the probe's paired lead in {name}: gap closed {gap}  AUC {auc}")


def print_calibration(name, picks, weights):
    """The error is the mean gap between probability and pass rate, in ten bins of equal width."""
    probabilities = np.array([pick.probability or 0 for pick in picks])
    passed, weights = np.array([pick.sample.passed for pick in picks]), np.array(weights)
    bins = np.minimum(probabilities * BIN_COUNT, BIN_COUNT - 1).astype(int)
    error = np.abs(np.bincount(bins, weights * (probabilities - passed))).sum() / weights.sum()
    order = np.argsort(-probabilities, kind="stable")
    surer = order[np.cumsum(weights[order]) <= weights.sum() / 2]
    print(
        f"  {name:24} calibration error {error:.3f}; mean probability {np.average(probabilities, weights=weights):.2f}"
        f", pass rate {np.average(passed, weights=weights):.2f}; the surer half holds"
        f" {(~passed[surer]).sum()} of {(~passed).sum()} incorrect picks"
    )


def measure_set(weighted_groups, ranker, run):
    groups, weights = zip(*weighted_groups, strict=True)
    samples = separate_tasks(groups)
    executed = ExecutionScorer(run).score_samples(samples)
    results = {"rank --run": ranker.rank_samples(samples, run=run), "rank": ranker.rank_samples(samples)}
    values = {
        name + suffix: [
            sum(term for key, term in item.evidence.terms.items() if key != omitted) if item.evidence.terms else None
            for item in own
        ]
        for name, own in results.items()
        for suffix, omitted in (("", None), (", no probe", "probe"))
    }
    values |= {
        "examples alone": [score.components.get("examples") for score in executed],
        "majority vote": [score.components.get("majority") for score in executed],
        "consensus": [score.value for score in ConsensusScorer().score_samples(samples)],
        "probe": [result.score for result in results["rank"]],
        "log-probability": [result.components.get("mean_logprob") for result in results["rank"]],
        "shorter": [score.value for score in LengthScorer().score_samples(samples)],
        "character n-grams": [
            score.value for score in NgramScorer().score_samples([sample for group in groups for sample in group])
        ],
    }
    print_gaps({name: own for name, own in values.items() if set(own) != {None}}, groups)
    for name, own in results.items():
        picks = {result.sample.task: result for result in own if result.rank == 1}
        pairs = [
            (picks[task], weight)
            for task, weight in zip(dict.fromkeys(sample.task for sample in samples), weights, strict=True)
            if task in picks
        ]
        print_calibration(name, *zip(*pairs, strict=True))
        mixed = {sample.task for sample in samples if sample.passed} & {
            sample.task for sample in samples if not sample.passed
        }
        if len(mixed) < len(groups):
            print_calibration(
                "  mixed groups only", *zip(*(pair for pair in pairs if pair[0].sample.task in mixed), strict=True)
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=["humaneval", "everyday", "small-model"])
    parser.add_argument("--max-groups", type=int)
    parser.add_argument("--input-model", help="a local model that writes more inputs")
    parser.add_argument("--mixed-only", action="store_true", help="only each task's first group with both verdicts")
    parser.add_argument("--probe")
    options = parser.parse_args()
    backend = LocalAuthor(Engine(options.input_model, dtype="fastest")) if options.input_model else None
    with Sandbox() as sandbox:
        for name in options.sets:
            print(f"{name}:")
            weighted_groups = read_weighted_groups(name, options.data_directory)
            selected = select_first_mixed_groups(weighted_groups) if options.mixed_only else weighted_groups
            measure_set(selected[: options.max_groups], Ranker.load(options.probe), RunOptions(sandbox, backend))


if __name__ == "__main__":
    main()
