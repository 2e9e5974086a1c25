"""The percentile bootstrap. It resamples tasks, because the samples of one task are not independent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

Statistic = Callable[[np.ndarray], np.ndarray]  # [resamples, tasks] multiplicities -> [resamples] values
_MAX_INDICES_PER_BATCH = 2**22


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} [{self.low:.3f}, {self.high:.3f}]"

    def to_columns(self, name: str) -> dict[str, float]:
        """Return the value and its bounds under the keys `name`, `name_low` and `name_high`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def bootstrap_statistic(statistic: Statistic, task_count: int, resample_count: int = 2000) -> Estimate:
    """Return `statistic` with its interval from `resample_count` seeded resamples of `task_count` tasks.

    Resamples on which `statistic` is NaN, such as those that miss a rare class, are ignored.

    Raises:
        ValueError: `task_count` is 0.
    """
    if not task_count:
        raise ValueError("task_count must be at least 1, got 0.")
    size = max(1, min(resample_count, _MAX_INDICES_PER_BATCH // task_count))
    with np.errstate(divide="ignore", invalid="ignore"):
        values = [statistic(_draw_counts(task_count, size, start)) for start in range(0, resample_count, size)]
    low, high = np.nanquantile(np.concatenate(values), [0.025, 0.975])
    return Estimate(float(statistic(np.ones((1, task_count)))[0]), float(low), float(high))


@lru_cache(2)  # a report computes hundreds of intervals over the same tasks
def _draw_counts(task_count: int, batch_size: int, seed: int) -> np.ndarray:
    offsets = task_count * np.arange(batch_size)[:, None]
    indices = np.random.default_rng(seed).integers(task_count, size=(batch_size, task_count)) + offsets
    counts = np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape) * 1.0
    counts.flags.writeable = False
    return counts


def bootstrap_mean(values: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Return the mean of `values` with its interval. For rates, use `stats.rates`.

    `groups` labels the cluster of each value, and whole clusters are resampled. By default each value is one task.
    """
    group_ids = np.arange(np.size(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
    sums, sizes = np.bincount(group_ids, np.asarray(values, float)), np.bincount(group_ids)
    return bootstrap_statistic(lambda counts: counts @ sums / (counts @ sizes), len(sizes))
