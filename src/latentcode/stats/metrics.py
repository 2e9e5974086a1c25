"""Ranking metrics. Each is the expected value when ties are broken at random."""

from math import comb

import numpy as np

from latentcode.stats.bootstrap import Statistic


def compute_auc(scores: np.ndarray, passed: np.ndarray) -> float:
    """Return the ROC AUC of `scores` for the boolean labels `passed`, which must include both classes."""
    failing = np.sort(scores[~passed])
    below, up_to = (np.searchsorted(failing, scores[passed], side) for side in ("left", "right"))
    return float((below + up_to).sum() / (2 * passed.sum() * len(failing)))


def build_auc_statistic(scores: np.ndarray, passed: np.ndarray, tasks: np.ndarray) -> Statistic:
    """Return the pooled AUC of `scores` for `passed` as a bootstrap statistic. `tasks` holds each row's task index."""
    order = np.argsort(scores[~passed])
    below, up_to = (np.searchsorted(scores[~passed][order], scores[passed], side) for side in ("left", "right"))

    def compute_batch(counts: np.ndarray) -> np.ndarray:
        failing = np.pad(counts[:, tasks[~passed][order]].cumsum(1), ((0, 0), (1, 0)))
        passing = counts[:, tasks[passed]]
        return np.vecdot(passing, failing[:, below] + failing[:, up_to]) / (2 * passing.sum(1) * failing[:, -1])

    return lambda counts: np.concatenate([compute_batch(counts[i : i + 100]) for i in range(0, len(counts), 100)])


def compute_top1_accuracy(scores: np.ndarray, passed: np.ndarray) -> float:
    """Return the mean of `passed` over the candidates with the highest of `scores`."""
    return float(passed[scores == scores.max()].mean())


def compute_best_of_n_accuracy(scores: np.ndarray, passed: np.ndarray, n: int) -> float:
    """Return the exact probability that the best by `scores` of `n` candidates, drawn without replacement, `passed`."""
    _, levels, counts = np.unique(scores, return_inverse=True, return_counts=True)
    max_score_cdf = [comb(int(count), n) / comb(len(scores), n) for count in counts.cumsum()]
    return float(np.diff(max_score_cdf, prepend=0) @ (np.bincount(levels, passed) / counts))


def compute_pass_at_k(sample_count: int, pass_count: int, k: int) -> float:
    """Return the unbiased estimate of pass@`k` for a task on which `pass_count` of `sample_count` samples pass."""
    return 1 - comb(sample_count - pass_count, k) / comb(sample_count, k)
