"""Keep a command from overwriting its own inputs and outputs.

Inside `guard_files()`, the readers and writers of `data.io` report every path to one `FileGuard`. It compares
files by device and inode, so a conflict is found under any spelling, symlink or hard link, and also for an input
that only a settings file or a directory names. Outside the block nothing is checked.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from latentcode.errors import InputError

_PathLike = str | os.PathLike[str]
_FileId = tuple[int, int] | Path  # (device, inode), or the resolved path of a file that does not exist yet
_MAX_SYMLINK_DEPTH = 40


class FileGuard:
    """The files that one command reads and writes. Each method raises `InputError` on a conflict."""

    def __init__(self) -> None:
        self._inputs: dict[_FileId, _PathLike] = {}
        self._outputs: dict[_FileId, _PathLike] = {}
        self._updated_in_place: set[_FileId] = set()

    def add_input(self, path: _PathLike, *, allow_update: bool = True) -> None:
        """Record that `path` is read. With `allow_update` False, an in-place update of it is refused too."""
        if not os.path.isfile(path):  # a terminal or a socket can be both read and written
            return
        file_id = _get_file_id(path)
        if allow_update and file_id in self._updated_in_place:
            return
        self._inputs[file_id] = path
        if file_id in self._outputs:
            self.check_write(self._outputs[file_id])

    def add_output(self, path: _PathLike, *, in_place: bool = False) -> None:
        """Reserve `path` for one output. With `in_place`, the command may read it, because it keeps all its rows."""
        if Path(path).is_char_device():  # /dev/null or a terminal takes any number of outputs
            return
        self.check_write(path)
        file_id, resolved = _get_file_id(path), Path(path).resolve()
        for other_id, other in self._outputs.items():
            other_resolved = Path(other).resolve()
            if other_id == file_id or resolved in other_resolved.parents or other_resolved in resolved.parents:
                raise InputError(f"The outputs {other} and {path} overlap, so one would be lost. Use separate paths.")
        self._outputs[file_id] = path
        if in_place:
            self._updated_in_place.add(file_id)

    def check_write(self, path: _PathLike) -> None:
        """Refuse to write `path` if it is a recorded input."""
        if (input_path := self._inputs.get(_get_file_id(path))) is not None:
            alias = "" if Path(input_path) == Path(path) else f" ({input_path})"
            raise InputError(f"{path} is also an input{alias}, and would be lost. Name another output file.")


_active_guard: ContextVar[FileGuard | None] = ContextVar("file_guard", default=None)


@contextmanager
def guard_files() -> Iterator[None]:
    """Check the reads and writes inside the block against one another, and against no earlier ones."""
    token = _active_guard.set(FileGuard())
    try:
        yield
    finally:
        _active_guard.reset(token)


def get_file_guard() -> FileGuard:
    """Return the guard of the enclosing `guard_files()` block, or an empty one outside any block."""
    return _active_guard.get() or FileGuard()


def find_descriptor(path: _PathLike) -> int | None:
    """Return the file descriptor of this process that `path` names, as /dev/stdout and /dev/fd/3 do, or None."""
    descriptor_directories = {os.path.realpath(name) for name in ("/dev/fd", "/proc/self/fd", "/proc/thread-self/fd")}
    link = Path(path).absolute()
    for _ in range(_MAX_SYMLINK_DEPTH):
        if link.name.isdecimal() and os.path.realpath(link.parent) in descriptor_directories:
            return int(link.name)
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return None


def is_redirect_target(path: _PathLike) -> bool:
    """Return whether `path` is the regular file that standard output or standard error is redirected to."""
    for descriptor in (1, 2):
        try:
            status = os.fstat(descriptor)
        except OSError:  # closed
            continue
        if stat.S_ISREG(status.st_mode) and (status.st_dev, status.st_ino) == _get_file_id(path):
            return True
    return False


def _get_file_id(path: _PathLike) -> _FileId:
    try:
        status = os.stat(path)
    except OSError:
        return Path(path).resolve()
    return status.st_dev, status.st_ino
