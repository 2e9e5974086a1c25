"""Train a `RiskNetwork` on comparisons: some tokens of a failing program must be riskier than some of a passing one."""

from collections.abc import Iterator, Sequence
from itertools import batched
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout, gelu, softplus

from latentcode.probes.activation_store import TraceStore
from latentcode.probes.token_risk import RiskNetwork

_UNIT_COUNT, _EPOCH_COUNT, _MIN_STEP_COUNT = 32, 4, 60
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 2e-3, 0.1, 0.3
_BATCH_TOKENS, _MAX_GROUP_SIZE, _MAX_COVARIANCE_TOKENS = 4096, 64, 12_000
_SHRINKAGE = 0.5  # of the covariance toward its diagonal
_MAX_RISK = 30  # its exponential must not overflow


class Segment(NamedTuple):
    """Tokens `start` to `stop` of the trace of `row`."""

    row: int
    start: int
    stop: int


type Comparison = tuple[Segment, Segment]  # the riskier one first


class RiskTrainer:
    """Trains on `traces`, which hold `layer_count` layers. Each layer is whitened, by a sample of the traces of `rows`.

    Without whitening, the few directions that tell tokens apart would dominate the gradient.
    """

    def __init__(self, traces: TraceStore, rows: Sequence[int], layer_count: int) -> None:
        self._traces = traces
        stride = ceil(sum(map(traces.get_token_count, rows)) / _MAX_COVARIANCE_TOKENS)
        sample = torch.from_numpy(np.concatenate([traces.read_trace(row) for row in rows[::stride]])).float()
        self._mean = sample.mean(0)
        self._whitening = torch.stack(list(map(_compute_whitening, (sample - self._mean).chunk(layer_count, 1))))

    def train_network(self, groups: Sequence[Sequence[Comparison]], seed: int) -> RiskNetwork:
        """Return a network that was trained on the comparisons of `groups`."""
        rng = np.random.default_rng(seed)
        batches = list(_batch_groups([groups[index] for index in rng.permutation(len(groups))]))
        epoch_count = max(_EPOCH_COUNT, ceil(_MIN_STEP_COUNT / len(batches)))
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            weights = torch.randn(*self._whitening.shape[:2], _UNIT_COUNT) / (5 * len(self._mean)) ** 0.5
            biases, outputs = torch.zeros(_UNIT_COUNT), 0.1 * torch.randn(_UNIT_COUNT)
            parameters = [parameter.requires_grad_() for parameter in (weights, biases, outputs)]
            optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, epoch_count * len(batches))
            for index in np.concatenate([rng.permutation(len(batches)) for _ in range(epoch_count)]):
                tokens, token_indexes, segment_indexes = self._read_batch(batches[index])
                hidden_weights, hidden_biases = self._fold_whitening(weights, biases)
                risks = dropout(gelu(tokens @ hidden_weights + hidden_biases, approximate="tanh"), _DROPOUT) @ outputs
                odds = risks.clamp(-_MAX_RISK, _MAX_RISK).exp()[token_indexes]
                pooled = torch.zeros(2 * len(batches[index])).index_add(0, segment_indexes, odds).log()
                riskier, safer = pooled.view(-1, 2).T
                optimizer.zero_grad()
                softplus(safer - riskier).mean().backward()
                optimizer.step()
                schedule.step()
        hidden_weights, hidden_biases = self._fold_whitening(weights.detach(), biases.detach())
        return RiskNetwork(hidden_weights.T.contiguous().numpy(), hidden_biases.numpy(), outputs.detach().numpy())

    def _fold_whitening(self, weights: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer on raw tokens that equals `weights` and `biases` on whitened ones."""
        raw_weights = (self._whitening @ weights).flatten(0, 1)
        return raw_weights, biases - self._mean @ raw_weights

    def _read_batch(self, batch: Sequence[Comparison]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tokens that `batch` needs and, for each token of each segment, its index and its segment's."""
        ranges = _compute_row_ranges(batch)
        pieces = [self._traces.read_trace(row)[start:stop] for row, (start, stop) in ranges.items()]
        positions = np.cumsum([0, *map(len, pieces)])
        offsets = {row: position - ranges[row][0] for row, position in zip(ranges, positions, strict=False)}
        columns = [offsets[row] + np.arange(start, stop) for comparison in batch for row, start, stop in comparison]
        segment_indexes = np.repeat(np.arange(len(columns)), list(map(len, columns)))
        tokens = torch.from_numpy(np.concatenate(pieces)).float()
        return tokens, torch.from_numpy(np.concatenate(columns)), torch.from_numpy(segment_indexes)


def _compute_row_ranges(comparisons: Sequence[Comparison]) -> dict[int, tuple[int, int]]:
    """Return the range of tokens that covers each row's segments."""
    ranges: dict[int, tuple[int, int]] = {}
    for row, start, stop in (segment for comparison in comparisons for segment in comparison):
        first, last = ranges.get(row, (start, stop))
        ranges[row] = min(first, start), max(last, stop)
    return ranges


def _batch_groups(groups: Sequence[Sequence[Comparison]]) -> Iterator[list[Comparison]]:
    """A group's comparisons stay together, as they share rows, unless there are more than `_MAX_GROUP_SIZE`."""
    batch, token_count = list[Comparison](), 0
    for chunk in (chunk for group in groups for chunk in batched(group, _MAX_GROUP_SIZE, strict=False)):
        batch += chunk
        token_count += sum(stop - start for start, stop in _compute_row_ranges(chunk).values())
        if token_count >= _BATCH_TOKENS:
            yield batch
            batch, token_count = [], 0
    if batch:
        yield batch


def _compute_whitening(centered: Tensor) -> Tensor:
    covariance = centered.T @ centered / len(centered)
    covariance.diagonal().mul_(1 + _SHRINKAGE).add_(1e-6)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), torch.eye(len(covariance)), upper=False).T
