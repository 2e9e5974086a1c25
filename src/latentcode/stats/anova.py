"""Analysis of variance for a balanced full factorial design."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from latentcode.errors import InputError

Term = tuple[str, ...]


def anova(rows: Iterable[Mapping[str, Any]], factors: Sequence[str], response: str) -> dict[Term, float]:
    """Return eta squared for every factor and interaction, largest first.

    With one row per cell the values sum to 1; with more, the remainder is the within-cell variance.

    Args:
        rows: The observations. Each combination of levels must occur equally often.
        factors: Names of the categorical columns. A factor with a single level is ignored.
        response: Name of the numeric column.

    Raises:
        InputError: A column is missing, a response is not a finite number, or the design is unbalanced.
    """
    rows = list(rows)
    try:
        values = np.array([float(row[response]) for row in rows])
        levels = {name: np.unique([str(row[name]) for row in rows], return_inverse=True)[1] for name in factors}
    except KeyError as error:
        raise InputError(f"The table has no column {error}. Check the factors and the response.") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"'{response}' must hold a number in every row ({error}).") from None
    if not len(values) or not np.isfinite(values).all():
        raise InputError(f"'{response}' must hold a finite number in every row, and there must be rows.")
    levels = {name: codes for name, codes in levels.items() if codes.any()}
    if not levels or np.ptp(values) == 0:
        return {}
    names, shape = list(levels), [int(codes.max()) + 1 for codes in levels.values()]
    cells, counts = np.unique(np.stack(list(levels.values())), axis=1, return_inverse=True, return_counts=True)[1:]
    if len(counts) != np.prod(shape, dtype=float) or np.ptp(counts):
        raise InputError(f"The table is not a balanced full factorial of {', '.join(names)}. Fill in or drop levels.")
    cell_means = (np.bincount(cells.ravel(), values) / counts).reshape(shape)

    eta_squared = {}
    axes = range(len(names))
    for term in (subset for size in axes for subset in combinations(axes, size + 1)):
        effect = cell_means.mean(tuple(axis for axis in axes if axis not in term), keepdims=True)
        for axis in term:  # centering along each axis of the term removes every lower-order term
            effect = effect - effect.mean(axis, keepdims=True)
        eta_squared[tuple(names[axis] for axis in term)] = float((effect**2).mean() / values.var())
    return dict(sorted(eta_squared.items(), key=lambda item: -item[1]))
