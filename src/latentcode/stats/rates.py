"""Confidence intervals for rates and their paired differences, valid for any number of tasks."""

import numpy as np
from numpy.typing import ArrayLike

from latentcode.stats.bootstrap import Estimate, bootstrap_mean, bootstrap_statistic
from latentcode.stats.paired import compute_newcombe_interval, compute_wilson_interval

_MIN_BOOTSTRAP_TASKS = 30


def can_bootstrap(values: ArrayLike, groups: ArrayLike | None = None) -> bool:
    """Return whether `values` vary and cover at least 30 tasks or `groups`. If not, a bootstrap is far too narrow."""
    return _count_units(values, groups) >= _MIN_BOOTSTRAP_TASKS and len(np.unique(values)) > 1


def estimate_rate(rates: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Return the mean of `rates` with a bootstrap interval if `can_bootstrap`, else a Wilson interval.

    Args:
        rates: One value in [0, 1] per task. For fractional values the Wilson interval is conservative.
        groups: The cluster of each value, if the values are not independent. A cluster counts as one observation.
    """
    if can_bootstrap(rates, groups):
        return bootstrap_mean(rates, groups)
    count = _count_units(rates, groups)
    return compute_wilson_interval(_scale_sum(np.asarray(rates, float), count), count)


def estimate_rate_difference(differences: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Return the mean of `differences` with a bootstrap interval if `can_bootstrap`, else a Newcombe interval.

    Args:
        differences: The paired difference of two rates on each task, in [-1, 1].
        groups: As for `estimate_rate`.
    """
    if can_bootstrap(differences, groups):
        return bootstrap_mean(differences, groups)
    values, count = np.asarray(differences, float), _count_units(differences, groups)
    return compute_newcombe_interval(_scale_sum(values.clip(0), count), _scale_sum((-values).clip(0), count), count)


def _count_units(values: ArrayLike, groups: ArrayLike | None) -> int:
    return np.size(values) if groups is None else len(np.unique(groups))


def _scale_sum(values: np.ndarray, count: int) -> float:
    """Return the sum that `count` observations with the mean of `values` have. Rounding never exceeds `count`."""
    return min(float(values.sum() * (count / len(values))), count)


def estimate_gap_closed(picked: ArrayLike, chance: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Return (picked - random) / (best possible - random), for tasks on which the best possible pick passes.

    `picked` and `chance` hold each task's pass rate for the pick and for a random candidate.
    """
    picked, chance = np.asarray(picked, float), np.asarray(chance, float)
    if not can_bootstrap(picked, groups):
        bounds = vars(estimate_rate(picked, groups)).values()
        return Estimate(*(float((bound - chance.mean()) / (1 - chance.mean())) for bound in bounds))
    units = np.unique(np.arange(len(picked)) if groups is None else groups, return_inverse=True)[1]
    gains, gaps = np.bincount(units, picked - chance), np.bincount(units, 1 - chance)
    return bootstrap_statistic(lambda counts: counts @ gains / (counts @ gaps), len(gaps))
