"""Statistics of graded runs: pass@k of one run, and the paired difference between two."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from latentcode.data.io import PathLike, Row
from latentcode.data.samples import read_sample_rows
from latentcode.errors import InputError
from latentcode.stats.bootstrap import Estimate
from latentcode.stats.metrics import compute_pass_at_k
from latentcode.stats.paired import (
    compute_mcnemar_p_value,
    compute_newcombe_interval,
    compute_sign_flip_p_value,
    compute_wilson_interval,
)
from latentcode.stats.rates import can_bootstrap, estimate_rate, estimate_rate_difference

VerdictsByTask = Mapping[str, Sequence[bool]]  # by task id; programs that could not be judged are omitted


def group_verdicts_by_task(verdicts: Iterable[tuple[str, bool | None]]) -> VerdictsByTask:
    """Group (task id, passed) pairs by task id. A verdict of None is omitted, but its task is kept."""
    verdicts_by_task: dict[str, list[bool]] = defaultdict(list)
    for task_id, passed in verdicts:
        verdicts_by_task[task_id] += [] if passed is None else [passed]
    return dict(verdicts_by_task)


def estimate_pass_rates(verdicts_by_task: VerdictsByTask) -> dict[int, Estimate]:
    """Return pass@k by k, for 1, 5, 10, 100 and the smallest sample count of a judged task, up to that count."""
    judged = [passed for passed in verdicts_by_task.values() if passed]
    min_count = min(map(len, judged), default=0)
    rates = {}
    for k in sorted(k for k in {1, 5, 10, 100, min_count} if 1 <= k <= min_count):
        per_task = [compute_pass_at_k(len(passed), sum(passed), k) for passed in judged]
        is_binary = set(per_task) <= {0, 1}
        rates[k] = compute_wilson_interval(sum(per_task), len(per_task)) if is_binary else estimate_rate(per_task)
    return rates


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `before` and `after` are mean pass rates, and the lists hold omitted task ids."""

    tasks: int
    before: float
    after: float
    gains: int  # tasks whose pass rate rose
    losses: int
    p: float
    difference: Estimate
    method: str
    only_before: list[str]
    only_after: list[str]
    unjudged: list[str]

    def to_row(self) -> Row:
        """Return the output row of `latentcode compare`."""
        difference = self.difference
        return {**vars(self), "difference": difference.value, "interval": [difference.low, difference.high]}


def compare(before: PathLike, after: PathLike) -> Comparison:
    """Compare the graded files `before` and `after` on the tasks that both judged.

    Raises `InputError` if a file is not graded, or if the files have no judged task in common.
    """
    baseline, updated = _load_verdicts(before), _load_verdicts(after)
    baseline, updated = _align_mbpp_ids(baseline, updated), _align_mbpp_ids(updated, baseline)
    shared = sorted(baseline.keys() & updated.keys())
    paired = [task_id for task_id in shared if baseline[task_id] and updated[task_id]]
    if not paired:
        raise InputError(f"{before} and {after} have no judged task in common. Grade both on the same tasks.")
    old, new = (
        np.array([sum(verdicts[task_id]) / len(verdicts[task_id]) for task_id in paired])
        for verdicts in (baseline, updated)
    )
    gains, losses = int((new > old).sum()), int((new < old).sum())
    if all(len(verdicts[task_id]) == 1 for verdicts in (baseline, updated) for task_id in paired):
        method, p = "exact McNemar, Newcombe interval", compute_mcnemar_p_value(gains, losses)
        difference = compute_newcombe_interval(gains, losses, len(paired))
    else:
        method = "sign flips and bootstrap over tasks" if can_bootstrap(new - old) else "sign flips, Newcombe interval"
        p, difference = compute_sign_flip_p_value(new - old), estimate_rate_difference(new - old)
    return Comparison(
        tasks=len(paired),
        before=float(old.mean()),
        after=float(new.mean()),
        gains=gains,
        losses=losses,
        p=p,
        difference=difference,
        method=method,
        only_before=sorted(baseline.keys() - updated.keys()),
        only_after=sorted(updated.keys() - baseline.keys()),
        unjudged=sorted(set(shared) - set(paired)),
    )


def _load_verdicts(path: PathLike) -> VerdictsByTask:
    rows = list(read_sample_rows(path))
    for location, row, fields in rows:
        if fields.passed is None and "passed" not in row:
            raise InputError(f"{location}: no 'passed' field. Run `latentcode grade` on this file first.")
    return group_verdicts_by_task((fields.task_id, fields.passed) for _, _, fields in rows)


def _align_mbpp_ids(verdicts: VerdictsByTask, other: VerdictsByTask) -> VerdictsByTask:
    """Rename MBPP's id `2` in `verdicts` to MBPP+'s `Mbpp/2`, where `other` uses that form."""
    unmatched_ids = other.keys() - verdicts.keys()
    renamed = {task_id for task_id in verdicts.keys() - other.keys() if f"Mbpp/{task_id}" in unmatched_ids}
    return {f"Mbpp/{task_id}" if task_id in renamed else task_id: passed for task_id, passed in verdicts.items()}
