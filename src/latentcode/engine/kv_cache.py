"""KV cache management for decoding, with one slot per distinct sequence."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from latentcode.engine.attention import KVTensors
from latentcode.engine.decode_attention import DecodeLayout
from latentcode.engine.model_runner import Hooks, ModelRunner, Observer
from latentcode.engine.trie import Tokens, Trie, count_shared_tokens

_GROWTH_TOKENS = 128  # the minimum spare capacity of a resized cache group
_NO_LOGITS = np.empty(0, int)


@dataclass(frozen=True, eq=False)
class KVCache:
    """Processed tokens and the model state that avoids recomputing them. It is not modified after creation."""

    tokens: Tokens
    state: Any


class KVCacheManager(Protocol):
    """Holds the KV caches of the sequences being decoded, in consecutive slots."""

    def prefill_prompt(self, prompt: Tokens, cached: KVCache | None, hooks: Hooks) -> tuple[KVCache, Tensor]:
        """Prefill `prompt` with `hooks`, reusing its common prefix with `cached`. Return its cache and last logits."""

    def count_reserved_tokens(self, lengths: Sequence[int]) -> int:
        """Return the cache size, in tokens, to reserve for sequences that may reach `lengths`."""

    def append_slot(self, state: Any) -> None:
        """Add a slot that holds a copy of `state`."""

    def get_state(self, slot: int, detached: bool = False) -> Any:
        """Return the state of `slot`. Unless `detached`, it is valid only until the slots next change."""

    def remove_slot(self, slot: int) -> None:
        """Free `slot` by moving the last slot into it."""

    def run_decode_step(self, tokens: list[list[int]], hooks: Hooks) -> Tensor:
        """Run `tokens`, each slot's next token and draft. The logits and `hooks.offsets` have a row per token."""

    def accept_draft_token(self, slot: int) -> None:
        """Keep the next draft token of `slot` in its cache. Draft tokens that are not accepted are discarded."""


def create_cache_manager(runner: ModelRunner, capacity: int) -> KVCacheManager:
    """Return the manager that suits `runner`, for up to `capacity` slots."""
    return BatchedKVCacheManager(runner, capacity) if runner.supports_packing else SequentialKVCacheManager(runner)


def add_spare_capacity(length: int) -> int:
    """Return the capacity to allocate for a sequence of `length` tokens that is still growing."""
    return length + max(_GROWTH_TOKENS, length // 4)


class PackedPrefill:
    """The prefill of the managers for models that support packing. Its states are `KVTensors`."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    def prefill_prompt(self, prompt: Tokens, cached: KVCache | None, hooks: Hooks) -> tuple[KVCache, Tensor]:
        cached_count = count_shared_tokens(cached.tokens, prompt[:-1]) if cached else 0
        past_kv = [(key[:, :cached_count], value[:, :cached_count]) for key, value in cached.state] if cached else []
        trie, hooks = Trie([prompt]), replace(hooks, min_layer_count=len(self._runner.architecture.blocks))
        for nodes, layout in self._runner.plan_trie_passes(trie, cached_count, past_kv):
            logit_indexes = np.array([nodes.stop - nodes.start - 1]) if nodes.stop == len(trie) else _NO_LOGITS
            logits = self._runner.run_trie_pass(trie, nodes, layout, hooks, logit_indexes)
        return KVCache(prompt, layout.next_kv), logits[0]


class BatchedKVCacheManager(PackedPrefill):
    """Decodes all slots in one forward pass. Slots form cache groups, each padded to its own longest sequence."""

    def __init__(self, runner: ModelRunner, capacity: int) -> None:
        super().__init__(runner)
        self._group_size = min(capacity, 8 if runner.device.type == "cpu" else 64)
        self._groups: list[KVTensors] = []  # each tensor is [slots, KV heads, capacity, head size]
        self._lengths: list[int] = []

    def count_reserved_tokens(self, lengths: Sequence[int]) -> int:
        # At worst, each of the longest sequences is in a different group.
        longest = sorted(lengths, reverse=True)[: math.ceil(len(lengths) / self._group_size)]
        return sum(
            length * min(self._group_size, len(lengths) - group * self._group_size)
            for group, length in enumerate(longest)
        )

    def append_slot(self, state: KVTensors) -> None:
        if len(self._lengths) == len(self._groups) * self._group_size:
            empty = [[part.new_zeros(0, len(part), 0, part.shape[2]) for part in kv] for kv in state]
            self._groups.append([(key, value) for key, value in empty])
        self._lengths.append(0)
        self._write_slot(len(self._lengths) - 1, state)

    def get_state(self, slot: int, detached: bool = False) -> KVTensors:
        group, row = divmod(slot, self._group_size)
        length = self._lengths[slot]
        views = [(keys[row, :, :length], values[row, :, :length]) for keys, values in self._groups[group]]
        return [(key.clone(), value.clone()) for key, value in views] if detached else views

    def remove_slot(self, slot: int) -> None:
        if slot != (last := len(self._lengths) - 1):
            self._write_slot(slot, self.get_state(last))
        self._lengths.pop()
        # One spare group is kept, as a freed slot is usually refilled at once.
        del self._groups[len(self._lengths) // self._group_size + bool(self._lengths) :]

    def run_decode_step(self, tokens: list[list[int]], hooks: Hooks) -> Tensor:
        lengths, counts, groups = np.array(self._lengths), np.array(list(map(len, tokens))), []
        for group, start in enumerate(range(0, len(tokens), self._group_size)):
            slots = slice(start, start + self._group_size)
            self._resize_group(group, len(counts[slots]), int((lengths + counts)[slots].max()), may_shrink=True)
            groups.append((slots, self._groups[group]))
        layout, ids = DecodeLayout(groups, lengths, counts), np.concatenate(tokens)[None]
        logits, _ = self._runner.run_forward(
            ids, hooks, np.arange(ids.size), layout, position_ids=layout.positions[None]
        )
        self._lengths = [length + 1 for length in self._lengths]
        return logits[0]

    def accept_draft_token(self, slot: int) -> None:
        self._lengths[slot] += 1

    def _write_slot(self, slot: int, state: KVTensors) -> None:
        group, row = divmod(slot, self._group_size)
        self._lengths[slot] = length = state[0][0].shape[1]
        self._resize_group(group, row + 1, length)
        for (keys, values), (key, value) in zip(self._groups[group], state, strict=True):
            keys[row, :, :length], values[row, :, :length] = key, value

    def _resize_group(self, group: int, row_count: int, length: int, may_shrink: bool = False) -> None:
        """Grow `group` to fit `row_count` slots of `length` tokens. With `may_shrink`, also release excess capacity."""
        tensors = self._groups[group]
        row_capacity, _, capacity, _ = tensors[0][0].shape
        target = add_spare_capacity(length)
        extra_tokens = target - capacity if capacity < length or (may_shrink and capacity > 2 * target) else 0
        target_rows = min(self._group_size, max(row_count, 2 * row_capacity))
        extra_rows = target_rows - row_capacity if row_capacity < row_count else 0
        if extra_tokens or extra_rows:
            padding = (0, 0, 0, extra_tokens, 0, 0, 0, extra_rows)
            for layer_index, (keys, values) in enumerate(tensors):
                tensors[layer_index] = torch.nn.functional.pad(keys, padding), torch.nn.functional.pad(values, padding)


class SequentialKVCacheManager:
    """For models that do not support packing: each slot has a transformers cache and its own forward pass.

    A slot's state is a `KVCache` of its tokens and that cache, so that an invalidated cache can be recomputed.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._sequences: list[KVCache] = []

    def prefill_prompt(self, prompt: Tokens, cached: KVCache | None, hooks: Hooks) -> tuple[KVCache, Tensor]:
        # A recurrent state cannot be rolled back, so it is reusable only if all its tokens are a prefix of `prompt`.
        reusable = cached and count_shared_tokens(cached.tokens, prompt[:-1]) == len(cached.tokens)
        prefix = copy.deepcopy(cached.state) if cached and reusable else None
        logits, sequence = self._extend_sequence(prompt, prefix, hooks)
        return KVCache(prompt, sequence), logits

    def count_reserved_tokens(self, lengths: Sequence[int]) -> int:
        return sum(lengths)

    def append_slot(self, state: KVCache) -> None:
        self._sequences.append(copy.deepcopy(state))

    def get_state(self, slot: int, detached: bool = False) -> KVCache:
        return copy.deepcopy(self._sequences[slot]) if detached else self._sequences[slot]

    def remove_slot(self, slot: int) -> None:
        self._sequences[slot] = self._sequences[-1]
        self._sequences.pop()

    def accept_draft_token(self, slot: int) -> None:
        raise NotImplementedError("speculative decoding needs a model that supports packing")

    def run_decode_step(self, tokens: list[list[int]], hooks: Hooks) -> Tensor:
        rows = []
        for slot, [token] in enumerate(tokens):
            slot_hooks = replace(hooks, offsets={layer: offset[slot] for layer, offset in hooks.offsets.items()})
            prefix = self._sequences[slot]
            extended = np.append(prefix.tokens, np.int32(token))
            logits, self._sequences[slot] = self._extend_sequence(extended, prefix, slot_hooks)
            rows.append(logits)
        return torch.stack(rows)

    def _extend_sequence(self, tokens: Tokens, prefix: KVCache | None, hooks: Hooks) -> tuple[Tensor, KVCache]:
        """Run the `tokens` after `prefix`, whose cache is modified in place. `hooks` observe only those tokens."""
        start, cache = (len(prefix.tokens), prefix.state) if prefix else (0, self._runner.create_cache())
        if start and not self._runner.can_extend_cache(start, len(tokens)):
            hooks = replace(hooks, layers=_skip_tokens(hooks.layers, start), heads=_skip_tokens(hooks.heads, start))
            start, cache = 0, self._runner.create_cache()
        name, last = self._runner.cache_argument, np.array([len(tokens) - start - 1])
        logits, output = self._runner.run_forward(tokens[None, start:], hooks, last, use_cache=True, **{name: cache})
        return logits[0, 0], KVCache(tokens, output[name])


def _skip_tokens(observers: Mapping[int, Observer], token_count: int) -> dict[int, Observer]:
    """Wrap `observers` so that they do not receive the states of the first `token_count` tokens."""

    def observe_suffix(observe: Observer, states: Tensor) -> None:
        observe(states[token_count:])

    return {layer: partial(observe_suffix, observe) for layer, observe in observers.items()}
