"""Enforce the limits that the kernel does not apply to a whole process group."""

import errno
import fcntl
import os
import struct
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

from .metadata import METADATA_SYSCALLS, change_metadata

_RECEIVE, _RESPOND, _ID_VALID, _CONTINUE = 0xC0502100, 0xC0182101, 0x80082102, 1  # seccomp's notification ioctls
_SA_RESTART = 0x10000000
_ESCAPING_CLONE_FLAGS = 0x7E028000  # new namespaces, and CLONE_PARENT
_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_MAX_FILES = 20_000
_DISK_CHECK_INTERVAL_FACTOR = 20  # times a scan's duration, so that scanning a copied repository costs little


class _ProcessStatus(NamedTuple):
    pid: int
    running: bool
    group: int
    cpu: float
    threads: int
    memory: int


def _read_process_status(pid: int) -> _ProcessStatus | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        cpu = sum(map(int, fields[11:15])) / _TICKS
        return _ProcessStatus(pid, fields[0] == b"R", int(fields[2]), cpu, int(fields[17]), int(fields[21]) * _PAGE)
    except (OSError, IndexError):
        return None


def _set_restart_flag(listener: int, request_id: int, pid: int, action: int) -> None:
    """Add SA_RESTART to a new SIGCHLD handler. Otherwise, as in `sh`, a child's exit interrupts a suspended fork."""
    with suppress(OSError, OverflowError, ValueError), open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        fcntl.ioctl(listener, _ID_VALID, struct.pack("Q", request_id))  # or the pid may have been reused
        flags = int.from_bytes(os.pread(memory.fileno(), 8, action + 8), sys.byteorder)
        os.pwrite(memory.fileno(), struct.pack("Q", flags | _SA_RESTART), action + 8)


class Watchdog:
    """Monitors the process group `group` of one job, and answers its seccomp notifications."""

    def __init__(
        self, group: int, verifier_pid: int | None, scratch: str, limits: dict[str, Any], syscalls: dict[str, int]
    ) -> None:
        self._group, self._verifier_pid, self._scratch, self._limits = group, verifier_pid, scratch, limits
        self._signal_calls, self._clone_call = {syscalls["kill"], syscalls["tgkill"]}, syscalls["clone"]
        self._handler_call = syscalls["rt_sigaction"]
        self._metadata_calls = {syscalls[name]: name for name in METADATA_SYSCALLS}
        self._thread_count, self._has_forked = 1, False
        self._started = self._checked = self._next_disk_check = time.monotonic()
        self._cpu = self._idle = 0.0

    def handle_notification(self, listener: int) -> None:
        """Allow, deny or emulate one system call that is suspended on `listener`."""
        notification = bytearray(80)
        with suppress(OSError):  # the caller may have died meanwhile
            fcntl.ioctl(listener, _RECEIVE, notification)
            request_id, pid, _, syscall, _, _, *arguments = struct.unpack_from("QIIiIQQQQQ", notification)
            error_number = 0
            if name := self._metadata_calls.get(syscall):
                error_number = self._change_metadata(listener, request_id, pid, name, arguments)
            elif syscall == self._handler_call:
                _set_restart_flag(listener, request_id, pid, arguments[1])
            elif syscall in self._signal_calls:
                error_number = self._check_signal(arguments[0])
            else:
                error_number = self._check_fork(syscall, arguments[0])
            # The kernel never runs a metadata call itself: the caller could change the path after the check.
            flags = 0 if error_number or syscall in self._metadata_calls else _CONTINUE
            response = struct.pack("QqiI", request_id, 0, -error_number, flags)
            fcntl.ioctl(listener, _RESPOND, bytearray(response))

    def find_exceeded_limit(self) -> str | None:
        """Return the name of a limit that the job has exceeded, or None."""
        members, limits, now = self._list_members(), self._limits, time.monotonic()
        cpu = sum(member.cpu for member in members)
        verifier = _read_process_status(self._verifier_pid) if self._verifier_pid else None
        # Only time spent asleep counts, so waiting for a busy machine's processor never changes a verdict.
        if cpu == self._cpu and not any(process and process.running for process in (*members, verifier)):
            self._idle += now - self._checked
        self._cpu, self._checked = cpu, now
        if cpu > limits["cpu_seconds"]:
            return "CPU time"
        if self._idle > limits["idle_seconds"] or now - self._started > 60 + 30 * limits["cpu_seconds"]:
            return "wall time"
        if sum(member.memory for member in members) > limits["memory_bytes"]:
            return "memory"
        if now < self._next_disk_check:
            return None
        scan_start = time.process_time()
        is_exceeded = self.exceeds_disk_limit([member.pid for member in members])
        self._next_disk_check = now + _DISK_CHECK_INTERVAL_FACTOR * (time.process_time() - scan_start)
        return "disk" if is_exceeded else None

    def exceeds_disk_limit(self, pids: list[int]) -> bool:
        """Return whether the scratch directory, plus deleted files that `pids` hold open, exceeds the limit."""
        sizes, directories = list[int](), [self._scratch]
        while directories and len(sizes) <= _MAX_FILES:
            try:
                for entry in os.scandir(directories.pop()):
                    sizes.append(entry.stat(follow_symlinks=False).st_size)
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(entry.path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                return True  # a directory that cannot be listed could hide any amount
        for pid in pids:  # files that are deleted but still open
            with suppress(OSError):
                opened = [entry.stat() for entry in os.scandir(f"/proc/{pid}/fd") if int(entry.name) > 2]
                sizes += [status.st_size for status in opened if status.st_nlink == 0]
        return len(sizes) > _MAX_FILES or sum(sizes) > self._limits["disk_bytes"]

    def _change_metadata(self, listener: int, request_id: int, pid: int, syscall: str, arguments: list[int]) -> int:
        """Return the call's errno, or 0. Where ptrace policy hides the caller's memory, the call has no effect."""
        with suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            fcntl.ioctl(listener, _ID_VALID, struct.pack("Q", request_id))
            try:
                change_metadata(syscall, arguments, pid, memory, self._scratch)
            except (OSError, OverflowError, ValueError, struct.error) as error:
                return getattr(error, "errno", None) or errno.EINVAL
        return 0

    def _list_members(self) -> list[_ProcessStatus]:
        pids = map(int, filter(str.isdigit, os.listdir("/proc"))) if self._has_forked else [self._group]
        return [process for process in map(_read_process_status, pids) if process and process.group == self._group]

    def _check_fork(self, syscall: int, flags: int) -> int:
        if syscall == self._clone_call and flags & _ESCAPING_CLONE_FLAGS:
            return errno.EPERM
        self._has_forked = True
        if self._thread_count >= self._limits["processes"]:  # recount: some may have ended
            self._thread_count = sum(member.threads for member in self._list_members())
        if self._thread_count >= self._limits["processes"]:
            return errno.EAGAIN
        self._thread_count += 1
        return 0

    def _check_signal(self, argument: int) -> int:
        target = struct.unpack("i", struct.pack("I", argument & 0xFFFFFFFF))[0]
        if target <= 0:
            return 0 if target in (0, -self._group) else errno.EPERM
        process = _read_process_status(target)
        return errno.ESRCH if process is None else 0 if process.group == self._group else errno.EPERM
