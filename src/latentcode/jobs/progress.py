"""Progress on standard error: a bar on a terminal, and a periodic log line elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOG_INTERVAL_SECONDS = 60
log = logging.getLogger(__name__)


@contextmanager
def track_progress(label: str | None, total: int, completed: int = 0) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each row, with `completed` of `total` done. A `label` of None shows nothing."""
    if label is None:
        yield lambda: None
        return
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total, completed=completed)
            yield lambda: bar.advance(task)
        return

    last_logged = time.monotonic()

    def log_progress() -> None:
        nonlocal completed, last_logged
        completed += 1
        if time.monotonic() - last_logged > _LOG_INTERVAL_SECONDS:
            last_logged = time.monotonic()
            log.info("%s: %d of %d", label, completed, total)

    yield log_progress
