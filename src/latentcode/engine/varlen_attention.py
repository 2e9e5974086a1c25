"""Trie attention as one variable-length FlashAttention call per layer, for CUDA GPUs.

A segment is a run of nodes in which each is the child of the previous one. It becomes one causal sequence whose keys
are its ancestors followed by itself, so no mask is built.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentcode.engine.attention import AttentionLayout, TrieLayout

# Ancestors are copied once for each segment, so many short segments under a long prefix take several calls.
_MAX_GATHERED_KEYS = 2**16
_CHECKED_WINDOW = 8  # a model's own sliding window is longer than any sequence of the check
_KERNEL_TOLERANCE = 0.02  # relative; bfloat16 rounding alone gives about 0.003


class VarlenBatch(NamedTuple):
    """The int32 indexes of a batch of sequences. Each sequence's queries are its last tokens."""

    query_offsets: Tensor  # [sequences + 1], cumulative
    key_starts: Tensor  # [sequences + 1], in any order; the last entry is unused
    key_lengths: Tensor  # [sequences]
    max_query_length: int
    max_key_length: int  # an upper bound


def is_kernel_available(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `run_kernel` supports `dtype` on `device`. FlashAttention needs Ampere or a later GPU."""
    is_half = dtype in (torch.bfloat16, torch.float16)
    return device.type == "cuda" and is_half and torch.cuda.get_device_capability(device) >= (8, 0)


def run_kernel(
    query: Tensor, key: Tensor, value: Tensor, batch: VarlenBatch, scale: float, window: int | None
) -> Tensor:
    """Return causal attention within each sequence of `batch`. Every tensor is [tokens, heads, head size]."""
    # The public wrapper, `varlen_attn`, has no grouped queries or key lengths in torch 2.11.
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        batch.query_offsets,
        batch.key_starts,
        batch.max_query_length,
        batch.max_key_length,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
        seqused_k=batch.key_lengths,
    )[0]


class _KernelCall(NamedTuple):
    rows: slice
    columns: Tensor
    batch: VarlenBatch


class VarlenTrieLayout(TrieLayout):
    """A `TrieLayout` that attends with `run_kernel`."""

    def _apply_kernel(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if (window, query.device) not in self._plans:
            self._plans[window, query.device] = list(self._plan_calls(window, query.device))
        query, key, value = (states.transpose(0, 1) for states in (query, key, value))
        outputs = [
            run_kernel(query[rows], key.index_select(0, columns), value.index_select(0, columns), batch, scale, window)
            for rows, columns, batch in self._plans[window, query.device]
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _plan_calls(self, window: int | None, device: torch.device) -> Iterator[_KernelCall]:
        depths, offset = self._depths, self._offset
        starts = offset + np.flatnonzero(np.diff(depths[offset:], prepend=-2) != 1)
        path, boundaries, columns, key_count = np.arange(offset), [offset], list[np.ndarray](), 0
        for start, stop in pairwise([*starts.tolist(), len(depths)]):
            # In depth-first order, a segment's ancestors are a prefix of the previous segment's path.
            path = np.concatenate([path[: depths[start]], np.arange(start, stop)])
            columns.append(path[max(0, depths[start] - window + 1) if window else 0 :])
            boundaries.append(stop)
            key_count += len(columns[-1])
            if key_count >= _MAX_GATHERED_KEYS or stop == len(depths):
                yield _create_call(np.array(boundaries) - offset, columns, device)
                boundaries, columns, key_count = [stop], [], 0


def _create_call(boundaries: np.ndarray, columns: list[np.ndarray], device: torch.device) -> _KernelCall:
    """Return the call for the segments between consecutive query `boundaries`, whose keys are `columns`."""
    key_offsets = np.cumsum([0, *map(len, columns)])
    key_lengths = np.diff(key_offsets)
    indexes = [boundaries - boundaries[0], key_offsets, key_lengths, np.concatenate(columns)]
    query_offsets, starts, lengths, gathered = (
        torch.tensor(part, dtype=torch.int32, device=device) for part in indexes
    )
    batch = VarlenBatch(query_offsets, starts, lengths, int(np.diff(boundaries).max()), int(key_lengths.max()))
    return _KernelCall(slice(boundaries[0], boundaries[-1]), gathered, batch)


class ComparisonLayout:
    """Gives each layer's inputs to both `layout` and `reference`, and raises `ArithmeticError` if they disagree."""

    def __init__(self, layout: AttentionLayout, reference: AttentionLayout) -> None:
        self._layouts = layout, reference

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        window = window and min(window, _CHECKED_WINDOW)
        actual, expected = (layout.compute_attention(query, key, value, scale, window) for layout in self._layouts)
        error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        if not error <= _KERNEL_TOLERANCE:
            raise ArithmeticError(f"the attention outputs differ by {error:.1%}")
        return expected
