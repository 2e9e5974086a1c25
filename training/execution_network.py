"""Train the network of `latentcode.scorers.execution_model`, with all members of the ensemble in one batch."""

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

HIDDEN_SIZE, RISK_COUNT, MEMBER_COUNT = 8, 2, 5
STEP_COUNT, LEARNING_RATE, WEIGHT_DECAY = 150, 0.04, 2e-3


def concatenate_arrays(arrays):
    return torch.tensor(np.concatenate([array for array in arrays if len(array)]), dtype=torch.float32)


def train_members(groups, is_training):
    """Train a member for each row of the mask `is_training` [members, groups]. Returns their weights and logits."""
    sizes = [len(group.labels) for group in groups]
    offsets = np.cumsum([0, *sizes])
    programs = concatenate_arrays(group.programs + offsets[index] for index, group in enumerate(groups)).long()
    features, program_features, labels, counts = (
        concatenate_arrays(getattr(group, name) for group in groups)
        for name in ("features", "program_features", "labels", "counts")
    )
    owners, mask = (
        torch.arange(len(groups)).repeat_interleave(torch.tensor(sizes)),
        torch.tensor(is_training * [group.weight for group in groups]).float(),
    )
    member_count = len(mask)

    def sum_by_group(values):
        return torch.zeros(member_count, len(groups)).index_add(1, owners, values.expand(member_count, -1))

    shares, is_mixed = counts / sum_by_group(counts)[0, owners], (sum_by_group(labels) * sum_by_group(1 - labels)) > 0
    torch.manual_seed(0)
    weights = {
        "hidden_weight": torch.randn(member_count, features.shape[1], HIDDEN_SIZE) * 0.1,
        "hidden_bias": torch.zeros(member_count, 1, HIDDEN_SIZE),
        "risk_weight": torch.randn(member_count, HIDDEN_SIZE, RISK_COUNT) * 0.2,
        "risk_bias": -torch.ones(member_count, 1, RISK_COUNT),
        "output_weight": torch.tensor([[-0.5] * 2 * RISK_COUNT + [0.0] * program_features.shape[1]] * member_count),
        "output_bias": torch.zeros(member_count),
    }
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights.values()], LEARNING_RATE)
    for _ in range(STEP_COUNT):
        hidden = torch.tanh(features @ weights["hidden_weight"] + weights["hidden_bias"])
        risks = softplus(hidden @ weights["risk_weight"] + weights["risk_bias"])
        zeros = torch.zeros(member_count, len(labels), RISK_COUNT)
        maxima = zeros.scatter_reduce(1, programs[None, :, None].expand_as(risks), risks, "amax")
        inputs = torch.cat(
            [zeros.index_add(1, programs, risks).log1p(), maxima, program_features.expand(member_count, -1, -1)], 2
        )
        logits = (inputs * weights["output_weight"][:, None]).sum(2) + weights["output_bias"][:, None]
        odds = logits.clamp(-30, 30).exp() * shares
        pick_losses = -(sum_by_group(odds * labels) / sum_by_group(odds)).clamp_min(1e-9).log() * is_mixed
        losses = sum_by_group(
            shares * binary_cross_entropy_with_logits(logits, labels.expand_as(logits), reduction="none")
        )
        penalty = sum(weight.square().sum() for name, weight in weights.items() if name.endswith("weight"))
        optimizer.zero_grad()
        ((((losses + pick_losses) * mask).sum(1) / mask.sum(1)).sum() + WEIGHT_DECAY * penalty).backward()
        optimizer.step()
    return {name: weight.detach().numpy() for name, weight in weights.items()}, np.split(
        logits.detach().numpy(), offsets[1:-1], 1
    )


def predict_out_of_fold(groups):
    """Return each group's logits, from a member that was not trained on its fold."""
    folds = np.array([group.fold for group in groups])
    _, logits = train_members(groups, folds != np.unique(folds)[:, None])
    return [own[fold] for own, fold in zip(logits, folds, strict=True)]


def fit_ensemble(groups):
    """Return the weights of an ensemble that is trained on all of `groups`."""
    return train_members(groups, np.ones((MEMBER_COUNT, len(groups)), bool))[0]
