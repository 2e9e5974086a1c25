"""The decoding thread, on which concurrent requests share batches."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from latentcode.backends.local import LocalAuthor
from latentcode.engine.decoder import Decoder
from latentcode.engine.requests import DecodeRequest, DecodeSequence
from latentcode.errors import LatentcodeError

log = logging.getLogger(__name__)

STALL_TIMEOUT_SECONDS = 120
_MAX_CONSECUTIVE_FAILURES = 3
_CLOSE_TIMEOUT_SECONDS = 5


@dataclass(eq=False)
class ScheduledRequest:
    request: DecodeRequest
    on_update: Callable[[DecodeSequence | None], None]  # called on the decoding thread; None reports a failure
    is_cancelled: bool = False


class Scheduler:
    """Each submitted request finishes, is cancelled, or gets `on_update(None)`. No error stops the thread."""

    def __init__(self, backend: LocalAuthor) -> None:
        self._backend, self._inbox = backend, queue.SimpleQueue[list[ScheduledRequest] | None]()
        self._running: dict[DecodeSequence, ScheduledRequest] = {}
        self._decoder = self._create_decoder()
        self._step_start_time: float | None = None
        self._consecutive_failure_count = 0
        self._is_stopped, self._stop_lock = False, threading.Lock()
        self._thread = threading.Thread(target=self._run_thread, daemon=True)
        self._thread.start()

    @property
    def request_count(self) -> int:
        return len(self._running)

    def get_fault(self) -> str | None:
        """Return why requests are not being served, or None if the decoding thread is healthy."""
        start_time = self._step_start_time
        if self._is_stopped:
            return "The decoding thread has stopped."
        if start_time is not None and time.monotonic() - start_time > STALL_TIMEOUT_SECONDS:
            return f"A decoding step has run for more than {STALL_TIMEOUT_SECONDS} seconds."
        if self._consecutive_failure_count >= _MAX_CONSECUTIVE_FAILURES:
            return f"The last {self._consecutive_failure_count} decoding steps failed."
        return None

    def submit_requests(self, entries: list[ScheduledRequest]) -> None:
        """Queue `entries` together, so that they share a prefill. They fail at once if the thread has stopped."""
        with self._stop_lock:
            if not self._is_stopped:
                self._inbox.put(entries)
                return
        for entry in entries:
            _notify_caller(entry, None)

    def close(self) -> None:
        """Stop the thread after its current step, and fail the unfinished requests."""
        self._inbox.put(None)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _create_decoder(self) -> Decoder:
        backend = self._backend
        return Decoder(backend.engine.model_runner, backend.eos_token_ids, backend.batch_size, interactive=True)

    def _run_thread(self) -> None:
        try:
            while self._admit_requests():
                self._step_start_time = time.monotonic()
                try:
                    self._run_step()
                except (
                    BaseException
                ) as error:  # a panic in a Rust extension, such as the tokenizer, is not an Exception
                    self._recover_from_failure(error)
                self._step_start_time = None
        finally:
            with self._stop_lock:
                self._is_stopped = True
            self._fail_running_requests()
            while not self._inbox.empty():
                for entry in self._inbox.get() or ():
                    _notify_caller(entry, None)

    def _admit_requests(self) -> bool:
        """Move the inbox to the decoder, blocking while there is no work. Return False after `close`."""
        while not (self._decoder.is_busy and self._inbox.empty()):
            if (entries := self._inbox.get()) is None:
                return False
            for entry in entries:
                try:
                    self._running[self._decoder.submit_request(entry.request)] = entry
                except Exception:
                    log.exception("The decoder rejected a request.")
                    _notify_caller(entry, None)
        return True

    def _run_step(self) -> None:
        for sequence in [sequence for sequence, entry in self._running.items() if entry.is_cancelled]:
            self._decoder.cancel_sequence(sequence)
            del self._running[sequence]
        for sequence in self._decoder.run_step():
            self._consecutive_failure_count = 0
            _notify_caller(self._running.pop(sequence) if sequence.finish_reason else self._running[sequence], sequence)

    def _recover_from_failure(self, error: BaseException) -> None:
        """Fail the running requests, whose KV cache is in an unknown state, and continue with a new decoder."""
        log.error("A decoding step failed.", exc_info=error)
        self._consecutive_failure_count += 1
        self._fail_running_requests()
        self._decoder = self._create_decoder()
        if isinstance(error, torch.OutOfMemoryError):
            with suppress(LatentcodeError):
                self._backend.engine.model_runner.memory_budget.halve_limits()

    def _fail_running_requests(self) -> None:
        entries, self._running = self._running, {}
        for entry in entries.values():
            _notify_caller(entry, None)


def _notify_caller(entry: ScheduledRequest, sequence: DecodeSequence | None) -> None:
    """Call `entry.on_update(sequence)`. If it raises, cancel and fail that request alone."""
    try:
        entry.on_update(sequence)
    except Exception:
        log.exception("A request's callback failed.")
        entry.is_cancelled = True
        if sequence is not None:
            _notify_caller(entry, None)
