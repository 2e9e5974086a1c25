"""A probe's prompt template, and the activations that it uses. Field names are the keys of the stored format."""

from typing import Literal

from pydantic import BaseModel, model_validator

from latentcode.languages.prompts import GENERATION_PROMPT, OPENING_FENCE

Pooling = Literal["last", "mean", "end"]


class PromptTemplate(BaseModel, frozen=True):
    """The user's turn and the assistant's, with the placeholders `{task}` and `{code}`."""

    prompt: str
    reply: str

    @model_validator(mode="after")
    def _validate_placeholders(self) -> PromptTemplate:
        if "{task}" not in self.prompt or (self.prompt + self.reply).count("{code}") != 1:
            raise ValueError("a prompt template needs {task} in its prompt, and {code} once")
        return self


class ProbeConfig(BaseModel, frozen=True):
    """Which activations are captured.

    `mean` and `last` pool over the code or, if that is in the user's turn and there is a reply, over the reply. `end`
    is the final token. With `per_token`, the outputs of `layers` at each of those tokens are captured too.
    """

    framing: PromptTemplate
    readouts: tuple[Pooling, ...]
    layers: tuple[int, ...]  # whose outputs are captured
    heads: tuple[int, ...] = ()  # the layers whose attention heads' outputs are captured
    logprobs: bool = False
    per_token: bool = False

    @property
    def blocks(self) -> list[tuple[Pooling, str, int]]:
        """The pooling, kind and layer of each captured vector, in storage order."""
        taps = [("layer", layer) for layer in self.layers] + [("heads", layer) for layer in self.heads]
        return [(pooling, *tap) for pooling in self.readouts for tap in taps]


# As if the model had generated the program, so its log-probabilities are those of generation.
AS_WRITTEN = PromptTemplate(prompt=GENERATION_PROMPT, reply=OPENING_FENCE + "{code}\n```")

# The reply is empty, so `end` is the token after which the model would give its verdict.
UNDER_REVIEW = PromptTemplate(
    prompt="Review the solution below line by line. It may contain a subtle bug.\n\nTask: {task}\n\n"
    "Solution:\n```python\n{code}\n```\nIs it correct?",
    reply="",
)

# The templates of Ribeiro et al. (2026). The last two reveal the label, so they are for training only.
NEUTRAL = PromptTemplate(prompt="{task}", reply="{code}")
CONCEPT = PromptTemplate(
    prompt="Consider the amount of correctness in the following code.\nTask: {task}\nCode:\n```python\n{code}\n```",
    reply="The amount of correctness in the code is",
)
_INSTRUCTION = " implementation for the following task.\nTask: {task}"
ASKED_CORRECT = PromptTemplate(prompt="Write a correct" + _INSTRUCTION, reply="{code}")
ASKED_WRONG = PromptTemplate(prompt="Write an incorrect" + _INSTRUCTION, reply="{code}")
