"""Ridge regression: in the dual form for wide features, and in the primal form for many rows."""

import numpy as np
import torch
from torch import Tensor


def solve_dual_weights(kernel: Tensor, targets: Tensor, rows: np.ndarray, penalty: float) -> Tensor:
    """Return weights fitted on the mask `rows` and zero elsewhere, so that `kernel @ weights` predicts every row."""
    weights = torch.zeros_like(targets)
    weights[rows] = _solve_in_place(kernel[rows][:, rows], targets[rows], penalty)
    return weights


def predict_out_of_fold(features: Tensor, targets: Tensor, folds: np.ndarray, penalty: float) -> Tensor:
    """Return each row's prediction from the other `folds`, minus their mean target. The smaller system is solved."""
    is_wide = features.shape[1] >= len(features)
    gram, scores = features @ features.T if is_wide else features.T @ features, torch.zeros_like(targets)
    for in_fold in folds == np.unique(folds)[:, None]:
        centered, held_out = targets - targets[~in_fold].mean(0), features[in_fold]
        if is_wide:
            scores[in_fold] = gram[in_fold] @ solve_dual_weights(gram, centered, ~in_fold, penalty)
        else:
            system = gram - held_out.T @ held_out
            scores[in_fold] = held_out @ _solve_in_place(system, features[~in_fold].T @ centered[~in_fold], penalty)
    return scores


def _solve_in_place(system: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Add `penalty` to the diagonal of `system`, in place, and solve it for `targets`."""
    system.diagonal().add_(penalty)
    return torch.cholesky_solve(targets.reshape(len(system), -1), torch.linalg.cholesky(system)).reshape(targets.shape)
