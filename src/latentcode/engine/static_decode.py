"""A decode step with fixed shapes and addresses, which a CUDA graph replays without running any Python."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from latentcode.engine import varlen_attention
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.varlen_attention import VarlenBatch

_recording_lock = threading.Lock()  # a device's graphs are all recorded on one stream


class PoolLayout:
    """Each token is a sequence of one query, whose keys are `pool` entries `starts` to `starts + positions`.

    `pool` is [layers, 2, tokens, KV heads, head size]. Every index is computed on the device.
    """

    def __init__(self, pool: Tensor, starts: Tensor, positions: Tensor, max_length: int) -> None:
        self._layers, self._indexes, self._positions, self._max_length = (
            iter(pool),
            starts + positions,
            positions,
            max_length,
        )
        self._batches: dict[int | None, VarlenBatch] = {}

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = next(self._layers)
        keys.index_copy_(0, self._indexes, key.transpose(0, 1))
        values.index_copy_(0, self._indexes, value.transpose(0, 1))
        if window not in self._batches:
            self._batches[window] = self._create_batch(min(window or self._max_length, self._max_length))
        return varlen_attention.run_kernel(query.transpose(0, 1), keys, values, self._batches[window], scale, None)

    def _create_batch(self, max_length: int) -> VarlenBatch:
        lengths = (self._positions + 1).clamp(max=max_length)
        starts = torch.nn.functional.pad(self._indexes + 1 - lengths, (0, 1))
        query_offsets = torch.arange(len(starts), dtype=torch.int32, device=starts.device)
        return VarlenBatch(query_offsets, starts.int(), lengths.int(), 1, max_length)


class GraphRecorder:
    """Records CUDA graphs on `device`. They share memory, so a graph's outputs last until any of them is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record_function(self, function: Callable[[], None], is_first: bool) -> Callable[[], None]:
        """Return a function that replays the kernels of `function`; on other devices, `function` itself.

        If this `is_first` for its model, raises `RuntimeError` when `function` reads a device value on the host, as
        some mixtures of experts do. The detection applies to every thread, so later recordings omit it.
        """
        if self._memory_pool is None:
            return function
        graph, stream, current = (
            torch.cuda.CUDAGraph(),
            _get_stream(self._device),
            torch.cuda.current_stream(self._device),
        )
        # `torch.cuda.graph` would also empty the allocator's cache, which later prefills must fill again.
        with _recording_lock, torch.cuda.stream(stream):
            stream.wait_stream(current)
            function()  # cuBLAS initializes itself on first use, which cannot be recorded
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                with _protect_recording(forbid_synchronization=is_first):
                    function()
            finally:
                graph.capture_end()
            current.wait_stream(stream)
        return graph.replay


@contextmanager
def _protect_recording(forbid_synchronization: bool) -> Iterator[None]:
    """Prevent what would invalidate a recording: the collection of an old graph, and optionally a synchronization."""
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        if forbid_synchronization:
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
        yield


@cache
def _get_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class StaticDecodeStep:
    """Decodes up to `token_count` tokens of sequences up to `max_length`, with the same layers hooked as `hooks`.

    Unused rows are token 0 at position 0, and write to entry 0 of `pool`, which no sequence may own.
    """

    def __init__(
        self,
        runner: ModelRunner,
        pool: Tensor,
        token_count: int,
        max_length: int,
        hooks: Hooks,
        recorder: GraphRecorder,
    ) -> None:
        self._inputs = torch.zeros(3, token_count, dtype=torch.long, device=pool.device)
        self._offsets = {
            layer: pool.new_zeros(token_count, offset.shape[-1]) for layer, offset in hooks.offsets.items()
        }
        self._outputs = outputs = dict[int | None, Tensor]()  # hidden states by layer, and the logits under None
        observers = {layer: partial(_save_copy, outputs, layer) for layer in hooks.layers}
        static_hooks, (tokens, starts, positions) = Hooks(observers, offsets=self._offsets), self._inputs
        rows = torch.arange(token_count, device=pool.device)

        def run_model() -> None:
            layout = PoolLayout(pool, starts, positions, max_length)
            logits, _ = runner.run_forward(tokens[None], static_hooks, rows, layout, position_ids=positions[None])
            outputs[None] = logits[0]

        self._function = run_model  # a graph holds only the addresses of the tensors that it reads
        self._replay = recorder.record_function(run_model, is_first=runner.supports_static_decoding is None)

    def run_tokens(self, tokens: np.ndarray, starts: np.ndarray, positions: np.ndarray, hooks: Hooks) -> Tensor:
        """Run `tokens` at `positions` of the sequences at pool entries `starts`. Any step overwrites the logits."""
        count, inputs = len(tokens), np.zeros(self._inputs.shape, np.int64)
        inputs[:, :count] = tokens, starts, positions
        self._inputs.copy_(torch.from_numpy(inputs))
        for layer, offset in hooks.offsets.items():
            self._offsets[layer][:count] = offset
        self._replay()
        for layer, observe in hooks.layers.items():
            observe(self._outputs[layer][:count])
        return self._outputs[None][:count]


def _save_copy(outputs: dict[int | None, Tensor], layer: int, states: Tensor) -> None:
    outputs[layer] = states.clone()  # it is read after the pass, and a later block may modify `states` in place
