"""A loaded model, and the forward pass that capture and generation share."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from latentcode.engine import varlen_attention
from latentcode.engine.aligned_attention import AlignedTrieLayout
from latentcode.engine.architecture import Architecture, resize_heads
from latentcode.engine.attention import ATTENTION_IMPLEMENTATION, AttentionLayout, KVTensors, TrieLayout, use_layout
from latentcode.engine.checkpoint import summarize_error
from latentcode.engine.fused_norm import fuse_rms_norms
from latentcode.engine.int8_linear import Int8Linear, mark_first_tokens
from latentcode.engine.memory_budget import MemoryBudget
from latentcode.engine.model_config import get_layer_configs, get_rope_parameters, has_only_attention_layers
from latentcode.engine.packed_linear import compress_packed_weights, pack_linear_layers
from latentcode.engine.trie import Trie
from latentcode.errors import InputError

log = logging.getLogger(__name__)
_COMPRESSION_BREAK_EVEN_TOKENS = 2000  # compression pays for itself after this many tokens, at any model size
_MIN_CHECKED_LAYERS = 4  # some models differ in every fourth block only by a flag, such as one that omits RoPE
_CHECKED_FORKS = (12, 20), (12, 40), (3, 60), (0, 80)  # the shared token count and the next token of each sequence
_CPU_LOGIT_CHUNK_SIZE = 64  # tokens; their logits stay in the CPU cache, and the allocator reuses the memory
Observer = Callable[[Tensor], None]  # receives [tokens, width]


@dataclass(frozen=True)
class Hooks:
    """The observers and interventions of one forward pass, by layer."""

    layers: Mapping[int, Observer] = field(default_factory=dict)
    heads: Mapping[int, Observer] = field(default_factory=dict)
    offsets: Mapping[int, Tensor] = field(default_factory=dict)  # added to the heads' outputs
    min_layer_count: int = 1  # the pass runs at least this many blocks
    gates: Mapping[int, Tensor] = field(default_factory=dict)  # [tokens, heads]: each multiplies a head's output
    resume: tuple[int, Tensor] | None = None  # a layer and its [tokens, width] output; no block up to it runs
    logits: Callable[[int, Tensor], None] | None = (
        None  # receives each chunk's first index, and [rows, chunk, vocabulary]
    )


class _EarlyExit(Exception):
    """Ends a forward pass once the deepest observed layer has run."""


class ModelRunner:
    """Runs forward passes. It modifies `model`, replacing its attention, and its linear layers or its norms."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype  # of the activations
        self.is_int8 = any(isinstance(module, Int8Linear) for module in model.modules())
        self.architecture = Architecture.from_model(model)
        self.memory_budget = MemoryBudget.from_model(model)
        self._query_block_size = 64 if self.device.type == "cpu" else 1024  # queries attended at a time
        self._parameters = inspect.signature(model.forward).parameters
        self._lock = threading.Lock()  # hooks are registered on the shared model
        # Some RoPE types depend on the longest sequence of a pass, so sequences cannot share a pass.
        rope_parameters = get_rope_parameters(model)
        self.has_dynamic_rope = any(rope.get("rope_type") in ("dynamic", "longrope") for rope in rope_parameters)
        self._longrope_thresholds = [
            rope["original_max_position_embeddings"] for rope in rope_parameters if rope.get("rope_type") == "longrope"
        ]
        self.can_skip_layers = False  # whether `Hooks.resume` is supported
        self._token_count, self._is_compressed = 0, False
        self._layout_type: type[TrieLayout] = AlignedTrieLayout if self.is_int8 else TrieLayout
        self._is_split = len({parameter.device for parameter in model.parameters()}) > 1
        self.supports_packing = self._is_packable() and self._enable_packing()
        self.uses_fused_kernels = self.supports_packing and self._enable_fused_kernels()
        self.supports_static_decoding = None if self.uses_fused_kernels else False  # None until a decoder checks it

    @property
    def cache_argument(self) -> str:
        """The name of the KV cache parameter of the model's `forward`."""
        return next(name for name in ("cache", "cache_params", "past_key_values") if name in self._parameters)

    def create_cache(self) -> Any:
        """Return an empty KV cache for the unpacked path, or None if the model should create its own.

        Without `layer_types`, transformers truncates its cache to any `sliding_window` in the configuration, even
        for an architecture that ignores the window. A full cache is correct in both cases.
        """
        config = get_layer_configs(self.model)[0]
        infers_window = getattr(config, "sliding_window", None) and not getattr(config, "layer_types", None)
        return (
            DynamicCache()
            if infers_window and len(self.architecture.projections) == len(self.architecture.blocks)
            else None
        )

    def can_extend_cache(self, cached_length: int, total_length: int) -> bool:
        """Return whether a KV cache of `cached_length` tokens is valid in a sequence of `total_length` tokens.

        LongRoPE changes the frequencies of every position once the sequence exceeds the original context length.
        """
        return not any(cached_length <= threshold < total_length for threshold in self._longrope_thresholds)

    def compress_weights(self) -> None:
        """Store the packed weights in float16 where that is lossless: a one-time cost that speeds up later passes."""
        with self._lock:
            if not self._is_compressed:
                compress_packed_weights(self.model)
                self._is_compressed = True

    def run_forward(
        self,
        tokens: np.ndarray | Tensor,
        hooks: Hooks,
        logit_indexes: np.ndarray | Tensor,
        layout: AttentionLayout | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, Any]:
        """Run one forward pass over `tokens`, [rows, tokens], with `hooks`, `layout` and further model `inputs`.

        Return the logits at the columns `logit_indexes`, and the model's raw output. If no logits are requested, the
        pass ends at the deepest hooked layer. With `hooks.logits`, that hook receives the logits instead.
        Raises `InputError` if a hooked layer does not exist.
        """
        # An array can index on any GPU, but copying it there waits for the whole pass.
        columns = np.asarray(logit_indexes, np.int64) if self._is_split else self._create_tensor(logit_indexes)
        slices_logits = "logits_to_keep" in self._parameters
        if slices_logits:
            inputs["logits_to_keep"] = columns
        if "position_ids" in inputs:
            inputs["position_ids"] = self._create_tensor(inputs["position_ids"])
        inputs.setdefault("use_cache", False)
        needs_grad = any(tensor.requires_grad for tensor in (*hooks.gates.values(), *hooks.offsets.values()))
        with self._lock, torch.inference_mode(not needs_grad), ExitStack() as stack, suppress(_EarlyExit):
            if layout is not None:
                stack.enter_context(use_layout(layout))
            if self.is_int8 and "position_ids" in inputs:
                stack.enter_context(mark_first_tokens(inputs["position_ids"].numpy() == 0))
            elif self.is_int8 and not inputs["use_cache"]:
                stack.enter_context(mark_first_tokens(np.indices(tokens.shape)[1] == 0))
            self._attach_hooks(hooks, stack, stop_early=not len(columns) and not inputs["use_cache"])
            inputs["input_ids"] = self._create_tensor(tokens)
            if hooks.logits and slices_logits and self.device.type == "cpu" and len(columns) > _CPU_LOGIT_CHUNK_SIZE:
                self._observe_logit_chunks(hooks.logits, inputs)
            else:
                output = self.model(**inputs)
                logits = output.logits if slices_logits else output.logits[:, columns]
                if not hooks.logits:
                    return logits, output
                hooks.logits(0, logits)
        return torch.empty(len(tokens), 0, 0), None

    def plan_trie_passes(
        self, trie: Trie, start: int = 0, past_kv: KVTensors | None = None
    ) -> Iterator[tuple[slice, TrieLayout]]:
        """Yield the nodes and layout of each forward pass over `trie`. Run each pass before requesting the next.

        The nodes before `start` must form a single path, whose keys and values are `past_kv`.
        """
        self._token_count += len(trie) - start
        if self._token_count > _COMPRESSION_BREAK_EVEN_TOKENS:
            self.compress_weights()
        ancestors, past_kv, pass_size = np.arange(start), past_kv or [], self.memory_budget.max_pass_tokens
        for pass_start in range(start, len(trie), pass_size):
            stop = min(pass_start + pass_size, len(trie))
            layout = self._layout_type(trie, pass_start, stop, ancestors, past_kv, self._query_block_size)
            yield slice(pass_start, stop), layout
            ancestors, past_kv = layout.next_ancestors, layout.next_kv

    def run_trie_pass(
        self, trie: Trie, nodes: slice, layout: AttentionLayout, hooks: Hooks, logit_indexes: np.ndarray
    ) -> Tensor:
        """Run the `nodes` of `trie` with `layout` and `hooks`. Return the logits at `logit_indexes` within `nodes`."""
        positions = trie.depths[None, nodes]
        return self.run_forward(trie.tokens[None, nodes], hooks, logit_indexes, layout, position_ids=positions)[0][0]

    def _observe_logit_chunks(self, observe: Callable[[int, Tensor], None], inputs: dict[str, Any]) -> None:
        """Run the decoder once on `inputs`, and the rest of the model, which may rescale the logits, for each chunk."""
        decoder, decoder_outputs = self.model.get_decoder(), list[Any]()
        first, *others = inputs["logits_to_keep"].split(_CPU_LOGIT_CHUNK_SIZE)
        with decoder.register_forward_hook(lambda _module, _inputs, output: decoder_outputs.append(output)):
            observe(0, self.model(**inputs | {"logits_to_keep": first}).logits)
        with _skip_block(decoder, decoder_outputs[0]):
            for index, columns in enumerate(others, start=1):
                observe(index * _CPU_LOGIT_CHUNK_SIZE, self.model(**inputs | {"logits_to_keep": columns}).logits)

    def _create_tensor(self, values: np.ndarray | Tensor) -> Tensor:
        return values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.long, device=self.device)

    def _attach_hooks(self, hooks: Hooks, stack: ExitStack, stop_early: bool) -> None:
        blocks = self.architecture.blocks
        for layer, offset in hooks.offsets.items():
            add_offset = partial(_add_offset, offset, self.architecture.head_count)
            stack.enter_context(self.architecture.get_projection(layer).register_forward_pre_hook(add_offset))
        for layer, gate in hooks.gates.items():
            stack.enter_context(
                self.architecture.get_projection(layer).register_forward_pre_hook(partial(_apply_gate, gate))
            )
        if hooks.resume:
            for block in blocks[: hooks.resume[0]]:
                stack.enter_context(_skip_block(block, hooks.resume[1][None]))
        for layer, observe in hooks.heads.items():
            projection = self.architecture.get_projection(layer)
            stack.enter_context(projection.register_forward_pre_hook(partial(_observe_input, observe)))
        for layer, observe in hooks.layers.items():
            if not 0 <= layer <= len(blocks):
                raise InputError(f"There is no layer {layer}. This model's are 0 to {len(blocks)}.")
            stack.enter_context(
                blocks[layer - 1].register_forward_hook(partial(_observe_output, observe))
                if layer
                else blocks[0].register_forward_pre_hook(partial(_observe_input, observe))
            )
        if stop_early:
            block_count, head_layer = max([hooks.min_layer_count, *hooks.layers]), max(hooks.heads, default=0)
            stack.enter_context(
                self.architecture.get_projection(head_layer).register_forward_pre_hook(_exit_early)
                if head_layer > block_count
                else blocks[block_count - 1].register_forward_hook(_exit_early)
            )

    def _is_packable(self) -> bool:
        """Return whether the configuration allows packing. Recurrent layers ignore masks, and would mix sequences."""
        config = self.model.config.get_text_config()
        return (
            getattr(self.model, "_supports_attention_backend", False)
            and has_only_attention_layers(config)
            and len(self.architecture.projections) == len(self.architecture.blocks)
            and not self.has_dynamic_rope
        )

    def _count_representative_layers(self) -> int:
        """Return the depth at which every kind of block has occurred. Checking no deeper leaves weights unloaded."""
        blocks = self.architecture.blocks
        layer_types = getattr(self.model.config.get_text_config(), "layer_types", None) or [None] * len(blocks)
        kinds = [
            (layer_type, [(name, type(module)) for name, module in block.named_modules()])
            for layer_type, block in zip(layer_types, blocks, strict=False)
        ]
        return max(min(_MIN_CHECKED_LAYERS, len(blocks)), *(kinds.index(kind) + 1 for kind in kinds))

    def _detect_layer_skipping(self, module: Any, inputs: Any, output: Any) -> None:
        shares_kv = getattr(self.model.config.get_text_config(), "num_kv_shared_layers", 0)
        self.can_skip_layers = isinstance(output, Tensor) and not shares_kv

    def _enable_packing(self) -> bool:
        """Switch to packed attention if a forked trie reproduces an unpacked pass, and return whether it does."""
        trie = Trie([np.array(tokens, np.int32) for tokens in ([1, 2, 3, 4], [1, 5, 6])])
        states: list[Tensor] = []
        hooks = Hooks(layers={self._count_representative_layers(): lambda state: states.append(state[-1].float())})
        no_logits = np.empty(0, int)
        with self.architecture.blocks[0].register_forward_hook(self._detect_layer_skipping):
            self.run_forward(trie.tokens[None, trie.paths[1]], hooks, no_logits)
        original = self.model.config._attn_implementation
        self.model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        # A model that edits its attention mask fails on the empty one with a shape error.
        with suppress(RuntimeError, AttributeError):
            self.run_trie_pass(trie, *next(self.plan_trie_passes(trie)), hooks, no_logits)
        tolerance = 1e-3 if self.dtype == torch.float32 and not self.is_int8 else 0.1
        if len(states) == 2 and (states[0] - states[1]).norm() <= tolerance * states[0].norm():
            if self.device.type == "cpu":
                pack_linear_layers(self.model, self.dtype)
                self.architecture = Architecture.from_model(self.model)  # the projections are new modules now
            return True
        self.model.set_attn_implementation(original)
        return False

    def _enable_fused_kernels(self) -> bool:
        """Switch to fused attention and norms if every layer's attention is reproduced, and return whether it is."""
        if self._is_split or not varlen_attention.is_kernel_available(self.device, self.dtype):
            return False
        trie = Trie([np.r_[1 : 1 + shared, start : start + 9].astype(np.int32) for shared, start in _CHECKED_FORKS])
        layouts = (
            layout_type(trie, 0, len(trie), np.arange(0), [], self._query_block_size)
            for layout_type in (varlen_attention.VarlenTrieLayout, TrieLayout)
        )
        hooks, comparison = (
            Hooks(min_layer_count=len(self.architecture.blocks)),
            varlen_attention.ComparisonLayout(*layouts),
        )
        try:
            self.run_trie_pass(trie, slice(0, len(trie)), comparison, hooks, np.empty(0, int))
        except (RuntimeError, ArithmeticError) as error:  # the kernel rejects some head sizes
            log.warning("Running without fused attention, which is slower: %s", summarize_error(error))
            return False
        self._layout_type = varlen_attention.VarlenTrieLayout
        fuse_rms_norms(self.model)
        return True


def _add_offset(offset: Tensor, head_count: int, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0] + resize_heads(offset, head_count, inputs[0].shape[-1]).to(inputs[0]), *inputs[1:])


def _apply_gate(gate: Tensor, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    by_head = inputs[0].unflatten(-1, (gate.shape[1], -1))
    return ((by_head * gate[..., None].to(by_head)).flatten(-2), *inputs[1:])


@contextmanager
def _skip_block(block: Any, output: Any) -> Iterator[None]:
    """Make `block` return `output` without running. A split model's blocks already have their own `forward`."""
    original = vars(block).get("forward")
    block.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del block.forward
        if original:
            block.forward = original


def _observe_input(observe: Observer, module: Any, inputs: tuple[Tensor, ...]) -> None:
    observe(inputs[0].flatten(0, -2))


def _observe_output(observe: Observer, module: Any, inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
    observe((output if isinstance(output, Tensor) else output[0]).flatten(0, -2))


def _exit_early(*_: Any) -> None:
    raise _EarlyExit
