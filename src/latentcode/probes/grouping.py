"""Comparisons within groups of programs. Across tasks, a score mostly measures task difficulty.

`groups` holds each row's group index.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any

import numpy as np
from scipy import sparse

from latentcode.data.samples import Sample
from latentcode.languages import normalize_sample
from latentcode.stats.metrics import compute_auc


def group_candidates(
    samples: Iterable[Sample], get_key: Callable[[Sample], Hashable] = attrgetter("task")
) -> dict[Any, dict[str, Sample]]:
    """Group graded `samples` by `get_key`, and return each group's first sample for each normalized code.

    Samples that are empty or do not parse are excluded.
    """
    groups: dict[Any, dict[str, Sample]] = defaultdict(dict)
    for sample in samples:
        if sample.passed is not None and (code := normalize_sample(sample).code):
            groups[get_key(sample)].setdefault(code, sample)
    return groups


def center_within_groups(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `values` with the mean of each row's group subtracted."""
    weights = (1 / np.bincount(groups)[groups]).astype(values.dtype)
    return values - (sparse.csr_array((weights, (groups, np.arange(len(groups))))) @ values)[groups]


def split_group_indices(groups: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each non-empty group."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else []


def split_mixed_groups(passed: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each group that has both verdicts in `passed`."""
    return [rows for rows in split_group_indices(groups) if 0 < passed[rows].sum() < len(rows)]


def compute_group_aucs(scores: np.ndarray, passed: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the AUC of `scores` in each group that has both verdicts in `passed`."""
    return np.array([compute_auc(scores[rows], passed[rows]) for rows in split_mixed_groups(passed, groups)])
