"""An event loop on simulated time: it never sleeps, and its tasks interleave the same way every run."""

import asyncio
import selectors
from collections.abc import AsyncIterator
from typing import Any

from .input_fixtures import advance_clock, read_clock

_THREAD_WAIT_SECONDS = 0.02


def run_awaitable(value: Any, max_items: int, deadlock_error: type[BaseException]) -> Any:
    """Return the result of awaiting `value`, or its first `max_items` items if it is an asynchronous iterator."""

    class Selector(selectors.SelectSelector):
        def select(self, timeout: float | None = None) -> list[Any]:
            if timeout is not None:
                advance_clock(timeout)
            ready = super().select(_THREAD_WAIT_SECONDS if timeout is None else 0)
            if timeout is None and not ready:
                raise deadlock_error
            return ready

    async def resolve_value() -> Any:
        if not isinstance(value, AsyncIterator):
            return await value
        items = []
        async for item in value:
            items.append(item)
            if len(items) == max_items:
                break
        return items

    loop = asyncio.SelectorEventLoop(Selector())
    loop.time = read_clock  # type: ignore[method-assign]
    try:
        return loop.run_until_complete(resolve_value())
    finally:
        loop.close()
