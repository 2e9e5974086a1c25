"""Anonymous in-memory files, which carry data into and out of the sandbox."""

import ctypes
import os
from functools import cache
from typing import Any, BinaryIO

_MFD_CLOEXEC = 1


def open_memory_file(data: bytes = b"") -> BinaryIO:
    """Return a read-write file that holds `data`, positioned at its start."""
    if (descriptor := _load_libc().memfd_create(b"latentcode", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    file = open(descriptor, "w+b")  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


@cache
def _load_libc() -> Any:
    # The interpreters of conda and uv are built without `os.memfd_create`.
    return ctypes.CDLL(None, use_errno=True)
