"""Attention for one decode step: each slot's new tokens attend to that slot's KV cache."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from latentcode.engine.attention import KVTensors, create_additive_mask


class _GroupPlan(NamedTuple):
    """The indexes of one cache group. Each slot's queries are padded to a common count by repeating the last."""

    tokens: slice
    slots: Tensor  # of each token, within the group
    positions: Tensor
    offsets: Tensor  # of each token, among its slot's new ones
    padded: Tensor  # [slots, max new tokens]: indexes into the pass's tokens
    mask: Tensor


class DecodeLayout:
    """The layout of a decode step over cache `groups`. Slot i has `lengths[i]` cached and `counts[i]` new tokens."""

    def __init__(self, groups: list[tuple[slice, KVTensors]], lengths: np.ndarray, counts: np.ndarray) -> None:
        self._groups, self._counts, self._starts, self._layer_index = groups, counts, counts.cumsum() - counts, 0
        self._slots = np.repeat(np.arange(len(counts)), counts)
        self._offsets = np.arange(counts.sum()) - self._starts[self._slots]
        self.positions = lengths[self._slots] + self._offsets
        self._plans: dict[tuple[int | None, torch.device], list[_GroupPlan]] = {}

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        head_count, token_count, head_size = query.shape
        query = query.transpose(0, 1).reshape(token_count, len(key), -1, head_size)  # grouped heads become rows
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        if (plan_key := (window, query.device)) not in self._plans:
            self._plans[plan_key] = [self._plan_group(slots, window, query) for slots, _ in self._groups]
        outputs = []
        for (_, tensors), plan in zip(self._groups, self._plans[plan_key], strict=True):
            keys, values = tensors[self._layer_index]
            keys[plan.slots, :, plan.positions] = key[plan.tokens]
            values[plan.slots, :, plan.positions] = value[plan.tokens]
            (slot_count, width), length = plan.padded.shape, plan.mask.shape[-1]
            queries = query[plan.padded].transpose(1, 2).flatten(2, 3) if width > 1 else query[plan.tokens]
            attended = scaled_dot_product_attention(
                queries,
                keys[:slot_count, :, :length],
                values[:slot_count, :, :length],
                attn_mask=plan.mask,
                scale=scale,
            )
            outputs.append(attended.unflatten(2, (width, -1))[plan.slots, :, plan.offsets] if width > 1 else attended)
        self._layer_index += 1
        return torch.cat(outputs).reshape(token_count, head_count, -1)

    def _plan_group(self, slots: slice, window: int | None, query: Tensor) -> _GroupPlan:
        counts, starts = self._counts[slots], self._starts[slots]
        tokens = slice(starts[0], starts[-1] + counts[-1])
        padded = starts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        distance = self.positions[padded, None] - np.arange(self.positions[tokens].max() + 1)
        visible = (distance >= 0) & (distance < (window or np.inf))
        indexes = self._slots[tokens] - slots.start, self.positions[tokens], self._offsets[tokens], padded
        on_device = (torch.from_numpy(array).to(query.device) for array in indexes)
        return _GroupPlan(tokens, *on_device, create_additive_mask(visible.repeat(query.shape[2], 1), query)[:, None])  # type: ignore[call-arg]
