"""A KV cache in one tensor, whose address stays fixed so that decode steps can be CUDA graphs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from latentcode.engine.attention import KVTensors
from latentcode.engine.checkpoint import summarize_error
from latentcode.engine.kv_cache import BatchedKVCacheManager, PackedPrefill, add_spare_capacity
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.static_decode import GraphRecorder, StaticDecodeStep

log = logging.getLogger(__name__)
_INITIAL_SLOT_TOKENS = 512
_MIN_STEP_TOKENS, _MIN_STEP_LENGTH = 8, 1024  # a smaller graph would be no faster, and each takes two passes to record
_CHECK_TOLERANCE = 0.25  # of the effect that the context has on the logits


@dataclass
class _Region:
    start: int = 0
    capacity: int = 0
    length: int = 0


class PooledKVCacheManager(PackedPrefill):
    """Each slot is a region of one pool, so nothing is padded and a fork is one copy.

    The pool is [layers, 2, tokens, KV heads, head size]. A slot's state is a view of it that iterates as `KVTensors`.
    """

    def __init__(self, runner: ModelRunner, capacity: int) -> None:
        super().__init__(runner)
        self._initial_size = min(capacity * _INITIAL_SLOT_TOKENS, runner.memory_budget.max_kv_tokens // 4)
        self._regions: list[_Region] = []
        self._replace_pool(torch.empty(0, 0, 0))

    def count_reserved_tokens(self, lengths: Sequence[int]) -> int:
        return sum(map(add_spare_capacity, lengths))

    def append_slot(self, state: KVTensors | Tensor) -> None:
        stacked = state if isinstance(state, Tensor) else torch.stack(list(chain(*state))).unflatten(0, (-1, 2))
        self._regions.append(self._allocate_region(stacked, stacked.shape[3]))

    def get_state(self, slot: int, detached: bool = False) -> Tensor:
        region = self._regions[slot]
        view = self._pool[:, :, region.start : region.start + region.length].transpose(2, 3)
        return view.clone() if detached else view

    def remove_slot(self, slot: int) -> None:
        self._regions[slot] = self._regions[-1]
        self._regions.pop()

    def accept_draft_token(self, slot: int) -> None:
        self._regions[slot].length += 1

    def run_decode_step(self, tokens: list[list[int]], hooks: Hooks) -> Tensor:
        for slot, slot_tokens in enumerate(tokens):
            if (length := self._regions[slot].length + len(slot_tokens)) > self._regions[slot].capacity:
                self._regions[slot] = self._allocate_region(self.get_state(slot), length)
        rows = [
            (token, region.start, position)
            for region, slot_tokens in zip(self._regions, tokens, strict=True)
            for position, token in enumerate(slot_tokens, start=region.length)
        ]
        ids, starts, positions = np.array(rows).T
        logits = self._get_step(len(ids), int(positions.max()) + 1, hooks).run_tokens(ids, starts, positions, hooks)
        for region in self._regions:
            region.length += 1
        return logits

    def _get_step(self, token_count: int, max_length: int, hooks: Hooks) -> StaticDecodeStep:
        """Return the step for `hooks`, with both sizes rounded up to a power of two so that few graphs are needed."""
        sizes = max(token_count, _MIN_STEP_TOKENS), max(max_length, _MIN_STEP_LENGTH)
        token_count, max_length = (1 << (size - 1).bit_length() for size in sizes)
        offset_widths = frozenset((layer, offset.shape[-1]) for layer, offset in hooks.offsets.items())
        if (key := (token_count, max_length, frozenset(hooks.layers), offset_widths)) not in self._steps:
            self._steps[key] = StaticDecodeStep(
                self._runner, self._pool, token_count, max_length, hooks, self._recorder
            )
        return self._steps[key]

    def _allocate_region(self, state: Tensor, min_capacity: int) -> _Region:
        """Copy `state` into the first gap that fits `min_capacity` tokens and spare ones, or into a larger pool."""
        layer_count, _, head_count, length, head_size = state.shape
        start, capacity = 1, add_spare_capacity(min_capacity)  # entry 0 belongs to a step's unused rows
        for region in sorted(self._regions, key=lambda region: region.start):
            if region.start - start >= capacity:
                break
            start = region.start + region.capacity
        if start + capacity > (size := self._pool.shape[2]):
            doubled = min(2 * max(size, start + capacity), self._runner.memory_budget.max_kv_tokens)
            pool = state.new_zeros(
                layer_count, 2, max(start + capacity, doubled, self._initial_size), head_count, head_size
            )
            if size:
                pool[:, :, :size] = self._pool
            self._replace_pool(pool)
        self._pool[:, :, start : start + length] = state.transpose(2, 3)
        return _Region(start, capacity, length)

    def _replace_pool(self, pool: Tensor) -> None:
        """Use `pool`, and discard the graphs, which hold the previous one's address."""
        self._pool, self._recorder = pool, GraphRecorder(self._runner.device)
        self._steps: dict[tuple[object, ...], StaticDecodeStep] = {}


def supports_static_decoding(runner: ModelRunner) -> bool:
    """Return whether `PooledKVCacheManager` reproduces the logits of plain decoding. `runner` is checked once."""
    if runner.supports_static_decoding is None:
        try:
            _check_static_decoding(runner)
            runner.supports_static_decoding = True
        except (RuntimeError, ArithmeticError) as error:
            log.warning("Decoding without CUDA graphs, which is slower: %s", summarize_error(error))
            runner.supports_static_decoding = False
    return runner.supports_static_decoding


@torch.inference_mode()
def _check_static_decoding(runner: ModelRunner) -> None:
    """Raise `ArithmeticError` if the logits differ, or `RuntimeError` if the model cannot be recorded."""
    prompts = [np.arange(start, stop, dtype=np.int32) for start, stop in ((10, 13), (40, 60), (90, 97))]
    plain, pooled = BatchedKVCacheManager(runner, len(prompts)), PooledKVCacheManager(runner, len(prompts))
    for prompt in prompts:
        state = plain.prefill_prompt(prompt, None, Hooks())[0].state
        plain.append_slot(state)
        pooled.append_slot(state)
    # The slots get equal tokens, so their logits differ by context alone. The second step replays the first's graph.
    for tokens in ([[7]] * len(prompts), [[8, 9]] * len(prompts)):
        actual = pooled.run_decode_step(tokens, Hooks())
        expected = plain.run_decode_step(tokens, Hooks()).float()
        by_slot = expected.unflatten(0, (len(prompts), -1))
        error = float((actual.float() - expected).norm() / (by_slot - by_slot.mean(0)).norm())
        if not error <= _CHECK_TOLERANCE:
            raise ArithmeticError(f"the logits differ by {error:.0%} of the context's effect")
