"""Cross-validated linear classifiers, one for each layer, with folds and intervals by task."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from latentcode.probes.ridge import predict_out_of_fold
from latentcode.stats.bootstrap import Estimate, bootstrap_statistic
from latentcode.stats.metrics import build_auc_statistic, compute_auc
from latentcode.stats.rates import estimate_rate

_L2_PENALTY = 0.1  # relative to a kernel whose diagonal averages 1; fixed, so nothing is tuned


@dataclass(frozen=True, eq=False)
class ClassificationData:
    """Rows to classify. With more than two classes, the AUC is the mean of the one-against-rest AUCs."""

    labels: np.ndarray  # from 0, with none missing
    tasks: np.ndarray  # indices from 0
    folds: np.ndarray

    @property
    def one_hot_labels(self) -> np.ndarray:
        return self.labels[:, None] == np.arange(self.labels.max() + 1)

    @property
    def priors(self) -> np.ndarray:
        """[rows, classes]: each class's frequency in the row's training folds."""
        frequencies = {fold: self.one_hot_labels[self.folds != fold].mean(0) for fold in np.unique(self.folds)}
        return np.array([frequencies[fold] for fold in self.folds])

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return out-of-fold ridge scores, [rows, classes], for `features`, [rows, width].

        They exclude the priors, which differ by fold and would bias a pooled AUC below chance.
        """
        values = torch.tensor(features, dtype=torch.float32)
        values = (values - values.mean(0)) / values.std(0).clamp(min=1e-12)
        targets = torch.tensor(self.one_hot_labels, dtype=torch.float32)
        return predict_out_of_fold(values / values.shape[1] ** 0.5, targets, self.folds, _L2_PENALTY).numpy()

    def compute_auc(self, scores: np.ndarray, rows: np.ndarray | slice = slice(None)) -> float:
        """Return the pooled AUC of `scores` on `rows`."""
        pairs = zip(scores[rows].T, self.one_hot_labels[rows].T, strict=True)
        return float(np.mean([compute_auc(column, mask) for column, mask in pairs if 0 < mask.sum() < len(mask)]))

    def select_layer_scores(self, by_layer: Sequence[np.ndarray]) -> np.ndarray:
        """Return each fold's scores from the layer in `by_layer` that has the best AUC on the other folds."""
        scores = np.zeros_like(by_layer[0])
        for fold in np.unique(self.folds):
            best_layer = int(np.argmax([self.compute_auc(layer, self.folds != fold) for layer in by_layer]))
            scores[self.folds == fold] = by_layer[best_layer][self.folds == fold]
        return scores

    def estimate_accuracy(self, scores: np.ndarray) -> Estimate:
        """Return the accuracy of `scores`, with an interval that resamples tasks."""
        return estimate_rate(self.is_correct(scores), self.tasks)

    def is_correct(self, scores: np.ndarray) -> np.ndarray:
        """Return whether `scores`, with the priors added, predict each row's label."""
        return (scores + self.priors).argmax(1) == self.labels

    def estimate_auc(self, scores: np.ndarray) -> Estimate:
        """Return the pooled AUC of `scores`, with an interval that resamples tasks."""
        weights = [1 / scores.shape[1]] * scores.shape[1]
        return bootstrap_auc(zip(weights, scores.T, self.one_hot_labels.T, strict=True), self.tasks)


def bootstrap_auc(
    terms: Iterable[tuple[float, np.ndarray, np.ndarray]], task_indices: np.ndarray, draws: int = 2000
) -> Estimate:
    """Return a weighted sum of pooled AUCs, such as a mean over classes or a paired difference, with its interval.

    Args:
        terms: The weight, the scores and the boolean labels of each AUC.
        task_indices: Each row's task, from 0. Tasks are resampled.
        draws: The number of bootstrap resamples.
    """
    aucs = [(weight, build_auc_statistic(scores, labels, task_indices)) for weight, scores, labels in terms]
    task_count = task_indices.max() + 1
    return bootstrap_statistic(lambda counts: np.sum([w * auc(counts) for w, auc in aucs], 0), task_count, draws)
