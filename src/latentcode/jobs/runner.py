"""The resumable job runner: maps rows to results, and caches each result as soon as it is computed."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from latentcode.jobs.cache import DiskCache
from latentcode.jobs.progress import track_progress

BatchFunction = Callable[[list[Any]], Iterable[tuple[int, Any]]]
Dispatcher = Callable[[BatchFunction, list[Any], list[Hashable]], Iterable[tuple[int, Any]]]  # function, rows, groups
DISPATCHER = ContextVar[Dispatcher | None]("dispatcher", default=None)  # set inside `with Cluster(...)`


@dataclass(frozen=True)
class Job[In, Out]:
    """A cached batch computation.

    Attributes:
        label: The progress bar's text, or None if `compute_batch` reports its own progress.
        get_key: Returns a row's cache key, which must cover everything that the result depends on.
        compute_batch: Receives all uncached rows at once, and yields (index in that list, result) in any order.
            It never accesses the cache, so it can run on another machine.
        encode: Serializes a result.
        decode: The inverse of `encode`.
        cache_name: One of `CACHE_NAMES`.
        should_cache: Returns whether a result may be reused.
        get_group: If set, the job may run on a `Cluster`, and rows with equal groups go to the same worker.
    """

    label: str | None
    get_key: Callable[[In], str]
    compute_batch: Callable[[list[In]], Iterable[tuple[int, Out]]]
    encode: Callable[[Out], bytes] = lambda result: json.dumps(result).encode()
    decode: Callable[[bytes], Out] = json.loads
    cache_name: str = "results"
    should_cache: Callable[[Out], bool] = lambda result: True
    get_group: Callable[[In], Hashable] | None = None

    def stream_results(self, rows: Sequence[In]) -> Iterator[tuple[int, Out]]:
        """Yield (index, result) for each of `rows`, cached results first. Rows with equal keys are computed once."""
        cache = DiskCache(self.cache_name)
        indices_by_key: dict[str, list[int]] = {}
        for index, row in enumerate(rows):
            indices_by_key.setdefault(self.get_key(row), []).append(index)

        total = len(indices_by_key)
        for key, data in cache.get_many(list(indices_by_key)):
            result = self.decode(data)
            yield from ((index, result) for index in indices_by_key.pop(key))
        if not (pending_keys := list(indices_by_key)):
            return

        with track_progress(self.label, total, completed=total - len(pending_keys)) as advance:
            for pending_index, result in self._compute_rows([rows[indices_by_key[key][0]] for key in pending_keys]):
                key = pending_keys[pending_index]
                if self.should_cache(result):
                    cache.put(key, self.encode(result))
                advance()
                yield from ((index, result) for index in indices_by_key[key])

    def _compute_rows(self, rows: list[In]) -> Iterable[tuple[int, Out]]:
        if (dispatch := DISPATCHER.get()) and self.get_group:
            return dispatch(self.compute_batch, rows, list(map(self.get_group, rows)))
        return self.compute_batch(rows)

    def cache_result(self, row: In, result: Out) -> None:
        """Cache `result` for `row` when another computation has produced it as a by-product."""
        DiskCache(self.cache_name).put(self.get_key(row), self.encode(result))

    def run(self, rows: Sequence[In]) -> list[Out]:
        """Return the result for each of `rows`, in order."""
        results = dict(self.stream_results(rows))
        return [results[index] for index in range(len(rows))]
