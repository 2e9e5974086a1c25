"""Prefill: of a long prompt in chunks, so that it does not stall decoding, and of short prompts in batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from latentcode.engine.attention import AttentionLayout
from latentcode.engine.kv_cache import KVCache, KVCacheManager
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.requests import CachedPrefix, DecodeRequest
from latentcode.engine.trie import Trie, count_shared_tokens


@dataclass(frozen=True, eq=False)
class Prefill:
    """The prefilled part of a request's prompt."""

    request: DecodeRequest
    cached_prefix: CachedPrefix
    logits: Tensor
    activations: np.ndarray | None
    new_token_count: int

    def is_complete_for(self, request: DecodeRequest) -> bool:
        """Return whether this prefill covers the whole prompt of `request`, with the same settings."""
        is_complete = len(self.cached_prefix.kv_cache.tokens) == len(request.prompt)
        return is_complete and request.shares_prefill_with(self.request)


def prefill_chunk(
    runner: ModelRunner, manager: KVCacheManager, request: DecodeRequest, earlier: Sequence[Prefill], max_tokens: int
) -> Prefill:
    """Prefill the next `max_tokens` tokens of the prompt of `request`.

    It continues from the request's cached prefix or from one of the `earlier` prefills, whichever shares most tokens
    with the prompt: most prompts share a system message.
    """
    prompt, states = np.array(request.prompt, np.int32), dict[int, Tensor]()

    def save_last_token(layer: int, layer_states: Tensor) -> None:
        states[layer] = layer_states[-1].float().cpu().clone()

    prefixes = filter(None, (request.cached_prefix, *(prefill.cached_prefix for prefill in earlier)))
    usable = (prefix.kv_cache for prefix in prefixes if prefix.steering is request.steering)
    cached = max(usable, key=lambda kv_cache: count_shared_tokens(kv_cache.tokens, prompt), default=None)
    cached_count = count_shared_tokens(cached.tokens, prompt) if cached else 0
    if runner.supports_packing:  # some unpacked models give different activations for a chunked prompt
        prompt = prompt[: cached_count + max_tokens]
    observers = {layer: partial(save_last_token, layer) for layer in request.prompt_layers}
    kv_cache, logits = manager.prefill_prompt(prompt, cached, Hooks(observers, offsets=request.steering or {}))
    stacked = np.stack([states[layer] for layer in request.prompt_layers]) if states else None
    return Prefill(request, CachedPrefix(kv_cache, request.steering), logits, stacked, len(prompt) - cached_count)


def prefill_batch(runner: ModelRunner, requests: Sequence[DecodeRequest]) -> list[Prefill]:
    """Prefill the whole prompts of `requests` in one pass, as one short prompt leaves most of a GPU idle.

    The requests must have equal `steering` and `prompt_layers`, and all layers must have equal KV shapes.
    """
    prompts, first = [np.array(request.prompt, np.int32) for request in requests], requests[0]
    trie, states = Trie(prompts), dict[int, Tensor]()
    last_nodes = np.array([path[-1] for path in trie.paths])

    def save_last_tokens(layer: int, layer_states: Tensor) -> None:
        states[layer] = layer_states[last_nodes].float().cpu()

    [(nodes, layout)] = runner.plan_trie_passes(trie)
    hooks = Hooks(
        {layer: partial(save_last_tokens, layer) for layer in first.prompt_layers}, offsets=first.steering or {}
    )
    logits = runner.run_trie_pass(trie, nodes, recorder := _KVRecorder(layout), hooks, last_nodes)
    kv = torch.stack(recorder.tensors).unflatten(0, (-1, 2))
    prefills = []
    for index, (request, prompt, path) in enumerate(zip(requests, prompts, trie.paths, strict=True)):
        prefix = CachedPrefix(KVCache(prompt, kv[:, :, :, path]), request.steering)
        activations = np.stack([states[layer][index] for layer in first.prompt_layers]) if states else None
        prefills.append(Prefill(request, prefix, logits[index], activations, len(prompt)))
    return prefills


class _KVRecorder:
    """An `AttentionLayout` that keeps each layer's keys and values, and otherwise acts as `layout`."""

    def __init__(self, layout: AttentionLayout) -> None:
        self._layout = layout
        self.tensors: list[Tensor] = []

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self.tensors += key, value
        return self._layout.compute_attention(query, key, value, scale, window)
