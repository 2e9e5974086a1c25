"""Dynamic batching, for trainers that request one reward at a time from many threads or connections."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from queue import Empty, SimpleQueue


class BatchQueue[In, Out]:
    """Calls `compute_batch` on `executor`, with up to `max_batch_size` of the items that are waiting."""

    def __init__(self, compute_batch: Callable[[list[In]], Sequence[Out]], executor: Executor, max_batch_size: int):
        self._compute_batch, self._executor, self._max_batch_size = compute_batch, executor, max_batch_size
        self._pending = SimpleQueue[tuple[In, Future[Out]]]()

    def submit_items(self, items: Sequence[In]) -> list[Future[Out]]:
        """Return a future for each of `items`. An item whose future is cancelled in time is not computed."""
        futures = [Future[Out]() for _ in items]
        for entry in zip(items, futures, strict=True):
            self._pending.put(entry)
        self._executor.submit(self._run_batch)
        return futures

    def _run_batch(self) -> None:
        batch: list[tuple[In, Future[Out]]] = []
        try:
            while len(batch) < self._max_batch_size:
                if (entry := self._pending.get_nowait())[1].set_running_or_notify_cancel():
                    batch.append(entry)
            self._executor.submit(self._run_batch)  # behind the executor's other work
        except Empty:
            pass
        try:
            results = self._compute_batch([item for item, _ in batch]) if batch else []
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
