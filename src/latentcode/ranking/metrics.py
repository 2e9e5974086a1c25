"""Within-task metrics of scores. Arrays have one entry for each program, and `groups` holds its task's index."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from latentcode.probes.grouping import split_group_indices, split_mixed_groups
from latentcode.ranking.results import ScorerMetrics
from latentcode.stats.bootstrap import Estimate
from latentcode.stats.metrics import compute_auc, compute_best_of_n_accuracy, compute_top1_accuracy
from latentcode.stats.rates import estimate_gap_closed, estimate_rate, estimate_rate_difference

_MAX_CURVE_LENGTH = 32


def compute_scorer_metrics(
    subset: str, scores_by_name: Mapping[str, np.ndarray], passed: np.ndarray, groups: np.ndarray
) -> Iterator[ScorerMetrics]:
    """Yield the metrics of each scorer in `scores_by_name`, labeled `subset`. Leads are those of the first scorer."""
    tasks = split_mixed_groups(passed, groups)
    metrics = (compute_auc, compute_top1_accuracy)
    values_by_name = {
        name: np.array([[metric(scores[rows], passed[rows]) for rows in tasks] for metric in metrics])
        for name, scores in scores_by_name.items()
    }
    for name, values in values_by_name.items() if tasks else ():
        leads = next(iter(values_by_name.values())) - values
        gap_closed = estimate_gap_closed(values[1], [passed[rows].mean() for rows in tasks])
        (auc, top1), (auc_lead, top1_lead) = map(estimate_rate, values), map(estimate_rate_difference, leads)
        yield ScorerMetrics(subset, name, len(tasks), auc, top1, auc_lead, top1_lead, gap_closed)


def compute_best_of_n_curve(
    scores: np.ndarray, passed: np.ndarray, groups: np.ndarray, uniform_verdicts: Sequence[float]
) -> list[Estimate]:
    """Return the best-of-N pass rate under `scores`, for N from 1. A task with fewer than N samples uses all.

    `uniform_verdicts` has a 1 or a 0 for each further task whose samples all pass or all fail.
    """
    tasks, curve = split_group_indices(groups), []
    for n in range(1, min(_MAX_CURVE_LENGTH, max(map(len, tasks))) + 1):
        pass_rates = (compute_best_of_n_accuracy(scores[rows], passed[rows], min(n, len(rows))) for rows in tasks)
        curve.append(estimate_rate([*uniform_verdicts, *pass_rates]))
    return curve
