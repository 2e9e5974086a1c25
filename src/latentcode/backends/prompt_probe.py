"""A linear probe on a prompt's hidden states, which selects the prompts that are steered."""

import re
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from latentcode.engine.engine import Engine
from latentcode.engine.passages import Passage, Taps, require_finite
from latentcode.languages.prompts import strip_generation_instruction

MAX_PROMPT_TOKENS = 1024
_WINDOW_TOKENS, _WINDOW_STRIDE = 64, 32
_FENCE_LINE = re.compile(r"^```[\w+#]*$\n?", re.MULTILINE)


class PromptProbe(BaseModel, frozen=True):
    """A logistic regression on the mean output of `layer`. Field names are its stored keys."""

    layer: int
    weights: tuple[float, ...] = Field(repr=False)
    bias: float
    threshold: float  # the lowest logit at which a prompt is steered
    steered_rates: dict[str, float] = {}  # by class of prompt, in cross-validation

    def select_prompts(self, engine: Engine, prompts: Sequence[str], *, use_cache: bool = True) -> list[bool]:
        """Return whether each of `prompts` is steered on `engine`. `use_cache` enables the activation cache.

        A prompt is steered if the whole or any window of it reaches `threshold`, so that a long context does not
        dilute one relevant sentence. An empty prompt, or one above `MAX_PROMPT_TOKENS`, is steered without a capture.
        """
        weights = np.array(self.weights)
        return [
            states is None or bool((states @ weights).max() + self.bias >= self.threshold)
            for states in capture_prompt_states(engine, prompts, self.layer, use_cache=use_cache)
        ]


def capture_prompt_states(
    engine: Engine, prompts: Sequence[str], layer: int, *, use_cache: bool = True
) -> list[np.ndarray | None]:
    """Return the [spans, width] mean outputs of `layer` for each of `prompts`: the whole prompt, then its windows.

    The result is None for a prompt that is empty or too long. `use_cache` enables the activation cache.
    """
    passages = {prompt: passage for prompt in dict.fromkeys(prompts) if (passage := _encode_prompt(engine, prompt))}
    keys = list(passages)
    captures = dict(engine.capture(list(passages.values()), Taps((layer,)), use_cache=use_cache))
    states = {keys[index]: capture.layers[:, 0] for index, capture in captures.items()}
    require_finite(*states.values())
    return [states.get(prompt) for prompt in prompts]


def _encode_prompt(engine: Engine, prompt: str) -> Passage | None:
    # Without the instruction and the fences, a task has the same states in `generate` and in a chat request.
    if not (text := _FENCE_LINE.sub("", strip_generation_instruction(prompt)).strip()):
        return None
    encoded = engine.chat.encode(text)
    start, stop = encoded.span(0, 0, len(text))
    if stop - start > MAX_PROMPT_TOKENS or stop > engine.context_length:
        return None
    last_start = stop - _WINDOW_TOKENS
    starts = [*range(start, last_start, _WINDOW_STRIDE), last_start] if last_start > start else []
    return Passage(encoded.tokens[:stop], ((start, stop), *((first, first + _WINDOW_TOKENS) for first in starts)))
