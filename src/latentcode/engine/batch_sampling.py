"""Sample the next token of many sequences at once. On a GPU, only the tokens are copied to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from latentcode.engine.requests import DecodeSequence
from latentcode.engine.sampling import MIN_TEMPERATURE, sample_tokens

Branch = Sequence[DecodeSequence]  # sequences with the same logits, temperature and top_p
_BLOCK_SIZE = 256
_TRY_COUNT = 4  # at top_p 0.95, all four tries are rejected for fewer than 1 token in 100,000


def sample_on_host(logits: Tensor, rows: Sequence[int], branches: Sequence[Branch]) -> list[list[int]]:
    """Return a token for each sequence of each of `branches`, whose logits are the `rows` of `logits`."""
    return [
        sample_tokens(logits[row], branch[0].request.temperature, branch[0].request.top_p, [seq.rng for seq in branch])
        for row, branch in zip(rows, branches, strict=True)
    ]


def sample_on_device(logits: Tensor, rows: Sequence[int], branches: Sequence[Branch]) -> list[list[int]]:
    """Like `sample_on_host`, with the same distribution, but by rejection sampling on the device of `logits`."""
    pairs = [(row, seq) for row, branch in zip(rows, branches, strict=True) for seq in branch]
    parameters = [
        (row, seq.request.temperature, seq.request.top_p, *seq.rng.random(2 * _TRY_COUNT)) for row, seq in pairs
    ]
    # One copy, which does not wait for the forward pass: CUDA stages host memory before it returns.
    on_device = torch.from_numpy(np.array(parameters)).to(logits.device, non_blocking=True)
    selected, temperatures = logits.index_select(0, on_device[:, 0].long()), on_device[:, 1:2].float()
    tokens = selected.argmax(-1)
    if any(seq.request.temperature >= MIN_TEMPERATURE for _, seq in pairs):
        scaled = (selected.float() - selected.amax(-1, keepdim=True)) / temperatures.clamp(min=MIN_TEMPERATURE)
        sampled = _sample_nucleus(scaled.softmax(-1), on_device[:, 2:3], on_device[:, 3:])
        tokens = torch.where(temperatures[:, 0] < MIN_TEMPERATURE, tokens, sampled)
    results = iter(
        token if token >= 0 else sample_on_host(logits, [row], [[seq]])[0][0]
        for token, (row, seq) in zip(tokens.tolist(), pairs, strict=True)
    )
    return [[next(results) for _ in branch] for branch in branches]


def _sample_nucleus(probabilities: Tensor, top_p: Tensor, uniforms: Tensor) -> Tensor:
    """Return each row's first try that is within its nucleus; -1 if none is, or if its probabilities are not finite."""
    padded = torch.nn.functional.pad(probabilities, (0, -probabilities.shape[1] % _BLOCK_SIZE))
    blocks = padded.unflatten(1, (-1, _BLOCK_SIZE))
    # Two short cumulative sums, over blocks and then within one, replace one over the vocabulary.
    block_indexes = _sample_indexes(blocks.sum(-1), uniforms[:, :_TRY_COUNT])
    chosen_blocks = blocks.gather(1, block_indexes[..., None].expand(-1, -1, _BLOCK_SIZE))
    tries = _BLOCK_SIZE * block_indexes + _sample_indexes(chosen_blocks, uniforms[:, _TRY_COUNT:, None])[..., 0]
    tried = padded.gather(1, tries)
    mass_above = torch.where(padded[:, None] > tried[..., None], padded[:, None], 0).sum(-1)
    has_accepted, first = ((mass_above < top_p) & (tried > 0)).max(-1)
    return torch.where(has_accepted, tries.gather(1, first[:, None])[:, 0], -1)


def _sample_indexes(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative_sum = weights.cumsum(-1, dtype=torch.float64)
    indexes = torch.searchsorted(cumulative_sum, uniforms * cumulative_sum[..., -1:], right=True)
    return indexes.clamp(max=weights.shape[-1] - 1)  # NaN gives an index past the end
