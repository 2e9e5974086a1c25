"""The warm process that forks each job. It never reads a job's files, so no data leaks into the next job."""

import gc
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from . import executor, verifier
from .isolation import STARTUP_DIRECTORY, Isolation, become_subreaper, list_interpreter_directories
from .watchdog import Watchdog

_POLL_SECONDS = 0.05
_MAX_VERIFIER_BYTES = 8 * 2**30
_MAX_MESSAGE_BYTES = 2**17


def main(descriptor: int) -> None:
    """Serve jobs from the socket `descriptor` until the host closes it."""
    host = socket.socket(fileno=descriptor)
    setup = json.loads(host.recv(_MAX_MESSAGE_BYTES))
    isolation = Isolation(setup)
    become_subreaper()
    sys.path[:] = filter(None, sys.path)  # not the working directory, which `-c` adds
    os.environ["PYTHONPATH"] = STARTUP_DIRECTORY
    executor.preload_modules(setup["preload"])  # unconfined, so before `readable` becomes importable
    sys.path += [path for path in setup["readable"] if os.path.isdir(path)]
    gc.freeze()  # or each child's first collection would copy the whole heap
    # Installing or removing a package touches its directory, which is how cached verdicts are invalidated.
    paths = filter(os.path.exists, list_interpreter_directories())
    directories = sorted({(path, os.stat(path).st_mtime_ns) for path in paths})
    package_directories = sorted(path for path, _ in directories if path.endswith("-packages"))
    host.send(json.dumps([sys.version, directories, package_directories]).encode())
    with suppress(ConnectionError):
        while True:
            message, files, _, _ = socket.recv_fds(host, _MAX_MESSAGE_BYTES, 5)
            if not message:
                return
            scratch = tempfile.mkdtemp(prefix="latentcode-", dir=setup["temporary"])
            try:
                response = _run_job(host, isolation, setup, json.loads(message), files, scratch)
            finally:
                _remove_directory(scratch)
            host.send(json.dumps(response).encode())


def _run_job(
    host: socket.socket,
    isolation: Isolation,
    setup: dict[str, Any],
    limits: dict[str, Any],
    files: list[int],
    scratch: str,
) -> dict[str, Any]:
    job, expected, result, stdin, stdout = files
    # Without a verifier, the program writes its reports to `result`, and the job ends when it exits.
    report_reader, report_writer = os.pipe() if limits["uses_verifier"] else (os.dup(result), os.dup(result))
    done_reader, done_writer = os.pipe()
    parent_socket, child_socket = socket.socketpair()

    def run_program() -> None:
        os.setpgid(0, 0)
        os.dup2(stdin, 0)
        os.dup2(stdout, 1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.chdir(scratch)
        os.environ.update(HOME=scratch, TMPDIR=scratch, LATENTCODE_SCRATCH=scratch)
        tempfile.tempdir = None
        listener = isolation.confine_process(
            scratch, limits["cpu_seconds"], limits["memory_bytes"], limits["file_bytes"], limits["toolchain_paths"]
        )
        socket.send_fds(child_socket, [b"confined"], [listener])
        _close_other_descriptors(job, report_writer, *([] if limits["uses_verifier"] else [done_writer]))
        executor.main(job, report_writer)

    def run_verifier() -> None:
        with suppress(OSError):  # so that it reads many values at a time, and does not interrupt the program at each
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        isolation.confine_process(None, limits["cpu_seconds"] + 60, _MAX_VERIFIER_BYTES, _MAX_VERIFIER_BYTES)
        _close_other_descriptors(expected, result, report_reader, done_writer)
        verifier.main(report_reader, expected, result)

    group = _fork_process(run_program)
    verifier_pid = _fork_process(run_verifier) if limits["uses_verifier"] else None
    child_socket.close()
    for descriptor in (*files, report_reader, report_writer, done_writer):
        os.close(descriptor)
    watchdog = Watchdog(group, verifier_pid, scratch, limits, setup["syscalls"])
    listeners: list[int] = []
    try:
        listeners = socket.recv_fds(parent_socket, 16, 1)[1]
        limit = _wait_for_job(watchdog, group, listeners[0], done_reader, host.fileno()) if listeners else None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
        _, status, usage = os.wait4(group, 0)
        if verifier_pid and not select.select([done_reader], [], [], 1)[0]:
            os.kill(verifier_pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:  # the verifier, and every orphan
                os.wait()
        parent_socket.close()
        for descriptor in (done_reader, *listeners):
            os.close(descriptor)
    code = os.waitstatus_to_exitcode(status)
    by_signal = {-signal.SIGPROF: "CPU time", -signal.SIGXCPU: "CPU time", -signal.SIGXFSZ: "output"}
    limit = limit or by_signal.get(code) or ("disk" if watchdog.exceeds_disk_limit([]) else None)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return {"confined": bool(listeners), "exit_code": code, "exceeded_limit": limit, "cpu_seconds": cpu_seconds}


def _wait_for_job(watchdog: Watchdog, group: int, listener: int, done_reader: int, host: int) -> str | None:
    """Return None when the job ends, or the name of the limit that it exceeded."""
    events = select.poll()
    for descriptor in (listener, done_reader, host):
        events.register(descriptor, select.POLLIN)
    next_check = time.monotonic() + _POLL_SECONDS
    while True:
        for descriptor, event in events.poll(1000 * _POLL_SECONDS):
            if descriptor == done_reader:
                return None
            if descriptor == host:
                raise ConnectionError("the host disconnected")
            if event & select.POLLIN:
                watchdog.handle_notification(listener)
            else:
                events.unregister(listener)
        if time.monotonic() >= next_check:
            if limit := watchdog.find_exceeded_limit():
                return limit
            if os.waitid(os.P_PID, group, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                os.killpg(group, signal.SIGKILL)  # its children may be holding a pipe open
            next_check = time.monotonic() + _POLL_SECONDS


def _fork_process(body: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        body()
        os._exit(0)
    finally:
        os._exit(1)


def _close_other_descriptors(*kept_descriptors: int) -> None:
    bounds = [2, *sorted(kept_descriptors), 1024]
    for low, high in pairwise(bounds):
        os.closerange(low + 1, high)


def _remove_directory(directory: str) -> None:
    try:
        shutil.rmtree(directory)
    except (OSError, RecursionError):  # these two handle any depth, and with directories that deny their owner
        subprocess.run(["chmod", "-R", "u+rwx", directory], stderr=subprocess.DEVNULL, check=False)
        subprocess.run(["rm", "-rf", directory], check=False)
