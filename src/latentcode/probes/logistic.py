"""Many logistic regressions on the same rows at once, streamed in batches."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

L2_PENALTY = 0.1  # on standardized features, relative to the mean loss; fixed, so that only the layer is selected
_MAX_EPOCHS, _TOLERANCE = 200, 1e-3
BatchLoader = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


def fit_logistic(load_batches: BatchLoader) -> np.ndarray:
    """Return weights, [width + 1, targets], with the bias last.

    `load_batches` yields features, [rows, width], and labels, [rows, targets], which may be NaN. The loss's Hessian
    is at most a quarter of the features' covariance, whatever the labels. So one matrix preconditions every target,
    and an epoch is two matrix products for all of them.
    """
    mean, covariance, label_counts = _compute_moments(load_batches)
    std = covariance.diagonal().sqrt().clamp(min=1e-6)
    bound = covariance / std / std[:, None] / 4 + L2_PENALTY * torch.eye(len(mean))
    inverse = torch.block_diag(torch.cholesky_inverse(torch.linalg.cholesky(bound)), torch.tensor([[4.0]])).float()
    mean, std = mean.float(), std.float()

    def unscale_weights(weights: torch.Tensor) -> torch.Tensor:
        slopes = weights[:-1] / std[:, None]
        return torch.cat([slopes, weights[-1:] - mean @ slopes])

    weights = lookahead = torch.zeros(len(inverse), len(label_counts))
    momentum_steps = torch.zeros(len(label_counts))
    for _ in range(_MAX_EPOCHS):
        unscaled, sums = unscale_weights(lookahead), torch.zeros_like(weights)
        for features, labels in (map(torch.from_numpy, batch) for batch in load_batches()):
            errors = (torch.addmm(unscaled[-1], features, unscaled[:-1]).sigmoid_() - labels).nan_to_num_()
            sums[:-1].addmm_(features.T, errors)
            sums[-1] += errors.sum(0)
        slopes = (sums[:-1] - mean[:, None] * sums[-1]) / std[:, None] + L2_PENALTY * label_counts * lookahead[:-1]
        gradient = torch.cat([slopes, sums[-1:]]) / label_counts.max()
        previous, weights = weights, lookahead - inverse @ gradient
        if ((lookahead - weights) * gradient).sum(0).max() < _TOLERANCE**2:
            break
        # Nesterov momentum, restarted for each target whose step opposes its gradient.
        momentum_steps = torch.where(((weights - previous) * gradient).sum(0) > 0, 0, momentum_steps + 1)
        lookahead = weights + momentum_steps / (momentum_steps + 3) * (weights - previous)
    return unscale_weights(weights).numpy()


def _compute_moments(load_batches: BatchLoader) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the features' mean and covariance, and the number of labeled rows of each target."""
    shift = torch.from_numpy(next(iter(load_batches()))[0]).mean(0)  # large means would cause catastrophic cancellation
    sums, products, label_counts, count = *torch.zeros(3, dtype=torch.float64), 0
    for features, labels in (map(torch.from_numpy, batch) for batch in load_batches()):
        shifted, count = features - shift, count + len(features)
        sums, products = sums + shifted.sum(0).double(), products + (shifted.T @ shifted).double()
        label_counts = label_counts + (~labels.isnan()).sum(0)
    return shift + sums / count, products / count - torch.outer(sums, sums) / count**2, label_counts.float()
