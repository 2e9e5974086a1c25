"""Make `multiprocessing` work without /dev/shm or listening sockets, which the sandbox denies.

The supervisor imports this module, and interpreters that a program starts find it through PYTHONPATH.
"""

import errno
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every interpreter
if TYPE_CHECKING:
    from typing import Any

_SEMAPHORE_BYTES = 64  # at least sizeof(sem_t)


def _get_shared_path(name: str) -> str:
    return os.path.join(os.environ["LATENTCODE_SCRATCH"], ".shm-" + name.lstrip("/"))


def _patch_semaphores(module: "Any") -> None:
    """Replace named semaphores with process-shared ones in a memory-mapped scratch file."""
    import ctypes
    import mmap

    native = module._multiprocessing.SemLock

    class SemLock(native):  # type: ignore[misc, valid-type]
        def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> "Any":
            if value < 0:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            with open(path := _get_shared_path(name), "xb") as file:
                file.write(bytes(_SEMAPHORE_BYTES))
            lock = cls._rebuild(path, kind, maxvalue, None)
            ctypes.CDLL(None).sem_init(ctypes.byref(lock.memory), 1, value)
            if unlink:
                os.unlink(path)
            return lock

        @classmethod
        def _rebuild(cls, path: str, kind: int, maxvalue: int, name: None) -> "Any":
            with open(path, "r+b") as file:
                memory = ctypes.c_char.from_buffer(mmap.mmap(file.fileno(), _SEMAPHORE_BYTES))
            lock = super()._rebuild(ctypes.addressof(memory), kind, maxvalue, None)
            lock.memory, lock.path = memory, path
            return lock

        @property
        def handle(self) -> str:  # pickling passes this to `_rebuild` in a spawned process
            return self.path

    module._multiprocessing.SemLock = SemLock


def _patch_context(module: "Any") -> None:
    # The fork server listens on a socket. Spawning has the same semantics: a fresh interpreter and pickled arguments.
    module.ForkServerProcess._Popen = staticmethod(module.SpawnProcess._Popen)
    if os.environ.get("LATENTCODE_FORK"):  # the default start method before Python 3.14
        module._default_context._default_context = module._concrete_contexts["fork"]


def _patch_heap(module: "Any") -> None:
    module.Arena._dir_candidates = []


def _patch_shared_memory(module: "Any") -> None:
    module._posixshmem.shm_open = lambda name, flags, mode=0o777: os.open(_get_shared_path(name), flags, mode)
    module._posixshmem.shm_unlink = lambda name: os.unlink(_get_shared_path(name))


def _patch_managers(module: "Any") -> None:
    def deny_start(*args: object, **kwargs: object) -> None:
        # The server process would otherwise fail on its own, and the caller would get only an EOFError.
        raise PermissionError(errno.EPERM, "a multiprocessing manager needs a listening socket")

    module.BaseManager.start = deny_start


_PATCHES = {
    "multiprocessing.context": _patch_context,
    "multiprocessing.heap": _patch_heap,
    "multiprocessing.managers": _patch_managers,
    "multiprocessing.shared_memory": _patch_shared_memory,
    "multiprocessing.synchronize": _patch_semaphores,
}


class _PatchingFinder:
    """Applies each patch when its module is imported, so that other programs pay nothing."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _PATCHES:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module: "Any") -> None:
            execute(module)
            _PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _PatchingFinder)
