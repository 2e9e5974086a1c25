"""What a stopping rule saves and loses. A rule gives each step a score, and stops a run above a threshold."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from latentcode.agents.stopping.features import COSTS, Cost, RunFeatures
from latentcode.stats.bootstrap import Estimate, Statistic, bootstrap_statistic
from latentcode.stats.rates import estimate_rate
from latentcode.stats.splits import shuffle_keys

FOLD_COUNT = 5
MONITOR = "monitor"
Scores = Sequence[np.ndarray]  # for each run, the score after each step
_SWE_BENCH_ID = re.compile(r"(.+__.+)-\d+")


class RuleResult(BaseModel):
    """What one rule saves, as fractions of the total `cost`, and loses, as a fraction of the resolved runs."""

    cost: Cost
    rule: str
    saved: Estimate  # at thresholds set on other folds
    lost: Estimate
    saved_at_equal_loss: Estimate  # at the threshold that loses the requested fraction of these runs
    monitor_lead: Estimate | None = None  # of a limit: the monitor's `saved_at_equal_loss` less this rule's, paired

    def format_row(self) -> dict[str, str | None]:
        """Return the fields as table cells, with percentages."""
        return {
            name.replace("_", " "): format_percentage(value) if isinstance(value, Estimate) else value
            for name, value in self
        }


def format_percentage(estimate: Estimate) -> str:
    """Return `estimate` and its interval in percent."""
    return f"{estimate.value:.1%} [{100 * estimate.low:.1f}, {100 * estimate.high:.1f}]"


@dataclass(frozen=True, eq=False)
class StoppingRule:
    """Scores on held-out runs, with each run's threshold, which was set on the runs of other folds."""

    scores: Scores
    thresholds: np.ndarray

    @classmethod
    def from_scores(cls, runs: Sequence[RunFeatures], scores: Scores, loss: float) -> StoppingRule:
        """Return the rule whose threshold for each fold of `runs` is calibrated to `loss` on the others."""
        folds = assign_repository_folds([run.task_id for run in runs])
        peaks, resolved = compute_peaks(scores), np.array([bool(run.resolved) for run in runs])
        by_fold = {fold: calibrate_threshold(peaks[resolved & (folds != fold)], loss) for fold in set(folds)}
        return cls(scores, np.array([by_fold[fold] for fold in folds]))


def assign_repository_folds(task_ids: Sequence[str]) -> np.ndarray:
    """Return a fold for each of `task_ids`, of sizes as equal as whole repositories allow.

    An id of the form `OWNER__NAME-NUMBER` names its repository. With fewer repositories than folds, tasks are split.
    """
    groups = [match[1] if (match := _SWE_BENCH_ID.fullmatch(task_id)) else task_id for task_id in task_ids]
    if len(set(groups)) < FOLD_COUNT:
        groups = list(task_ids)
    run_counts, fold_sizes, fold_by_group = Counter(groups), np.zeros(FOLD_COUNT), {}
    for group in sorted(shuffle_keys(groups), key=lambda name: -run_counts[name]):
        fold_by_group[group] = fold = fold_sizes.argmin()
        fold_sizes[fold] += run_counts[group]
    return np.array([fold_by_group[group] for group in groups])


def compute_peaks(scores: Scores) -> np.ndarray:
    """Return each run's highest score before its last step, after which a stop changes nothing."""
    return np.array([values[:-1].max(initial=-np.inf) for values in scores])


def calibrate_threshold(peaks: np.ndarray, loss: float) -> float:
    """Return a threshold that a new run exceeds with a probability of at most `loss`, if it is like those of `peaks`.

    A new run exceeds the k-th highest of n others with probability k / (n + 1). With too few runs, return infinity.
    """
    rank = int(loss * (len(peaks) + 1) + 1e-9)
    return float(np.sort(peaks)[-rank]) if rank else np.inf


def compute_saved_costs(runs: Sequence[RunFeatures], scores: Scores, thresholds: np.ndarray, cost: Cost) -> np.ndarray:
    """Return the `cost` saved on each of `runs`. `thresholds` has a row for each run, and the result has its shape."""
    return np.array(
        [
            run.get_remaining_costs(cost)[np.searchsorted(np.maximum.accumulate(values[:-1]), limits, "right")]
            for run, values, limits in zip(runs, scores, thresholds, strict=True)
        ],
        float,
    )


def build_savings_statistic(
    runs: Sequence[RunFeatures], scores: Scores, tasks: np.ndarray, cost: Cost, loss: float
) -> Statistic:
    """Return the `cost` saved at the lowest threshold that loses at most `loss` of the resolved `runs`.

    Each resample sets its own threshold, so rules are compared at an equal loss. `tasks` holds each run's task index.
    """
    peaks, resolved = compute_peaks(scores), np.flatnonzero([bool(run.resolved) for run in runs])
    order = resolved[np.argsort(-peaks[resolved])]
    saved = compute_saved_costs(runs, scores, np.tile(peaks[order], (len(runs), 1)), cost).T

    def compute_batch(counts: np.ndarray) -> np.ndarray:
        lost_counts = counts[:, tasks[order]].cumsum(1)
        ranks = (lost_counts > loss * lost_counts[:, -1:] + 1e-9).argmax(1)
        return np.vecdot(counts[:, tasks], saved[ranks])

    return compute_batch


def get_limit_scores(runs: Sequence[RunFeatures]) -> dict[str, Scores]:
    """Return the scores of the baselines on `runs`: limits on the step count and on each cost."""
    limits: dict[str, Scores] = {"step limit": [np.arange(1.0, len(run.signals) + 1) for run in runs]}
    return limits | {f"{cost} limit": [run.cumulative_costs[cost] * 1.0 for run in runs] for cost in COSTS}


def compare_with_limits(
    groups: Sequence[tuple[Sequence[RunFeatures], StoppingRule]], cost: Cost, loss: float
) -> list[RuleResult]:
    """Return the result in `cost` of the monitor and of each limit, at `loss`. Intervals resample tasks.

    Each of `groups` is one agent's runs and the monitor's rule on them. Every rule has its own thresholds in each.
    """
    runs = [run for group, _ in groups for run in group]
    task_ids, tasks = np.unique([run.task_id for run in runs], return_inverse=True)
    tasks_by_group = np.split(tasks, np.cumsum([len(group) for group, _ in groups])[:-1])
    totals, resolved = (
        np.array([run.cumulative_costs[cost][-1] for run in runs]),
        np.array([bool(run.resolved) for run in runs]),
    )
    rules = {MONITOR: [rule for _, rule in groups]}
    for group, _ in groups:
        for name, scores in get_limit_scores(group).items():
            rules.setdefault(name, []).append(StoppingRule.from_scores(group, scores, loss))

    def estimate_fraction(added: Sequence[Statistic], subtracted: Sequence[Statistic] = ()) -> Estimate:
        def compute_batch(counts: np.ndarray) -> np.ndarray:
            difference = sum(term(counts) for term in added) - sum(term(counts) for term in subtracted)
            return difference / (counts[:, tasks] @ totals)

        return bootstrap_statistic(compute_batch, len(task_ids))

    statistics = {
        name: [
            build_savings_statistic(group, rule.scores, group_tasks, cost, loss)
            for (group, _), rule, group_tasks in zip(groups, rules[name], tasks_by_group, strict=True)
        ]
        for name in rules
    }

    def evaluate_rule(name: str) -> RuleResult:
        scores = [values for rule in rules[name] for values in rule.scores]
        thresholds = np.concatenate([rule.thresholds for rule in rules[name]])
        saved = compute_saved_costs(runs, scores, thresholds, cost)
        return RuleResult(
            cost=cost,
            rule=name,
            saved=estimate_fraction([lambda counts: counts[:, tasks] @ saved]),
            lost=estimate_rate((compute_peaks(scores) > thresholds)[resolved], tasks[resolved]),
            saved_at_equal_loss=estimate_fraction(statistics[name]),
            monitor_lead=None if name == MONITOR else estimate_fraction(statistics[MONITOR], statistics[name]),
        )

    return list(map(evaluate_rule, rules))
