"""The attention function that the engine registers with transformers.

The model receives one packed sequence of tokens with their position ids. The current `AttentionLayout` decides which
token attends to which, so no model is re-implemented and no square mask over the whole sequence is built.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from latentcode.engine.trie import Trie

ATTENTION_IMPLEMENTATION = "latentcode"
KVTensors = list[tuple[Tensor, Tensor]]  # one pair per attention layer, each [KV heads, tokens, head size]


class AttentionLayout(Protocol):
    """The attention pattern of one forward pass over packed tokens."""

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Map [heads, tokens, head size] to [tokens, heads, head size]. Called once per layer, in order."""


_layout: ContextVar[AttentionLayout] = ContextVar("layout")


@contextmanager
def use_layout(layout: AttentionLayout) -> Iterator[None]:
    """Make `layout` the attention pattern of the forward passes inside the block."""
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def _compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("soft-capping, attention sinks and position biases need the model's own attention")
    if attention_mask is not None and attention_mask.numel():
        raise NotImplementedError("a mask that the model computes itself needs the model's own attention")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = None if attention_mask is None else attention_mask.shape[-1]
    return _layout.get().compute_attention(query[0], key[0], value[0], scale, window)[None], None


def _create_window_mask(local_size: int | None = None, **_: Any) -> Tensor | None:
    """Return None for full attention, or an empty 4-D mask whose last dimension is the sliding window size.

    The model routes each mask to the layers that it applies to. Its configuration cannot tell which those are:
    many architectures ignore a `sliding_window` entry. transformers passes a 4-D tensor through unchanged.
    """
    return torch.empty(0, 0, 0, local_size) if local_size else None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, _create_window_mask)


def create_additive_mask(visible: np.ndarray, like: Tensor) -> Tensor:
    """Convert the boolean mask `visible` to 0 and -inf, with the dtype and device of `like`."""
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32("-inf"))).to(like)


def _create_index(columns: np.ndarray, device: torch.device) -> slice | Tensor:
    """Return a slice if `columns` are consecutive, which avoids copying the keys, and otherwise an index tensor."""
    if len(columns) and columns[-1] - columns[0] == len(columns) - 1:
        return slice(columns[0], columns[-1] + 1)
    return torch.from_numpy(columns).to(device)


def _select_tokens(states: Tensor, columns: slice | Tensor) -> Tensor:
    return states[:, columns] if isinstance(columns, slice) else states.index_select(1, columns)


class TrieLayout:
    """Nodes `start` to `stop` of `trie`, each attending to its ancestors, in blocks of `block_size` queries.

    `past_kv` holds the keys and values of `ancestors`, those of node `start`. `next_kv` receives those of the ancestors
    of `stop` (at the end of the trie, of the last node's path), so memory grows with the depth of the trie and not with
    its size. `past_kv` is emptied as `next_kv` fills, so the keys are never held twice.
    """

    def __init__(
        self, trie: Trie, start: int, stop: int, ancestors: np.ndarray, past_kv: KVTensors, block_size: int
    ) -> None:
        nodes = np.concatenate([ancestors, np.arange(start, stop)])
        self._nodes, self._last_nodes, self._depths = nodes, trie.last_descendant[nodes], trie.depths[nodes]
        self._offset, self._past_kv, self._block_size = len(ancestors), past_kv, block_size
        self._plans: dict[tuple[int | None, torch.device], list[Any]] = {}
        retained = np.flatnonzero(self._last_nodes >= min(stop, len(trie) - 1))
        self._get_retained = cache(partial(_create_index, retained))  # by device; a copy to a GPU waits for its kernels
        self.next_ancestors = nodes[retained]
        self.next_kv: KVTensors = []

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if self._offset:
            past_key, past_value = self._past_kv.pop(0)
            key, value = torch.cat([past_key, key], 1), torch.cat([past_value, value], 1)
        retained = self._get_retained(key.device)
        self.next_kv.append((_select_tokens(key, retained).contiguous(), _select_tokens(value, retained).contiguous()))
        return self._apply_kernel(query, key, value, scale, window)

    def _apply_kernel(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Like `compute_attention`, with the ancestors already included in `key` and `value`."""
        head_count, token_count, head_size = query.shape
        if (window, query.device) not in self._plans:
            self._plans[window, query.device] = list(self._plan_blocks(window, head_count // len(key), query))
        output = query.new_empty(token_count, head_count, value.shape[-1])
        for rows, columns, mask in self._plans[window, query.device]:
            # Query heads that share a KV head become extra rows of it, so keys are never repeated.
            attended = scaled_dot_product_attention(
                query[:, rows].reshape(1, len(key), -1, head_size),
                _select_tokens(key, columns)[None],
                _select_tokens(value, columns)[None],
                attn_mask=mask,
                scale=scale,
            )
            output[rows] = attended.reshape(head_count, -1, value.shape[-1]).transpose(0, 1)
        return output

    def _plan_blocks(
        self, window: int | None, group_size: int, like: Tensor
    ) -> Iterator[tuple[slice | Tensor, slice | Tensor, Tensor]]:
        """Yield the query slice, the index of the visible keys and the mask of each block of queries."""
        for block_start in range(self._offset, len(self._nodes), self._block_size):
            rows = slice(block_start, min(block_start + self._block_size, len(self._nodes)))
            query_nodes = self._nodes[rows, None]
            visible = (self._nodes <= query_nodes) & (query_nodes <= self._last_nodes)
            if window:
                visible &= self._depths[rows, None] - self._depths < window
            columns = np.flatnonzero(visible.any(0))
            yield (
                slice(rows.start - self._offset, rows.stop - self._offset),
                _create_index(columns, like.device),
                create_additive_mask(np.tile(visible[:, columns], (group_size, 1)), like),
            )
