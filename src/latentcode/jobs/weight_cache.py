"""A size-limited cache of quantized weights on disk, with one safetensors file for each entry.

Entries reach hundreds of megabytes, which a file reads several times faster than a `DiskCache`.
"""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from latentcode.jobs.cache import get_configured_max_bytes, warn_cache_unwritable
from latentcode.settings import get_cache_directory

if TYPE_CHECKING:
    import numpy as np


class WeightCache:
    """Least recently used entries are evicted beyond LATENTCODE_CACHE_GB. A storage error is a cache miss."""

    def __init__(self) -> None:
        self.path: Path = get_cache_directory() / "weights"
        self.max_bytes = get_configured_max_bytes()

    def get(self, key: str) -> "dict[str, np.ndarray] | None":
        """Return the arrays of `key`, or None if the entry is missing or corrupt."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.path / key, "numpy", backend="pread") as file:
                arrays, metadata = file.get_tensors(), file.metadata()
        except (OSError, SafetensorError):
            return None
        with suppress(OSError):  # the cache may be read-only
            os.utime(self.path / key)
        return arrays if metadata == _compute_checksums(arrays) else None

    def put(self, key: str, arrays: "dict[str, np.ndarray]") -> None:
        """Store `arrays` under `key`, unless they alone exceed `max_bytes`."""
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        if sum(array.nbytes for array in arrays.values()) > self.max_bytes:
            return
        temporary_path = self.path / f"{secrets.token_hex(8)}.part"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.path.mkdir(exist_ok=True)
            save_file(arrays, temporary_path, _compute_checksums(arrays))
            temporary_path.replace(self.path / key)
            self._evict_entries()
        except (OSError, SafetensorError) as error:
            with suppress(OSError):
                temporary_path.unlink()
            warn_cache_unwritable(self.path.parent, getattr(error, "strerror", None) or error)

    def __len__(self) -> int:
        return len(self._stat_entries())

    def get_size_bytes(self) -> int:
        """Return the total size of the entries."""
        return sum(status.st_size for status in self._stat_entries().values())

    def clear(self) -> None:
        """Delete every entry."""
        shutil.rmtree(self.path, ignore_errors=True)

    def _stat_entries(self) -> dict[Path, os.stat_result]:
        statuses = {}
        for path in self.path.glob("*"):
            with suppress(FileNotFoundError):  # another process renamed or evicted it
                statuses[path] = path.stat()
        return statuses

    def _evict_entries(self) -> None:
        total_bytes = 0
        for path, status in sorted(self._stat_entries().items(), key=lambda entry: -entry[1].st_mtime_ns):
            if (total_bytes := total_bytes + status.st_size) > self.max_bytes:
                path.unlink(missing_ok=True)


def _compute_checksums(arrays: "dict[str, np.ndarray]") -> dict[str, str]:
    """Return a sum of each array's words. It detects lost blocks and flipped bits at the speed of memory."""
    checksums = {}
    for name, array in arrays.items():
        data = array.reshape(-1).view("uint8")
        word_bytes = len(data) // 8 * 8
        total = int(data[:word_bytes].view("uint64").sum()) + int(data[word_bytes:].sum())
        checksums[name] = f"{array.dtype}{array.shape}{total}"
    return checksums
