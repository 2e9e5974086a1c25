"""Generation for concurrent callers, such as a server's clients or agents, which share one decoder's batches."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Any

from latentcode.backends.base import Sampling
from latentcode.backends.detokenizer import Detokenizer
from latentcode.backends.local import LocalAuthor
from latentcode.backends.scheduler import ScheduledRequest, Scheduler
from latentcode.engine.requests import DecodeSequence
from latentcode.errors import LatentcodeError
from latentcode.jobs.digest import compute_digest

DecodedSequence = DecodeSequence
_FAILURE_MESSAGE = "The model failed. The log has the cause."


class StreamingBackend:
    """Runs the model of `backend` on a decoding thread. Its steering applies only to the requests that select it."""

    def __init__(self, backend: LocalAuthor) -> None:
        self.name, self.engine, self._local = backend.name, backend.engine, backend
        self.scheduler, self._steering = Scheduler(backend), backend.device_steering

    def should_steer(self, text: str) -> bool:
        """Return whether the backend's steering applies to a conversation with this `text`. Nothing is cached."""
        return self._local.select_steered_prompts([text], use_cache=False)[0]

    def generate_sequence(
        self, prompt: tuple[int, ...], sampling: Sampling, seed: int, **options: Any
    ) -> DecodedSequence | None:
        """Block until the token ids `prompt` are completed. Return None if they fill the context.

        `options` are further fields of `DecodeRequest`. Raises `LatentcodeError` if decoding fails.
        """
        if (request := self._local.build_request(prompt, sampling, seed, **options)) is None:
            return None
        updates = queue.SimpleQueue[DecodeSequence | None]()
        self.scheduler.submit_requests([ScheduledRequest(request, updates.put)])
        while sequence := updates.get():
            if sequence.finish_reason:
                return sequence
        raise LatentcodeError(_FAILURE_MESSAGE)

    async def stream_text(
        self, prompt: tuple[int, ...], sampling: Sampling, seed: int, detokenizers: Sequence[Detokenizer], steer: bool
    ) -> AsyncGenerator[tuple[int, str], None]:
        """Sample one completion of `prompt` into each of `detokenizers`, and yield (index, new text).

        `prompt` must be shorter than the context. Closing the generator cancels the unfinished completions.
        Raises `LatentcodeError` if decoding fails.
        """
        loop, updates = asyncio.get_running_loop(), asyncio.Queue[tuple[int, str, bool] | None]()

        def publish_update(index: int, sequence: DecodeSequence | None) -> None:  # runs on the decoding thread
            update = None
            if sequence:
                delta = detokenizers[index].get_delta(len(sequence.tokens), sequence.finish_reason)
                update = index, delta, bool(sequence.finish_reason)
            loop.call_soon_threadsafe(updates.put_nowait, update)

        scheduled = []
        for index, detokenizer in enumerate(detokenizers):
            options = {"should_stop": detokenizer.should_stop, "steering": self._steering if steer else None}
            request = self._local.build_request(prompt, sampling, int(compute_digest(seed, index)[:16], 16), **options)
            assert request, "the caller checks the prompt's length"
            scheduled.append(ScheduledRequest(request, partial(publish_update, index)))
        self.scheduler.submit_requests(scheduled)
        try:
            unfinished_count = len(scheduled)
            while unfinished_count:
                if (update := await updates.get()) is None:
                    raise LatentcodeError(_FAILURE_MESSAGE)
                index, delta, is_finished = update
                unfinished_count -= is_finished
                if delta:
                    yield index, delta
        finally:
            for entry in scheduled:
                entry.is_cancelled = True
