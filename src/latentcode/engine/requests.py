"""The decoder's requests, and the state of their sequences."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

from latentcode.engine.kv_cache import KVCache

Steering = Mapping[int, Tensor]  # by layer: an offset to its heads' outputs, added at every position


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    """The KV cache of a finished sequence. A request that receives it prefills only its new tokens."""

    kv_cache: KVCache
    steering: Steering | None


@dataclass(frozen=True, eq=False)
class DecodeRequest:
    """A tokenized prompt with its sampling parameters."""

    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    should_stop: Callable[[list[int]], bool] | None = None  # receives the tokens generated so far
    steering: Steering | None = None
    prompt_layers: tuple[int, ...] = ()  # layers to capture at the prompt's last token
    cached_prefix: CachedPrefix | None = None
    keep_kv_cache: bool = False
    trace_layers: tuple[int, ...] = ()  # layers to capture at each generated token

    def shares_prefill_with(self, other: "DecodeRequest") -> bool:
        """Return whether this request and `other` can start as one branch."""
        return (
            (self.prompt, self.temperature, self.top_p, self.prompt_layers)
            == (other.prompt, other.temperature, other.top_p, other.prompt_layers)
        ) and self.steering is other.steering


@dataclass(eq=False)
class DecodeSequence:
    """A request in progress. `tokens` grows at each decode step, and never includes the EOS token."""

    request: DecodeRequest
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    finish_reason: Literal["end", "stop", "length", "cancelled"] | None = None
    prompt_activations: np.ndarray | None = None  # [prompt layers, width]
    cached_prefix: CachedPrefix | None = None
    trace: list[np.ndarray] = field(default_factory=list)  # [trace layers, width] per decoded token
