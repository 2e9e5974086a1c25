"""How int8 changes the small probe's AUC and the mean log-probability, on HumanEval samples that it never saw."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from common import parse_arguments

from latentcode import Ranker, load_samples, load_tasks
from latentcode.languages import normalize_sample
from latentcode.stats.bootstrap import bootstrap_mean
from latentcode.stats.metrics import compute_auc
from latentcode.stats.splits import shuffle_keys

SAMPLES = Path(__file__).parents[1] / "training/granite-humaneval.jsonl.gz"


def load_mixed_groups(data):
    """Return the distinct parsable samples of each task that has both outcomes, in a fixed random order of tasks."""
    groups = defaultdict(dict)
    for sample in load_samples(SAMPLES, load_tasks(data / "tasks/HumanEvalPlus-v0.1.10.jsonl.gz")):
        if code := normalize_sample(sample).code:
            groups[sample.task.task_id].setdefault(code, sample)
    ordered = [list(groups[task_id].values()) for task_id in shuffle_keys(list(groups))]
    return [group for group in ordered if {sample.passed for sample in group} == {True, False}]


def format_mean(per_task):
    estimate = bootstrap_mean(per_task)
    return f"{estimate.value:+.4f} [{estimate.low:+.4f}, {estimate.high:+.4f}]"


def main():
    options = parse_arguments(__doc__, tasks=200)
    groups = load_mixed_groups(options.data)[: options.tasks]
    samples = [sample for group in groups for sample in group]
    passed = np.array([sample.passed for sample in samples])
    task_rows = np.split(np.arange(len(samples)), np.cumsum(list(map(len, groups)))[:-1])
    print(f"{len(groups)} tasks, {len(samples)} programs", flush=True)
    scores, logprobs, aucs = {}, {}, {}
    for dtype in ("int8", "float32"):
        results = Ranker.load("small", device="cpu", dtype=dtype).scorer.score_samples(samples)
        scores[dtype] = np.array([result.value for result in results])
        logprobs[dtype] = np.array([result.components["mean_logprob"] for result in results])
        aucs[dtype] = np.array([compute_auc(scores[dtype][rows], passed[rows]) for rows in task_rows])
        print(
            f"{dtype}: AUC within tasks {aucs[dtype].mean():.4f}, pooled {compute_auc(scores[dtype], passed):.4f}; "
            f"mean log-probability {logprobs[dtype].mean():.4f}",
            flush=True,
        )
    changes = logprobs["int8"] - logprobs["float32"]
    task_changes = [changes[rows].mean() / logprobs["float32"].mean() for rows in task_rows]
    print(f"change in AUC within tasks: {format_mean(aucs['int8'] - aucs['float32'])}")
    print(f"relative change in mean log-probability: {format_mean(task_changes)}")
    print(f"median relative change in one program's: {np.median(np.abs(changes / logprobs['float32'])):.4f}")
    errors = scores["int8"] - scores["float32"]
    print(f"score error: mean {errors.mean():+.4f}, SD {errors.std():.4f}; score SD {scores['float32'].std():.4f}")
    same_count = sum(scores["int8"][rows].argmax() == scores["float32"][rows].argmax() for rows in task_rows)
    print(f"same top score in {same_count} of {len(groups)} tasks")


if __name__ == "__main__":
    main()
