"""The baseline without a language model: ridge regression on character n-grams."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr
from sklearn.feature_extraction.text import HashingVectorizer

from latentcode.probes.grouping import center_within_groups


def compute_ngram_features(codes: Sequence[str]) -> sparse.csr_matrix:
    """Return a row of hashed character 2- to 4-grams for each of `codes`."""
    return HashingVectorizer(analyzer="char", ngram_range=(2, 4), n_features=2**16, binary=True).transform(codes)


def fit_ngrams(features: sparse.csr_matrix, passed: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return ridge weights on `features` that predict `passed` among the programs of each of `groups`."""
    # Centering the predictions is equivalent to centering the features, which would make them dense.
    contrasts = LinearOperator(
        features.shape,
        matvec=lambda weights: center_within_groups(features @ weights, groups),
        rmatvec=lambda errors: features.T @ center_within_groups(errors, groups),
        dtype=float,
    )
    return lsqr(contrasts, center_within_groups(passed.astype(float), groups), damp=1, atol=1e-4, btol=1e-4)[0]
