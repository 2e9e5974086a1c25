"""A temporary SQLite database, for work that does not fit in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from latentcode.errors import LatentcodeError


def open_temporary_database(schema: str) -> closing[sqlite3.Connection]:
    """Return a context manager for a new database with `schema`. Its file is deleted even if the process is killed."""
    database = sqlite3.connect("")
    database.executescript(schema)
    return closing(database)


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Raise `LatentcodeError` if a temporary database fails inside the block."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise LatentcodeError(
            f"A temporary file could not be written ({error}). Free disk space, or set TMPDIR."
        ) from None
