"""Two estimators of a unit direction from activation differences (passing minus failing), [pairs, width]."""

import numpy as np
from scipy.sparse.linalg import svds

_MAX_DENSE_RANK = 64


def compute_mean_difference(differences: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the unit mean of `differences`. `weights` weighs tasks equally, however many pairs they have."""
    return _normalize_vector(weights.astype(differences.dtype) @ differences)


def compute_principal_direction(differences: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the first principal component of `differences`, signed to agree with most of them by `weights`."""
    # Each pair's sign is flipped at random first, or centering would remove the signal.
    signs = np.random.default_rng(0).permutation(np.resize(np.array([1, -1], differences.dtype), len(differences)))
    centered = signs[:, None] * differences
    centered = centered - centered.mean(0) if len(centered) > 2 else centered
    if min(centered.shape) <= _MAX_DENSE_RANK or not centered.any():
        direction = np.linalg.eigh(centered @ centered.T)[1][:, -1] @ centered
    else:
        direction = svds(centered, k=1, tol=1e-4, v0=np.ones(min(centered.shape)))[2][0]
    return _normalize_vector(direction if weights @ np.sign(differences @ direction) >= 0 else -direction)


DIRECTION_METHODS = {"mean-difference": compute_mean_difference, "pca": compute_principal_direction}


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
