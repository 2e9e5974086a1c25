"""Deterministic shuffling and fold assignment by task key."""

import hashlib
from collections.abc import Sequence

import numpy as np


def shuffle_keys(keys: Sequence[str], seed: int = 0) -> list[str]:
    """Return the distinct `keys` in an order that depends on `seed` and not on their input order."""
    return sorted(set(keys), key=lambda key: hashlib.sha256(f"{seed}:{key}".encode()).digest())


def assign_folds(keys: Sequence[str], fold_count: int, seed: int = 0) -> np.ndarray:
    """Return a fold index below `fold_count` for each of `keys`, chosen by `seed`.

    Equal keys share a fold, and the folds' counts of distinct keys differ by at most one.
    """
    fold_by_key = {key: index % fold_count for index, key in enumerate(shuffle_keys(keys, seed))}
    return np.array([fold_by_key[key] for key in keys], int)
