"""Linear estimators on an `ActivationStore`. Each selects its hyperparameters on validation tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from math import ceil

import numpy as np
import torch

from latentcode.probes.activation_store import ActivationStore
from latentcode.probes.directions import DIRECTION_METHODS
from latentcode.probes.grouping import center_within_groups, compute_group_aucs, split_group_indices
from latentcode.probes.ridge import solve_dual_weights
from latentcode.stats.splits import assign_folds

_FOLD_COUNT = 5
_PENALTIES = (0.1, 0.3, 1.0, 3.0)  # relative to a kernel whose diagonal averages 1
_FEATURE_PENALTY = 1e-3
_SHARD_ROWS = 5000
_MAX_PAIRS = 10_000


@dataclass(frozen=True)
class TrainingSet:
    """Labeled rows of a store. Programs are compared within their group, and every group has both verdicts."""

    rows: np.ndarray
    passed: np.ndarray
    groups: np.ndarray
    task_keys: np.ndarray  # rows with the same key share a fold
    features: np.ndarray  # [rows, features]

    def select_rows(self, mask: np.ndarray) -> TrainingSet:
        """Return the rows of `mask`, without the groups that are left with one verdict."""
        mixed_groups = np.intersect1d(self.groups[mask & self.passed], self.groups[mask & ~self.passed])
        mask = mask & np.isin(self.groups, mixed_groups)
        return TrainingSet(**{name: values[mask] for name, values in vars(self).items()})

    def assign_folds(self, count: int, seed: int) -> np.ndarray:
        """Return each row's fold among `count` folds by task."""
        return assign_folds(self.task_keys.tolist(), count, seed)

    @property
    def row_weights(self) -> np.ndarray:
        """Row scales for least squares, which weigh all groups equally."""
        return (np.bincount(self.groups)[self.groups] ** -0.5).astype(np.float32)


@dataclass(frozen=True)
class LinearModel:
    weights: list[np.ndarray]  # one vector for each block
    feature_weights: np.ndarray
    hyperparameters: dict[str, float] = field(default_factory=dict)

    def compute_scores(self, store: ActivationStore, data: TrainingSet) -> np.ndarray:
        """Return the score of each row of `data`, whose activations are in `store`."""
        terms = (store.read_block(index, data.rows) @ block for index, block in enumerate(self.weights) if block.any())
        return sum(terms, data.features @ self.feature_weights)


def fit_ridge(store: ActivationStore, data: TrainingSet, seed: int) -> LinearModel:
    """Fit ridge regression on the within-group contrasts of all blocks in `store`, and stack it with the features.

    It is solved in the dual, on shards of `data`'s tasks whose weights are averaged, so memory depends on neither the
    model's width nor the number of programs. `seed` assigns the shards and the folds.
    """
    shard_count = ceil(len(data.rows) / _SHARD_ROWS)
    weights = [np.zeros(width, np.float32) for width in store.widths]
    out_of_fold_scores, penalties = np.zeros(len(data.rows)), []
    for in_shard in data.assign_folds(shard_count, seed + 1) == np.arange(shard_count)[:, None]:
        shard_weights, out_of_fold_scores[in_shard], penalty = fit_ridge_shard(store, data.select_rows(in_shard), seed)
        weights = [total + block / shard_count for total, block in zip(weights, shard_weights, strict=True)]
        penalties.append(penalty)
    # Stacked on out-of-fold scores: on its training rows the probe would seem to make no errors.
    probe_weight, *feature_weights = _fit_stacking_weights(np.column_stack([out_of_fold_scores, data.features]), data)
    weights = [np.float32(probe_weight) * block for block in weights]
    return LinearModel(weights, np.array(feature_weights), {"penalty": float(np.median(penalties))})


def fit_ridge_shard(store: ActivationStore, data: TrainingSet, seed: int) -> tuple[list[np.ndarray], np.ndarray, float]:
    """Return the weights on `data`, the out-of-fold scores, and the penalty with the best out-of-fold AUC."""
    row_weights = data.row_weights
    kernel = torch.zeros(len(row_weights), len(row_weights))
    for contrasts, _ in compute_contrasts(store, data):
        kernel.addmm_(contrasts, contrasts.T)
    targets = torch.from_numpy(center_within_groups(data.passed.astype(np.float32), data.groups) * row_weights)
    solve = partial(solve_dual_weights, kernel, targets)

    folds = data.assign_folds(_FOLD_COUNT, seed)
    scores = {penalty: np.zeros(len(folds)) for penalty in _PENALTIES}
    for penalty in _PENALTIES:
        for in_fold in folds == np.arange(_FOLD_COUNT)[:, None]:
            scores[penalty][in_fold] = ((kernel @ solve(~in_fold, penalty)).numpy() / row_weights)[in_fold]
    best = max(reversed(_PENALTIES), key=lambda key: compute_group_aucs(scores[key], data.passed, data.groups).mean())
    dual = solve(folds >= 0, best)
    return [(dual @ block).numpy() * scale for block, scale in compute_contrasts(store, data)], scores[best], best


def compute_contrasts(store: ActivationStore, data: TrainingSet) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
    """Yield each block of `data`'s rows, centered within groups and scaled to equal total variance, with its scale."""
    for index in range(len(store.widths)):
        contrasts = center_within_groups(store.read_block(index, data.rows), data.groups)
        std = contrasts.std(0)
        # The floor keeps the noise of nearly constant dimensions from being amplified.
        scale = 1 / np.maximum(std + 0.2 * std.mean(), 1e-12)
        scale /= max(np.linalg.norm(std * scale), 1e-6) * len(store.widths) ** 0.5
        yield torch.from_numpy(contrasts * scale * data.row_weights[:, None]), scale


def _fit_stacking_weights(columns: np.ndarray, data: TrainingSet) -> np.ndarray:
    contrasts = center_within_groups(columns, data.groups)
    std = np.where(contrasts.std(0) > 1e-9, contrasts.std(0), np.inf)
    design = contrasts / std * data.row_weights[:, None]
    targets = center_within_groups(data.passed.astype(float), data.groups) * data.row_weights
    system = design.T @ design + _FEATURE_PENALTY * len(design) * np.eye(design.shape[1])
    return np.linalg.solve(system, design.T @ targets) / std


def fit_direction(method: str, store: ActivationStore, data: TrainingSet, seed: int) -> LinearModel:
    """Fit one direction by `method`, in the block of `store` with the best validation AUC; ties go to the last.

    `seed` selects the validation tasks from `data`.
    """
    folds = data.assign_folds(_FOLD_COUNT, seed)
    training_pairs, validation = _build_pairs(data.select_rows(folds != 0)), data.select_rows(folds == 0)

    def compute_direction(index: int, passing: np.ndarray, failing: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return DIRECTION_METHODS[method](store.read_block(index, passing) - store.read_block(index, failing), weights)

    def compute_validation_auc(index: int) -> float:
        scores = store.read_block(index, validation.rows[:_MAX_PAIRS]) @ compute_direction(index, *training_pairs)
        return compute_group_aucs(scores, validation.passed[:_MAX_PAIRS], validation.groups[:_MAX_PAIRS]).mean()

    best_block = max(reversed(range(len(store.widths))), key=compute_validation_auc)
    weights = [np.zeros(width, np.float32) for width in store.widths]
    weights[best_block] = compute_direction(best_block, *_build_pairs(data))
    return LinearModel(weights, np.zeros(data.features.shape[1]))


def _build_pairs(data: TrainingSet) -> list[np.ndarray]:
    """Return the passing and failing rows of pairs that use every program, and weights that sum to 1 in each group."""
    pairs = []
    for group in split_group_indices(data.groups):
        passing, failing = (data.rows[group[data.passed[group] == verdict]] for verdict in (True, False))
        count = max(len(passing), len(failing))
        pairs.append((np.resize(passing, count), np.resize(failing, count), np.full(count, 1 / count)))
    columns = list(map(np.concatenate, zip(*pairs, strict=True)))
    selected = np.random.default_rng(0).permutation(len(columns[0]))[:_MAX_PAIRS]
    return [column[selected] for column in columns]
