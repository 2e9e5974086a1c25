"""Capture the activations that a `ProbeConfig` specifies, for a task and a program."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from latentcode.data.tasks import Task
from latentcode.engine.conversation_encoding import EncodedChat
from latentcode.engine.engine import Engine
from latentcode.engine.passages import Passage, Span, Taps, require_finite
from latentcode.jobs.progress import track_progress
from latentcode.jobs.runner import DISPATCHER
from latentcode.languages.prompts import format_task, localize_template
from latentcode.probes.config import ProbeConfig, PromptTemplate

Program = tuple[Task, str]
_GPU_BATCH_SIZE = 2048  # passages; a batch's last forward pass overlaps with nothing, so it should have many


@dataclass(frozen=True, eq=False)
class Activations:
    states: list[np.ndarray]  # one vector for each of the config's blocks
    logprobs: np.ndarray  # of the code's tokens; empty unless the config requests them
    trace: np.ndarray  # [tokens, layers x width]; empty unless the config is `per_token`


@dataclass(frozen=True, eq=False)
class EncodedProgram:
    """A tokenized chat. Its response is the code or, if the code is in the user's turn, any reply."""

    encoded: EncodedChat
    turn: int  # of the response: 0 is the prompt, 1 the reply
    start: int  # of the response, in characters of its turn
    length: int

    def get_token_span(self, start: int = 0, stop: int | None = None) -> Span:
        """Return the span of tokens that covers the response's characters from `start` to `stop`."""
        return self.encoded.span(self.turn, self.start + start, self.start + (self.length if stop is None else stop))


def encode_program(engine: Engine, template: PromptTemplate, task: Task, code: str) -> EncodedProgram:
    """Return `template`, filled with `task` and `code` and tokenized by `engine`."""

    def fill_template(text: str) -> str:  # piece by piece, so that braces in a user's text stay text
        pieces = localize_template(text, task).split("{code}")
        return code.join(piece.replace("{task}", format_task(task)) for piece in pieces)

    encoded = engine.chat.encode(fill_template(template.prompt), reply := fill_template(template.reply))
    prefix, has_code, _ = (template.reply or template.prompt).partition("{code}")
    start, length = (len(fill_template(prefix)), len(code)) if has_code else (0, len(reply))
    return EncodedProgram(encoded, int(bool(template.reply)), start, length)


def build_passage(engine: Engine, config: ProbeConfig, task: Task, code: str) -> Passage:
    """Return the tokens of `task` and `code`, with a span for each pooling in `config`."""
    program = encode_program(engine, config.framing, task, code)
    (start, stop), end = program.get_token_span(), len(program.encoded.tokens)
    spans = {"mean": (start, stop), "last": (stop - 1, stop), "end": (end - 1, end)}
    scored_span = (start, stop) if config.logprobs else None
    traced_span = (start, min(stop + 1, end)) if config.per_token else None  # the next token shows a missing statement
    pooled_spans = tuple(spans[pooling] for pooling in config.readouts)
    return Passage(program.encoded.tokens, pooled_spans, scored_span, traced_span)


def capture_passages(
    engine: Engine, config: ProbeConfig, passages: Sequence[Passage]
) -> Iterator[tuple[int, Activations]]:
    """Yield (index, activations) for `passages`, in no fixed order.

    A passage that exceeds the context length is skipped, never truncated. Raises `LatentcodeError` on overflow.
    """
    indices = [index for index, passage in enumerate(passages) if len(passage.tokens) <= engine.context_length]
    for position, capture in engine.capture([passages[index] for index in indices], Taps(config.layers, config.heads)):
        require_finite(*vars(capture).values())
        spans = zip(capture.layers, capture.heads, strict=True)
        states = [state.ravel() for layers, heads in spans for state in (*layers, *heads)]
        if config.layers and config.heads:  # in some models the heads' total width is not that of the layers
            width = max(map(len, states), default=0)
            states = [np.pad(state, (0, width - len(state))) for state in states]
        yield indices[position], Activations(states, capture.logprobs, capture.trace)


def capture_lazily(
    engine: Engine, config: ProbeConfig, tasks: Sequence[Task], create_passage: Callable[[int], Passage | None]
) -> Iterator[tuple[int, Activations]]:
    """Like `capture_passages`, for `create_passage(index)` at each index of `tasks`. None skips an index.

    On a GPU, the next batch is tokenized between the results of the current one, while the GPU runs a forward pass.
    A second thread would instead compete for the GIL at every kernel launch.
    """
    batch_size = _get_batch_size(engine, len(tasks))
    first_indexes: dict[Task, int] = {}  # a task's passages stay together, as they share their prefix
    order = sorted(range(len(tasks)), key=lambda index: first_indexes.setdefault(tasks[index], index))
    remaining = ((index, passage) for index in order if (passage := create_passage(index)))
    following: list[tuple[int, Passage]] = []
    with track_progress("Capturing batches" if batch_size < len(tasks) else None, len(tasks)) as advance:
        while batch := [*following, *islice(remaining, batch_size - len(following))]:
            following = []
            for position, activations in capture_passages(engine, config, [passage for _, passage in batch]):
                yield batch[position][0], activations
                advance()
                following += islice(remaining, 1)


def _get_batch_size(engine: Engine, passage_count: int) -> int:
    is_batched = passage_count > _GPU_BATCH_SIZE and engine.device.type == "cuda" and not DISPATCHER.get()
    return _GPU_BATCH_SIZE if is_batched else passage_count
