"""The backend protocols, and the requests and completions that they exchange."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal, Protocol

from latentcode.errors import InputError
from latentcode.jobs.digest import compute_digest

if TYPE_CHECKING:
    from latentcode.engine.conversation_encoding import ChatEncoder
    from latentcode.engine.engine import Engine
    from latentcode.engine.passages import Capture, Passage, Taps
    from latentcode.engine.requests import Steering

StopReason = Literal["end", "fence", "cut off", "prompt too long"]


@dataclass(frozen=True)
class Sampling:
    """Decoding parameters. Construction raises `InputError` for a value out of range."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 0.95
    max_tokens: int = 1024
    thinking: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature <= 100):
            raise InputError(f"temperature must be in [0, 100], got {self.temperature!r}.")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be in (0, 1], got {self.top_p!r}.")
        if not (isinstance(self.max_tokens, Integral) and self.max_tokens >= 1):
            raise InputError(f"max_tokens must be an integer of at least 1, got {self.max_tokens!r}.")


@dataclass(frozen=True)
class GenerationRequest:
    """One user turn and its sampling seed. The field names are part of the cache key."""

    prompt: str
    seed: int


@dataclass(frozen=True)
class Completion:
    """A model's reply to a `GenerationRequest`. The field names are the keys of its cached JSON."""

    text: str
    stopped: StopReason
    tokens: int  # the number generated
    prompt_mark: str | None = None  # `compute_token_digest` of the prompt, if a server reports its token ids


def compute_token_digest(token_ids: Iterable[int]) -> str:
    """Return a digest of `token_ids` that does not depend on their integer type."""
    return compute_digest([int(token) for token in token_ids])


class GenerationBackend(Protocol):
    """A model that generates completions."""

    @property
    def name(self) -> str:
        """The model's name, as recorded in output rows."""

    @property
    def identity(self) -> str:
        """A cache key that changes whenever the same request could get another completion."""

    @property
    def engine(self) -> "Engine | None":
        """The in-process model, which a ranker can share; None for a remote model."""

    @property
    def steering(self) -> "Steering | None":
        """The offsets added to attention head outputs, by layer."""

    def generate_completions(
        self, requests: Sequence[GenerationRequest], sampling: Sampling
    ) -> Iterable[tuple[int, Completion]]:
        """Yield (index in `requests`, completion) as each finishes. A failure is raised, never yielded."""


class ActivationBackend(Protocol):
    """A model whose activations can be captured. `Engine` implements it."""

    @property
    def context_length(self) -> int:
        """The maximum number of tokens in a passage."""

    @property
    def chat(self) -> "ChatEncoder":
        """The tokenizer and chat template with which passages must be encoded."""

    def capture(self, passages: "Sequence[Passage]", taps: "Taps") -> "Iterator[tuple[int, Capture]]":
        """Yield (index in `passages`, activations at `taps`) in any order."""
