"""Tokenize a run so that each step follows the history that the model saw when it generated that step."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from latentcode.agents.trajectories import AgentRun
from latentcode.backends.base import ActivationBackend
from latentcode.engine.passages import Passage
from latentcode.engine.trie import count_shared_tokens
from latentcode.errors import InputError

log = logging.getLogger(__name__)
STRIDE = 5  # one in this many assistant tokens is captured


@dataclass(frozen=True, eq=False)
class Replay:
    """The forward passes that cover a run. Each passage's first span is the last token before its first step."""

    passages: list[Passage]
    steps: np.ndarray  # a row for each captured step: its index, its captured token count, the run's later token count
    token_count: int  # of the whole run; a prefix that consecutive passages share counts once


def replay_run(run: AgentRun, backend: ActivationBackend, first_tokens: int | None = None) -> Replay:
    """Return the passages for the steps of `run` that end within `first_tokens` (by default, all steps).

    Raises:
        InputError: No step qualifies, a passage exceeds the context of `backend`, or its template rejects the run.
    """
    try:
        return _build_replay(run, backend, first_tokens, excluded={"copied"})
    except InputError as error:
        if not any(message.reasoning_content for message in run.messages):
            raise
        replay = _build_replay(run, backend, first_tokens, excluded={"copied", "reasoning_content"})
        log.warning("%s is read without its reasoning. With it: %s", run.source or run.task_id, error)
        return replay


def _build_replay(run: AgentRun, backend: ActivationBackend, first_tokens: int | None, excluded: set[str]) -> Replay:
    turns = [{key: value for key, value in item.to_dict().items() if key not in excluded} for item in run.messages]
    passages, rows, token_count, previous_tokens = [], [], 0, np.empty(0, np.int32)
    for message_indexes, step_indexes in _split_segments(run):
        tokens, spans = backend.chat.encode_transcript([turns[index] for index in message_indexes], run.tools or None)
        assistant_indexes = [index for index in message_indexes if turns[index]["role"] == "assistant"]
        span_by_message = dict(zip(assistant_indexes, spans, strict=True))
        prompt_length = span_by_message[run.steps[step_indexes[0]].message][0]
        offset = token_count - count_shared_tokens(previous_tokens, tokens[:prompt_length])
        token_count, previous_tokens = offset + spans[-1][1], tokens[: spans[-1][1]]
        captured_positions: list[int] = []
        for step_index in step_indexes:
            start, stop = span_by_message[run.steps[step_index].message]
            if start < stop and (not first_tokens or offset + stop <= first_tokens):
                positions = range(min(start + STRIDE, stop) - 1, stop, STRIDE)
                captured_positions += positions if captured_positions else [start - 1, *positions]
                rows.append((step_index, len(positions), offset + stop))
                length = stop
        if not captured_positions:
            continue
        if length > backend.context_length:
            raise InputError(
                f"its {length:,} tokens do not fit the model's {backend.context_length:,}. See --first-tokens."
            )
        passages.append(Passage(tokens[:length], tuple((position, position + 1) for position in captured_positions)))
    if not passages:
        raise InputError("no step ends within the tokens read.")
    return Replay(passages, np.array([(index, count, token_count - end) for index, count, end in rows]), token_count)


def _split_segments(run: AgentRun) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the message indexes and step indexes of each maximal group of steps whose history only grows."""
    message_indexes, step_indexes = list[int](), list[int]()
    for step_index, step in enumerate(run.steps):
        message = run.messages[step.message]
        if message.content is None and not message.tool_calls:  # a malformed reply whose text was not logged
            continue
        history = step.get_history()
        if history[: len(message_indexes)] != message_indexes:
            yield message_indexes, step_indexes
            step_indexes = []
        message_indexes = [*history, step.message]
        step_indexes.append(step_index)
    if step_indexes:
        yield message_indexes, step_indexes
