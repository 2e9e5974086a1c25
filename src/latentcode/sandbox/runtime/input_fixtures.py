"""The names that generated inputs use. An exported test file holds a copy of this module."""

import io
import math
import os
import zlib
from collections import Counter, OrderedDict
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

__all__ = [
    "Counter", "Decimal", "Fraction", "OrderedDict", "Path", "SimpleNamespace", "advance_clock", "collect_async",
    "date", "datetime", "io", "iterate_async", "make_async_callback", "make_callback", "make_directory",
    "make_queue", "math", "read_clock", "time", "timedelta", "timezone", "write_file",
]  # fmt: skip
fixture_state = SimpleNamespace()


def reset_fixtures() -> None:
    """Start a new input: the clock is at 0, and nothing has been created or called."""
    vars(fixture_state).update(clock=0, path_count=0, callback_count=0, active_count=0, events=[])


def read_clock() -> float:
    """Return the input's simulated time, in seconds."""
    return float(fixture_state.clock)


def advance_clock(seconds: float) -> None:
    """Move the simulated time forward by `seconds`."""
    fixture_state.clock += seconds


def write_file(content: str) -> str:
    """Return the name of a new file in the working directory that holds `content`."""
    fixture_state.path_count += 1
    Path(name := f"file{fixture_state.path_count}.txt").write_bytes(content.encode())
    return name


def make_directory(files: dict[str, str]) -> str:
    """Return the name of a new directory that holds `files`, which maps relative paths to contents."""
    fixture_state.path_count += 1
    os.mkdir(name := f"directory{fixture_state.path_count}")
    for relative_path, content in files.items():
        Path(name, relative_path).parent.mkdir(parents=True, exist_ok=True)
        Path(name, relative_path).write_bytes(content.encode())
    return name


def make_callback(outcomes: list[Any], in_turn: bool = False) -> Any:
    """Return a function that records its calls, and returns or raises one of `outcomes`.

    The outcome depends on the arguments alone or, with `in_turn`, on how many calls came before.
    """
    fixture_state.callback_count += 1
    number, calls = fixture_state.callback_count, []

    def callback(*args: Any, **kwargs: Any) -> Any:
        calls.append(args)
        fixture_state.events.append((f"callback{number}", *args, *kwargs.items()))
        index = len(calls) - 1 if in_turn or not args else _hash_arguments(args)
        outcome = outcomes[index % len(outcomes)]
        if isinstance(outcome, type):
            raise outcome(f"call {len(calls)}")
        return outcome

    return callback


def make_async_callback(outcomes: list[Any], in_turn: bool = False) -> Any:
    """Like `make_callback`, for a coroutine function. It sleeps briefly, and records how many calls overlap."""
    import asyncio

    respond = make_callback(outcomes, in_turn)

    async def callback(*args: Any, **kwargs: Any) -> Any:
        fixture_state.active_count += 1
        fixture_state.events.append(("overlapping calls", fixture_state.active_count))
        try:
            await asyncio.sleep(0.001 * (1 + _hash_arguments(args) % 7))
        finally:
            fixture_state.active_count -= 1
        return respond(*args, **kwargs)

    return callback


async def iterate_async(items: list[Any]) -> Any:
    """Yield `items` from an asynchronous generator."""
    for item in items:
        yield item


def collect_async(iterator: Any) -> list[Any]:
    """Return the items of an asynchronous `iterator`."""
    import asyncio

    async def collect_items() -> list[Any]:
        return [item async for item in iterator]

    return asyncio.run(collect_items())


def make_queue(items: list[Any]) -> Any:
    """Return an `asyncio.Queue` that holds `items`."""
    import asyncio

    queue: Any = asyncio.Queue()
    for item in items:
        queue.put_nowait(item)
    return queue


def _hash_arguments(arguments: tuple[Any, ...]) -> int:
    plain = [item if isinstance(item, (int, float, str, tuple, list, dict)) else None for item in arguments]
    return zlib.crc32(ascii(plain).encode()) >> 4


reset_fixtures()
