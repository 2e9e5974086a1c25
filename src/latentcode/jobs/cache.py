"""A size-limited key-value cache on disk.

SQLite's transactions make it safe against a kill at any moment and against concurrent processes.
"""

import logging
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import batched
from pathlib import Path

from latentcode.errors import InputError
from latentcode.settings import get_cache_directory

log = logging.getLogger(__name__)

# Large values have separate caches, so that they never evict a sample or verdict that is expensive to recompute.
CACHE_NAMES = ("activations", "references", "results")
DEFAULT_MAX_SIZE_GB = 20.0

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, used REAL, checksum INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS by_use ON entries (used);
"""
_SELECT_SIZE = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
_DELETE_OLDEST = "DELETE FROM entries WHERE rowid = (SELECT rowid FROM entries ORDER BY used LIMIT 1)"
_READ_BATCH_SIZE = 32
_TOUCH_INTERVAL_SECONDS = 3600  # updating an entry's access time is a write, so it is rate-limited


class DiskCache:
    """The cache called `name`. Least recently used entries are evicted once its file exceeds `max_bytes`.

    `max_bytes` defaults to LATENTCODE_CACHE_GB. A storage error is logged and treated as a cache miss.
    """

    def __init__(self, name: str, max_bytes: int | None = None) -> None:
        self.path: Path = get_cache_directory() / f"{name}.sqlite"
        self.max_bytes = get_configured_max_bytes() if max_bytes is None else max_bytes

    def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is missing or corrupt."""
        return dict(self.get_many([key])).get(key)

    def get_many(self, keys: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Yield (key, value) for each of `keys` with a valid entry. Small batches keep each lock short."""
        for batch in batched(keys, _READ_BATCH_SIZE):
            rows, now = [], time.time()
            with self._handle_storage_errors(), self._open_transaction() as db:
                query = f"SELECT key, used, checksum, value FROM entries WHERE key IN ({','.join('?' * len(batch))})"
                rows = db.execute(query, batch).fetchall()
                stale = [(now, key) for key, used, _, _ in rows if now - used > _TOUCH_INTERVAL_SECONDS]
                db.executemany("UPDATE entries SET used = ? WHERE key = ?", stale)
            valid = {key: value for key, _, checksum, value in rows if _compute_checksum(value) == checksum}
            yield from ((key, valid[key]) for key in batch if key in valid)

    def put(self, key: str, value: bytes) -> None:
        """Store `value` under `key`, unless it alone exceeds `max_bytes`."""
        if len(value) > self.max_bytes:
            return
        with self._handle_storage_errors(), self._open_transaction() as db:
            db.execute("REPLACE INTO entries VALUES (?, ?, ?, ?)", (key, time.time(), _compute_checksum(value), value))
            while db.execute(_SELECT_SIZE).fetchone()[0] > self.max_bytes and db.execute(_DELETE_OLDEST).rowcount:
                pass

    def __len__(self) -> int:
        with self._handle_storage_errors(), self._open_transaction() as db:
            return db.execute("SELECT count(*) FROM entries").fetchone()[0]
        return 0

    def get_size_bytes(self) -> int:
        """Return the size of the database file, or 0 if it does not exist."""
        return self.path.stat().st_size if self.path.exists() else 0

    def clear(self) -> None:
        """Delete the database file, its journal and any corrupt copy."""
        for file in self.path.parent.glob(self.path.name + "*"):
            file.unlink(missing_ok=True)

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # private, as it holds the user's programs
        with closing(sqlite3.connect(self.path, timeout=120)) as db:
            # No fsync: a killed process still rolls back, and checksums detect corruption after a power failure.
            db.execute("PRAGMA synchronous = OFF")
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'by_use'").fetchall():
                db.executescript(_SCHEMA)
            with db:
                yield db

    @contextmanager
    def _handle_storage_errors(self) -> Iterator[None]:
        """Log and suppress storage errors: the cache is an optimization, so the job continues without it."""
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                with suppress(OSError):
                    self.path.replace(backup := self.path.with_name(f"{self.path.name}.damaged"))
                    log.warning("%s was damaged. It was renamed to %s, and a new one created.", self.path, backup.name)
                    return
            warn_cache_unwritable(self.path.parent, error)


def warn_cache_unwritable(directory: Path, cause: object) -> None:
    """Log, once for each `cause`, that the cache in `directory` cannot be written."""
    _warn_once(
        f"The cache in {directory} cannot be written ({cause}), so new work is not saved for a later "
        "run. Free some disk space, or set LATENTCODE_CACHE to a writable directory."
    )


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _compute_checksum(value: object) -> int:
    return zlib.crc32(value) if isinstance(value, bytes) else -1  # corruption can change a column's type


def get_configured_max_bytes() -> int:
    """Return the size limit of each cache. Raises `InputError` if LATENTCODE_CACHE_GB is not a number."""
    setting = os.environ.get("LATENTCODE_CACHE_GB", DEFAULT_MAX_SIZE_GB)
    try:
        return int(float(setting) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"LATENTCODE_CACHE_GB is {setting!r}. Set it to a number of gigabytes.") from None
