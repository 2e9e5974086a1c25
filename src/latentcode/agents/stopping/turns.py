"""A run as the monitor reads it: the task, then each step's reply, commands and output.

Lengths are in characters, because a hosted model's tokenizer is unknown.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from latentcode.agents.trajectories import RunMessage, Step


@dataclass(frozen=True)
class Prompt:
    """The messages before a run's first step."""

    task: str  # the last user message
    length: int

    @classmethod
    def from_messages(cls, messages: Sequence[RunMessage]) -> Prompt:
        """Return the prompt that `messages` form."""
        task = next((message.text for message in reversed(messages) if message.role == "user"), "")
        return cls(task, sum(map(count_characters, messages)))


@dataclass(frozen=True)
class Turn:
    """One step, with the messages that follow it."""

    reply: str  # with its reasoning
    actions: tuple[str, ...]
    output: str
    reply_length: int  # with its reasoning and tool calls
    output_length: int


def split_turns(messages: Sequence[RunMessage], steps: Sequence[Step]) -> list[Turn]:
    """Return a turn for each of `steps`, which index `messages`."""
    turns, stops = [], [*(step.message for step in steps), len(messages)][1:]
    for step, stop in zip(steps, stops, strict=True):
        reply, outputs = messages[step.message], messages[step.message + 1 : stop]
        turns.append(
            Turn(
                reply="\n".join(filter(None, [reply.reasoning_content, reply.text])),
                actions=tuple(step.actions),
                output="\n".join(message.text for message in outputs),
                reply_length=count_characters(reply),
                output_length=sum(map(count_characters, outputs)),
            )
        )
    return turns


def count_characters(message: RunMessage) -> int:
    """Return the length of the text, reasoning and tool call arguments of `message`."""
    call_length = sum(len(call.function.arguments) for call in message.tool_calls or ())
    return len(message.text) + len(message.reasoning_content or "") + call_length


def clip_text(text: str, max_length: int) -> str:
    """Return `text`, or its start and end if it exceeds `max_length` characters."""
    return text if len(text) <= max_length else f"{text[: max_length // 2]}\n{text[-max_length // 2 :]}"
