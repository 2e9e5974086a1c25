"""The inputs and results of activation capture."""

from dataclasses import dataclass, field

import numpy as np

from latentcode.engine.trie import Tokens
from latentcode.errors import LatentcodeError

Span = tuple[int, int]  # token positions [start, stop)


@dataclass(frozen=True, eq=False)
class Passage:
    """A token sequence to capture.

    Activations are averaged over each of `spans`, and kept for each token of `traced`. `scored` gets log-probabilities.

    Raises:
        ValueError: There is no span, a span is empty or out of range, or `scored` starts at 0.
    """

    tokens: Tokens
    spans: tuple[Span, ...] = ()
    scored: Span | None = None
    traced: Span | None = None

    @property
    def requested_spans(self) -> tuple[Span, ...]:
        return (*self.spans, *filter(None, [self.scored, self.traced]))

    @property
    def prefix_key(self) -> bytes:
        """The tokens before the first span, which the candidates of one task share."""
        return self.tokens[: min(start for start, _ in self.requested_spans)].tobytes()

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", np.asarray(self.tokens, np.int32))
        requested = self.requested_spans
        if not requested or not all(0 <= start < stop <= len(self.tokens) for start, stop in requested):
            raise ValueError(f"spans {requested} must be non-empty and lie within {len(self.tokens)} tokens")
        if self.scored and self.scored[0] == 0:
            raise ValueError("the first token has no log-probability")


def create_last_token_passage(tokens: Tokens) -> Passage:
    """Return a passage whose only span is the last of `tokens`."""
    return Passage(tokens, ((len(tokens) - 1, len(tokens)),))


@dataclass(frozen=True)
class Taps:
    """The layers whose outputs, and the layers whose attention heads' outputs, are captured."""

    layers: tuple[int, ...] = ()
    heads: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Capture:
    """The activations and log-probabilities of one passage, in float32 whatever the model's dtype.

    `trace` is float16. It joins the outputs of the tapped layers, each scaled to unit RMS.
    """

    layers: np.ndarray  # [spans, tapped layers, width]
    heads: np.ndarray  # [spans, tapped layers, heads, head size]; smaller heads are zero-padded to the largest
    logprobs: np.ndarray  # [scored tokens]
    trace: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float16))  # [traced tokens, layers x width]


def require_finite(*arrays: np.ndarray) -> None:
    """Raise `LatentcodeError` if any of `arrays` contains NaN or infinity."""
    if not all(np.isfinite(array).all() for array in arrays):
        raise LatentcodeError("The model's states overflowed. Run it with --dtype float32.")
