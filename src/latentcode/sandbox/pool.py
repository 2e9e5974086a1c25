"""Run untrusted programs under Landlock and seccomp, each forked from a warm interpreter."""

import hashlib
import importlib.util
import io
import json
import marshal
import os
import queue
import re
import shutil
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from latentcode.data.io import PathLike
from latentcode.errors import InputError, LatentcodeError
from latentcode.jobs.digest import compute_digest
from latentcode.sandbox.memory_file import open_memory_file
from latentcode.sandbox.runtime.verifier import summarize_reports
from latentcode.settings import count_usable_cores

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_RUNTIME_DIRECTORY = Path(__file__).parent / "runtime"
# A verdict depends on all of these.
_GRADER_SOURCES = (
    "sandbox/**/*.py",
    "sandbox/**/*.mjs",
    "grading/**/*.py",
    "data/adapters.py",
    "languages/*/node_source.py",
)
_MAX_REPORT_BYTES = 2**22
_IMPORT = re.compile(r"\bfrom[ \t]+([\w.]+)[ \t]+import\b|\bimport[ \t]+([\w., \t\\]+)")
_SLOW_IMPORT = re.compile(r"^[ \t]*+(?:from|import(?:[\w. \t]++,)*)[ \t]*+(numpy|pandas)\b", re.MULTILINE)
_DYNAMIC_IMPORT = re.compile(r"__import__|importlib|runpy|pkgutil|subprocess|\bpatch\(|\bos\.(system|popen|exec)")
_BOOTSTRAP_SCRIPT = """
import importlib.util, sys
assert sys.version_info >= (3, 10), "Python 3.10 or later is needed"
for name, path in ("landlock", sys.argv[1]), ("latentcode_runtime", sys.argv[2]):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
importlib.import_module("latentcode_runtime.supervisor").main(int(sys.argv[3]))
"""
_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",
    "USER": "sandbox",
    "MALLOC_ARENA_MAX": "2",  # each arena reserves 64 MiB of the address-space limit
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "MPLBACKEND": "Agg",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}
_SELF_CHECK = """
import os, socket
for attempt in (
    lambda: open({canary!r}), lambda: open({canary!r}, "a"), socket.socket, lambda: os.kill(os.getppid(), 0)
):
    try:
        attempt()
    except PermissionError:
        print("refused")
"""


@dataclass(frozen=True)
class Limits:
    """The resource limits of one job."""

    cpu_seconds: float = 10
    idle_seconds: float = 10  # wall time spent asleep or blocked
    memory_bytes: int = 4 * 2**30
    file_bytes: int = 64 * 2**20  # each file, and standard output
    disk_bytes: int = 256 * 2**20
    processes: int = 256  # threads included


@dataclass(frozen=True)
class ExecutionResult:
    """The result of `Sandbox.run_job`."""

    exceeded_limit: str | None  # the name of the limit that ended the run
    exit_code: int
    cpu_seconds: float
    summary: Mapping[str, Any]  # of the program's reports; empty if they were malformed
    recorded_frames: bytes  # returned values, if no expected values were given
    output: bytes


class Sandbox:
    """A pool of supervisor processes that run untrusted programs. Use it as a context manager.

    `python` is the interpreter or environment to run in, `allow_read` lists extra readable paths, and `workers`
    defaults to the usable cores. `build_command` and `run_command` are the shell commands for programs that read
    standard input, with `{file}` for the source file and `{name}` for its stem.

    A missing path raises `InputError`. Entering raises `LatentcodeError` if confinement does not work.
    """

    def __init__(
        self,
        python: PathLike | None = None,
        allow_read: Sequence[PathLike] = (),
        workers: int | None = None,
        *,
        build_command: str | None = None,
        run_command: str | None = None,
    ) -> None:
        if build_command and not run_command:
            raise InputError("--build-command needs --run-command, such as ./solution.")
        self.build_command, self.run_command = build_command, run_command
        self.python = _find_interpreter(python)
        self.readable_paths = [str(Path(path).expanduser().resolve()) for path in allow_read]
        if missing := [path for path in self.readable_paths if not os.path.exists(path)]:
            raise InputError(f"{missing[0]}: no such directory. Check the path given to --allow-read.")
        self.worker_count = workers or count_usable_cores()
        # A worker's supervisors, by their preloaded modules, each of which makes every fork slower.
        self._idle_workers: queue.LifoQueue[dict[tuple[str, ...], _Supervisor]] = queue.LifoQueue()
        self._supervisors: list[_Supervisor] = []

    def __enter__(self) -> Self:
        try:
            for _ in range(self.worker_count):
                self._idle_workers.put({(): self._start_supervisor(preload=())})
            self._check_confinement()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for supervisor in self._supervisors:
            supervisor.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the receiving process's sandbox, with the same settings."""
        python = None if self.python == _find_interpreter(None) else self.python
        commands = (self.build_command, self.run_command)
        return _get_worker_sandbox, (python, tuple(self.readable_paths), self.python_version, *commands)

    @property
    def python_version(self) -> str:
        """The version of the interpreter under test."""
        return str(self._supervisors[0].environment[0]).split()[0]

    @cached_property
    def identity(self) -> str:
        """A digest of the interpreter, its packages' files, the readable files and the grader's source."""
        package_directories = map(os.path.realpath, self._supervisors[0].environment[2])
        return compute_digest(self._base_identity, _hash_file_metadata(set(package_directories)))

    def get_identity(self, *sources: str | None) -> str:
        """Return `identity`, or a key that is cheaper to compute if `sources` import only the standard library."""
        return self.identity if any(map(_may_import_packages, filter(None, sources))) else self._base_identity

    @cached_property
    def _base_identity(self) -> str:
        sources = sorted(path for pattern in _GRADER_SOURCES for path in _PACKAGE_DIRECTORY.glob(pattern))
        environment = self._supervisors[0].environment
        return compute_digest(environment, _hash_file_metadata(self.readable_paths), *map(Path.read_bytes, sources))

    def run_job(
        self, job: Mapping[str, Any], limits: Limits, expected: bytes = b"", stdin: bytes | None = None
    ) -> ExecutionResult:
        """Run `job` under `limits`, blocking until a worker is free.

        `job["mode"]` selects a handler of `runtime.executor`, and `job["preload"]` lists modules to import before the
        fork (a leading dot means the runtime package; a failed import is skipped). `expected` holds the frames that the
        verifier compares return values with. Standard output is kept only if `stdin` is given.
        `job["toolchain_paths"]` lists more readable paths; see `sandbox.toolchain`.
        """
        uses_verifier = job["mode"] == "calls" or bool(expected)
        with ExitStack() as stack:
            contents = (marshal.dumps(dict(job), 2), expected, b"")
            files = [stack.enter_context(open_memory_file(data)) for data in contents]
            if stdin is None:
                files += [stack.enter_context(open(os.devnull, "r+b"))] * 2
            else:
                files += [stack.enter_context(open_memory_file(data)) for data in (stdin, b"")]
            supervisors, preload = self._idle_workers.get(), _list_preloaded_modules(job)
            try:
                if preload not in supervisors:
                    supervisors[preload] = self._start_supervisor(preload)
                descriptors = [file.fileno() for file in files]
                limit_fields = {**vars(limits), "uses_verifier": uses_verifier}
                limit_fields["toolchain_paths"] = job.get("toolchain_paths", ())
                response = supervisors[preload].request_run(limit_fields, descriptors)
            finally:
                self._idle_workers.put(supervisors)
            if not response.pop("confined"):
                raise _build_unavailable_error("Landlock or seccomp could not be applied")
            result, output = files[2], files[4]
            result.seek(0)
            output.seek(0)
            if uses_verifier:
                summary, recorded = json.loads(result.readline() or "{}"), result.read()
            else:
                summary, recorded = summarize_reports(io.BytesIO(result.read(_MAX_REPORT_BYTES))), b""
            return ExecutionResult(**response, summary=summary, recorded_frames=recorded, output=output.read())

    def map[In, Out](self, function: Callable[[In], Out], items: Sequence[In]) -> Iterator[tuple[int, Out]]:
        """Call `function`, which uses this sandbox, on every item. Yields (index, result) as they finish."""
        # More threads than supervisors, so that the next run is ready when one ends.
        pool = ThreadPoolExecutor(2 * self.worker_count)
        try:
            futures = {pool.submit(function, item): index for index, item in enumerate(items)}
            yield from ((futures.pop(future), future.result()) for future in as_completed(list(futures)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _setup(self) -> dict[str, Any]:
        if sys.platform != "linux":
            raise _build_unavailable_error(f"this is {sys.platform}")
        from latentcode.sandbox.seccomp import compile_filter

        try:
            temporary = os.path.realpath(tempfile.gettempdir())
            return {**compile_filter(), "readable": self.readable_paths, "temporary": temporary}
        except (ImportError, OSError, RuntimeError) as error:
            raise _build_unavailable_error(f"libseccomp is unusable: {error}") from error

    def _start_supervisor(self, preload: tuple[str, ...]) -> _Supervisor:
        self._supervisors.append(supervisor := _Supervisor(self.python, {**self._setup, "preload": preload}))
        return supervisor

    def _check_confinement(self) -> None:
        with tempfile.NamedTemporaryFile() as canary:
            job = {"mode": "script", "program": _SELF_CHECK.format(canary=canary.name)}
            result = self.run_job(job, Limits(), stdin=b"")
        if result.output != b"refused\n" * 4:
            raise _build_unavailable_error("a canary program was not confined; --allow-read must not cover TMPDIR")


def _list_preloaded_modules(job: Mapping[str, Any]) -> tuple[str, ...]:
    """Return `job["preload"]`, plus numpy and pandas if the job imports them, in one canonical order."""
    source, names = f"{job.get('program', '')}\n{job.get('tests', '')}", set(job.get("preload", ()))
    if "sys.modules" not in source:  # such code may check what has been imported
        names.update(_SLOW_IMPORT.findall(source))
    return tuple(sorted((names | {"numpy"}) if "pandas" in names else names))


@lru_cache(64)  # a task's tests recur with each of its programs
def _may_import_packages(source: str) -> bool:
    clauses = (clause for match in _IMPORT.findall(source) for clause in "".join(match).split(","))
    names = {clause.split()[0].partition(".")[0] for clause in clauses if clause.strip()}
    return bool(names - sys.stdlib_module_names - {"solution"} or _DYNAMIC_IMPORT.search(source))


def _hash_file_metadata(roots: Iterable[str]) -> str:
    """Return a digest of the path, size and modification time of every file under `roots`, bytecode aside."""
    digest, pending = hashlib.sha256(), sorted(roots)
    while pending:
        path, records = pending.pop(), []
        with suppress(OSError):
            if os.path.isfile(path):
                records.append((path, (status := os.stat(path)).st_size, status.st_mtime_ns))
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                if entry.is_dir(follow_symlinks=False):
                    pending += [entry.path] * (entry.name != "__pycache__")
                elif entry.is_file():
                    records.append((entry.path, (status := entry.stat()).st_size, status.st_mtime_ns))
        digest.update(marshal.dumps(records, 2))
    return digest.hexdigest()


@cache
def _get_worker_sandbox(
    python: str | None, readable: tuple[str, ...], version: str, build_command: str | None, run_command: str | None
) -> Sandbox:
    # Ray puts a worker's share of the cores in this variable. The supervisors end when the worker does.
    workers = int(os.environ.get("OMP_NUM_THREADS", 0))
    sandbox = Sandbox(python, readable, workers, build_command=build_command, run_command=run_command).__enter__()
    if sandbox.python_version != version:
        raise InputError(f"A worker tests in Python {sandbox.python_version}, not {version}. Use one environment.")
    return sandbox


class _Supervisor:
    def __init__(self, python: str, setup: Mapping[str, Any]) -> None:
        landlock = importlib.util.find_spec("landlock")
        if landlock is None:
            raise _build_unavailable_error("the landlock package is not installed")
        self._python = python
        self._socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.send(json.dumps(setup).encode())
        environment = {**_ENVIRONMENT, "PYTHONUSERBASE": site.getuserbase()}
        environment["PATH"] = f"{os.path.dirname(python)}:{environment['PATH']}"
        if "LD_LIBRARY_PATH" in os.environ:  # interpreters from a cluster's modules need it to start
            environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        arguments = [str(landlock.origin), str(_RUNTIME_DIRECTORY / "__init__.py"), str(child_socket.fileno())]
        with child_socket:
            self._process = subprocess.Popen(
                [python, "-c", _BOOTSTRAP_SCRIPT, *arguments],
                pass_fds=[child_socket.fileno()],
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C must not stop it before it has cleaned up
            )

    @cached_property
    def environment(self) -> Any:
        return self._receive_message()

    def request_run(self, limits: Mapping[str, Any], files: list[int]) -> Any:
        _ = self.environment  # its first message
        with suppress(OSError):  # then there is no response either, and that is reported
            socket.send_fds(self._socket, [json.dumps(limits).encode()], files)
        return self._receive_message()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.communicate()
        self._socket.close()

    def _receive_message(self) -> Any:
        with suppress(OSError):
            if message := self._socket.recv(2**17):
                return json.loads(message)
        stderr = self._process.stderr.read() if self._process.stderr and not self._process.stderr.closed else b""
        last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _build_unavailable_error(f"{self._python} stopped: {last_line or 'no message'}")


def _find_interpreter(python: PathLike | None) -> str:
    """Resolve an interpreter's path or name, or an environment. Symlinks are kept: they select the environment."""
    path = Path(python or sys.executable).expanduser()
    if (executable := shutil.which(path / "bin" / "python" if path.is_dir() else path)) is None:
        raise InputError(f"{python}: no such interpreter. Give --python an environment or its executable.")
    return os.path.abspath(executable)


def _build_unavailable_error(cause: str) -> LatentcodeError:
    return LatentcodeError(
        f"The sandbox is unavailable ({cause}), and programs are never run without it. "
        "It needs Linux 5.13 or later with Landlock on, libseccomp 2.5, and Python 3.10 or later."
    )
