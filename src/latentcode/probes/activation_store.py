"""Programs' activations on disk, so that training holds only one block (a pooling of a layer) or trace in memory."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Self

import numpy as np

from latentcode.errors import LatentcodeError
from latentcode.settings import get_cache_directory


class _TemporaryStore:
    """An anonymous temporary file. Writing raises `LatentcodeError` if the disk is full."""

    def __init__(self) -> None:
        with suppress(OSError):
            get_cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
        # The cache directory is preferred, because the system's temporary directory is often in memory.
        self.directory = get_cache_directory() if os.access(get_cache_directory(), os.W_OK) else tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self.directory)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # closing retries a failed write, which is already reported
            self._file.close()

    def _write_array(self, offset: int, array: np.ndarray) -> None:
        try:
            self._file.seek(offset)
            self._file.write(array.tobytes())
            self._file.flush()
        except OSError as error:
            raise LatentcodeError(
                f"{self.directory} has no space for the activations ({os.strerror(error.errno or 0)}). "
                "Free some disk space, or set LATENTCODE_CACHE to a larger disk."
            ) from error


class ActivationStore(_TemporaryStore):
    """The pooled activations of `row_count` rows. They are written by row, in any order, and read by block."""

    def __init__(self, row_count: int) -> None:
        super().__init__()
        self.row_count = row_count
        self.widths: list[int] = []

    def write_row(self, row: int, blocks: Sequence[np.ndarray] | np.ndarray) -> None:
        """Store `blocks`, one vector each, at index `row`."""
        if not self.widths:  # the file gets its full size, because the last rows may never be written
            self.widths = [len(block) for block in blocks]
            self._write_array(4 * (self.row_count * sum(self.widths) - 1), np.zeros(1, np.float32))
        start = 0
        for block in blocks:
            self._write_array(4 * (start + row * len(block)), np.asarray(block, np.float32))
            start += self.row_count * len(block)

    def read_block(self, index: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return a copy of `rows` of block `index`, [rows, width]."""
        offset = 4 * self.row_count * sum(self.widths[:index])
        return np.array(np.memmap(self._file, np.float32, "r", offset, (self.row_count, self.widths[index]))[rows])


class TraceStore(_TemporaryStore):
    """The float16 activations of each token, by row."""

    def __init__(self) -> None:
        super().__init__()
        self._locations: dict[int, tuple[int, tuple[int, ...]]] = {}  # each trace's byte offset and shape
        self._size = 0

    def __contains__(self, row: int) -> bool:
        return row in self._locations

    def write_trace(self, row: int, trace: np.ndarray) -> None:
        """Store `trace`, [tokens, width], as that of `row`."""
        self._write_array(self._size, trace)
        self._locations[row], self._size = (self._size, trace.shape), self._size + trace.nbytes

    def get_token_count(self, row: int) -> int:
        """Return the length of the trace of `row`, without reading it."""
        return self._locations[row][1][0]

    def read_trace(self, row: int) -> np.ndarray:
        """Return a copy of the trace of `row`."""
        offset, shape = self._locations[row]
        self._file.seek(offset)
        return np.frombuffer(self._file.read(2 * prod(shape)), np.float16).reshape(shape)
