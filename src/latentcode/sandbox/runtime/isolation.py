"""Drop a forked child's privileges before it runs untrusted code."""

import ctypes
import os
import resource
import signal
import site
import struct
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any

from landlock import FSAccess, Ruleset

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_CAPABILITY_VERSION = 0x20080522

STARTUP_DIRECTORY = os.path.join(os.path.dirname(__file__), "startup")
_SYSTEM_PATHS = [
    STARTUP_DIRECTORY,
    *(f"{root}/{part}" for root in ("", "/usr", "/usr/local") for part in ("bin", "lib", "lib64", "share")),
    *(f"/etc/{name}" for name in ("ld.so.cache", "localtime", "mime.types", "fonts", "os-release")),
    *(f"/proc/{name}" for name in ("cpuinfo", "meminfo", "stat")),
    "/sys/devices/system/cpu",
    "/dev/random",
    "/dev/urandom",
    "/dev/zero",
]


def list_interpreter_directories() -> list[str]:
    """Return library directories only. The prefix or a `sys.path` entry can be a home or project directory."""
    prefixes = {sys.prefix, sys.base_prefix}
    directories = [
        f"{prefix}/{part}" for prefix in prefixes for part in ("bin", "lib", "lib64", "share/zoneinfo", "pyvenv.cfg")
    ]
    directories += [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return directories + site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])


def become_subreaper() -> None:
    """Make orphaned descendants children of this process."""
    _check_result(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


class Isolation:
    """The Landlock rules and seccomp filter, prepared once by the supervisor."""

    def __init__(self, setup: dict[str, Any]) -> None:
        paths = set(map(os.path.realpath, (*_SYSTEM_PATHS, *list_interpreter_directories(), *setup["readable"])))
        self._readable = [(path, os.path.isdir(path)) for path in sorted(paths) if os.path.exists(path)]
        self._filter = ctypes.create_string_buffer(bytes.fromhex(setup["filter"]))
        self._seccomp_call = setup["syscalls"]["seccomp"]
        self._all_access = FSAccess.all()

    def confine_process(
        self, scratch: str | None, cpu_seconds: float, memory_bytes: int, file_bytes: int, toolchain: Sequence[str] = ()
    ) -> int:
        """Confine this process irreversibly, with only `scratch` writable. Return the seccomp listener descriptor.

        `toolchain` lists the extra readable paths of a compiler or an interpreter.
        """
        _check_result(_libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
        for resource_id, limit in (
            (resource.RLIMIT_CPU, int(cpu_seconds) + 2),  # a backstop: the supervisor stops it sooner
            # Node.js, the JVM and Go reserve far more address space than they can write to.
            (resource.RLIMIT_DATA if toolchain else resource.RLIMIT_AS, memory_bytes),
            (resource.RLIMIT_FSIZE, file_bytes),
            (resource.RLIMIT_NOFILE, 1024),
            (resource.RLIMIT_CORE, 0),
        ):
            inherited = resource.getrlimit(resource_id)[1]
            limit = limit if inherited == resource.RLIM_INFINITY else min(limit, inherited)
            resource.setrlimit(resource_id, (limit, limit))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

        ctypes.set_errno(0)  # the landlock package reads it even after a call that succeeded
        rules = Ruleset(self._all_access)
        read = FSAccess.READ_FILE | FSAccess.EXECUTE
        toolchain_paths = [(path, os.path.isdir(path)) for path in map(os.path.realpath, toolchain)]
        for path, is_directory in (*self._readable, *toolchain_paths, ("/proc/self", True)):
            rules.allow(path, rules=read | FSAccess.READ_DIR if is_directory else read)
        rules.allow(os.devnull, rules=FSAccess.READ_FILE | FSAccess.WRITE_FILE)
        if scratch:
            rules.allow(scratch, rules=self._all_access & ~(FSAccess.MAKE_CHAR | FSAccess.MAKE_BLOCK))
        rules.apply()
        # Root keeps its user id but loses every capability.
        _check_result(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))
        program = struct.pack("HP", len(self._filter) // 8, ctypes.addressof(self._filter))
        return _check_result(_libc.syscall(self._seccomp_call, _SET_MODE_FILTER, _NEW_LISTENER, program))


def _check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
