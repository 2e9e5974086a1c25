"""Significance tests and confidence intervals for two pass rates measured on the same tasks."""

from collections.abc import Sequence
from math import exp, hypot, lgamma, log, sqrt
from statistics import NormalDist

import numpy as np

from latentcode.stats.bootstrap import Estimate

_Z = NormalDist().inv_cdf(0.975)
_PERMUTATION_COUNT = 20_000


def compute_mcnemar_p_value(gains: int, losses: int) -> float:
    """Return the exact two-sided p-value for `gains` tasks that began to pass and `losses` that began to fail."""
    changed, smaller = gains + losses, min(gains, losses)
    # The binomial tail is its largest term times a sum of ratios. Exact integers would take quadratic time or worse.
    log_largest = lgamma(changed + 1) - lgamma(smaller + 1) - lgamma(changed - smaller + 1) - changed * log(2)
    counts = np.arange(smaller, 0, -1)
    p_value = 2 * exp(log_largest) * (1 + np.cumprod(counts / (changed - counts + 1)).sum())
    return min(1.0, float(f"{p_value:.12g}"))  # later digits are rounding error


def compute_newcombe_interval(gains: float, losses: float, total: int) -> Estimate:
    """Return (`gains` - `losses`) / `total` with Newcombe's square-and-add of the two Wilson intervals."""
    gained, lost = compute_wilson_interval(gains, total), compute_wilson_interval(losses, total)
    # A task cannot be both, so the two proportions are negatively correlated, which widens the interval.
    anticorrelation = sqrt(gains * losses / ((total - gains) * (total - losses))) if gains and losses else 0

    def combine_margins(first: float, second: float) -> float:
        return sqrt(first**2 + 2 * anticorrelation * first * second + second**2)

    change = gained.value - lost.value
    low = change - combine_margins(gained.value - gained.low, lost.high - lost.value)
    return Estimate(change, low, change + combine_margins(gained.high - gained.value, lost.value - lost.low))


def compute_wilson_interval(pass_count: float, total: int) -> Estimate:
    """Return `pass_count` / `total` with its Wilson score interval."""
    rate, shrinkage = pass_count / total, _Z**2 / total
    center, margin = rate + shrinkage / 2, _Z * hypot(sqrt(rate * (1 - rate) / total), _Z / (2 * total))
    return Estimate(rate, max(0, (center - margin) / (1 + shrinkage)), min(1, (center + margin) / (1 + shrinkage)))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` after Holm's step-down adjustment, in the same order."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def compute_sign_flip_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of a permutation test on the per-task `differences`."""
    # Tasks with equal magnitudes are exchangeable, so one binomial draw flips all of them.
    magnitudes, counts = np.unique(np.abs(differences[differences != 0]), return_counts=True)
    rng, batch_shape = np.random.default_rng(0), (100, len(counts))
    signs = (2 * rng.binomial(counts, 0.5, batch_shape) - counts for _ in range(_PERMUTATION_COUNT // 100))
    sums = np.concatenate([batch @ magnitudes for batch in signs])
    return float((1 + (np.abs(sums) >= abs(differences.sum()) - 1e-9).sum()) / (1 + _PERMUTATION_COUNT))
