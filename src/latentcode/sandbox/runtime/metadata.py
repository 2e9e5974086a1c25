"""`chmod` and `utimensat`, which Landlock does not cover. The supervisor runs them, in the scratch directory only."""

import errno
import os
import stat
import struct
import time
from typing import BinaryIO

METADATA_SYSCALLS = ("chmod", "fchmod", "fchmodat", "utimensat")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_UTIME_NOW, _UTIME_OMIT = 2**30 - 1, 2**30 - 2
_PATH_MAX = 4096
_TIMESPECS = struct.Struct("4q")


def change_metadata(syscall: str, arguments: list[int], pid: int, memory: BinaryIO, scratch: str) -> None:
    """Perform `syscall` for process `pid`, whose address space is `memory`. Raises the OSError that it should get."""
    if syscall == "chmod":
        arguments = [_AT_FDCWD, *arguments]
    elif syscall == "fchmod":
        arguments = [arguments[0], 0, arguments[1]]
    directory_fd = struct.unpack("i", struct.pack("I", arguments[0] & 0xFFFFFFFF))[0]
    path = f"/proc/{pid}/cwd" if directory_fd == _AT_FDCWD else f"/proc/{pid}/fd/{directory_fd}"
    flags = os.O_PATH
    if arguments[1]:
        if not (name := os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, arguments[1]).partition(b"\0")[0])):
            raise OSError(errno.ENOENT, "empty path")
        path = os.path.join(path, name.replace("/proc/self/", f"/proc/{pid}/", 1))
        if syscall == "utimensat" and arguments[3] & _AT_SYMLINK_NOFOLLOW:
            flags |= os.O_NOFOLLOW
    # The descriptor pins the inode, so swapping a symbolic link after the check cannot redirect the change.
    descriptor = os.open(path, flags)
    try:
        pinned, status = f"/proc/self/fd/{descriptor}", os.fstat(descriptor)
        if (resolved := os.readlink(pinned)) == scratch or stat.S_ISLNK(status.st_mode):
            return  # the scratch directory stays private
        if not resolved.startswith(scratch + "/"):
            raise OSError(errno.EPERM, "outside the scratch directory")
        if syscall == "utimensat":
            os.utime(pinned, ns=_read_times(memory, arguments[2], status))
        else:
            # No set-user-ID or set-group-ID bit; and the watchdog must be able to measure every directory.
            required = stat.S_IRUSR | stat.S_IXUSR if stat.S_ISDIR(status.st_mode) and os.geteuid() else 0
            os.chmod(pinned, arguments[2] & 0o1777 | required)
    finally:
        os.close(descriptor)


def _read_times(memory: BinaryIO, address: int, status: os.stat_result) -> tuple[int, int]:
    now = time.time_ns()
    if not address:
        return now, now
    fields = _TIMESPECS.unpack(os.pread(memory.fileno(), _TIMESPECS.size, address))

    def convert_time(seconds: int, nanoseconds: int, current: int) -> int:
        return {_UTIME_NOW: now, _UTIME_OMIT: current}.get(nanoseconds, seconds * 10**9 + nanoseconds)

    access_time = convert_time(fields[0], fields[1], status.st_atime_ns)
    return access_time, convert_time(fields[2], fields[3], status.st_mtime_ns)
