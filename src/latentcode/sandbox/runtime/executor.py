"""The confined child that runs the program: as a script, call by call, or under a test suite."""

import atexit
import gc
import importlib
import json
import marshal
import os
import random
import signal
import sys
import threading
import time
import types
from contextlib import suppress
from typing import Any, BinaryIO

from . import protocol
from .compatibility import compile_benchmark_program, restore_benchmark_defaults
from .frameworks import preload_pytest
from .recorder import describe_error
from .suite import SuiteRunner

# Imported once by the supervisor. More would make every fork slower.
_COMMON_MODULES = "bisect collections copy functools heapq itertools math operator re string typing unittest"


def preload_modules(names: list[str]) -> None:
    """Import the modules `names`, and the common ones, for every forked child. A leading dot means this package."""
    for name in (".startup.sitecustomize", *_COMMON_MODULES.split()):
        importlib.import_module(name, __package__)
    for name in names:
        with suppress(Exception):  # the program's own import then fails, and is reported
            importlib.import_module(name, __package__)
            if name == "pytest":
                preload_pytest()


def main(job_file: int, report_pipe: int) -> None:
    """Run the marshalled job in `job_file`, and write its reports to `report_pipe`."""
    with open(job_file, "rb") as file:
        job = marshal.loads(file.read())
    random.seed(0)
    if "numpy.random" in sys.modules:  # preloaded: every child would inherit one state
        sys.modules["numpy.random"].seed()
    gc.set_threshold(50_000)  # at the default, building a large result spends most of its time collecting
    sys.argv = ["solution.py"]
    if job.get("benchmark"):
        restore_benchmark_defaults()
    module = types.ModuleType("__main__" if job["mode"] == "script" else "solution")
    module.__file__ = os.path.abspath("solution.py")
    sys.modules[module.__name__] = module
    with open(report_pipe, "wb", closefd=False) as reports:
        try:
            _MODES[job["mode"]](job, module, reports)
        except BaseException as error:
            _write_report(reports, protocol.EVENT, describe_error("", error))
            _write_report(reports, protocol.END, {"token": job.get("token")})


def _write_report(reports: BinaryIO, kind: int, content: dict[str, Any]) -> None:
    reports.write(protocol.pack_frame(kind, json.dumps(content).encode()))
    reports.flush()
    if kind == protocol.END:  # nothing may follow: a finalizer, or a parent waiting on this child, could hang
        os.killpg(0, signal.SIGKILL)


def _load_program(job: dict[str, Any], module: types.ModuleType) -> None:
    exec(compile(job.get("preamble", ""), "<preamble>", "exec", dont_inherit=True), vars(module))
    if job.get("benchmark"):
        exec(compile_benchmark_program(job["program"], "<program>"), vars(module))
    else:
        exec(compile(job["program"], "<program>", "exec", dont_inherit=True), vars(module))


def _run_script(job: dict[str, Any], module: types.ModuleType, reports: BinaryIO) -> None:
    """Run the program on real standard input and output, and shut down as the interpreter would."""
    try:
        _load_program(job, module)
    except SystemExit as error:
        if error.code not in (None, 0):
            raise
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__):
        if stream is not None and not getattr(stream, "closed", False):
            stream.flush()
    vars(module).clear()  # flushes writers that the program opened on standard output
    os._exit(0)


def _run_calls(job: dict[str, Any], module: types.ModuleType, reports: BinaryIO) -> None:
    # The timer's signal is left fatal, so it also ends a loop inside C code.
    signal.setitimer(signal.ITIMER_PROF, job["load_seconds"])
    _load_program(job, module)
    function = eval(job["function"], vars(module))
    convert: Any = {"as is": lambda value: value, "set": set, "presence": _is_present}[job["result"]]
    encode = protocol.ENCODERS[job["encoding"]]
    for arguments, timeout in zip(marshal.loads(job["inputs"]), job["seconds"], strict=False):
        signal.setitimer(signal.ITIMER_PROF, timeout)
        started = time.process_time()
        value = convert(function(*arguments))
        signal.setitimer(signal.ITIMER_PROF, 0)
        duration = time.process_time() - started
        reports.write(protocol.pack_frame(protocol.VALUE, encode(value), duration))
        reports.flush()
    _write_report(reports, protocol.END, {})


def _is_present(value: Any) -> bool:
    """Convert the result for tasks whose reference returns a match object or None."""
    return value if isinstance(value, bool) else value is not None


def _run_suite(job: dict[str, Any], module: types.ModuleType, reports: BinaryIO) -> None:
    suite = SuiteRunner(job, lambda failure: _write_report(reports, protocol.EVENT, failure))
    if job["benchmark"]:
        _load_program(job, module)
        suite.run_benchmark_tests(module)
    else:
        del sys.modules[module.__name__]  # it is imported from a real file
        suite.run_user_tests()
    recorder = suite.recorder
    recorder.exit_if_forked(None)
    counts = {"ran": recorder.run_count, "passed": recorder.passed_count, "skipped": recorder.skip_count}
    end = {"token": job["token"], **counts}
    if not job["runs_exit_handlers"]:
        _write_report(reports, protocol.END, end)  # does not return
    # An exit handler can set the exit status and never return, so the report precedes the handlers.
    reports.write(protocol.pack_frame(protocol.END, json.dumps(end).encode()))
    reports.flush()
    recorder.is_exiting = True
    atexit._run_exitfuncs()
    os._exit(0)


def _run_observer(job: dict[str, Any], module: types.ModuleType, reports: BinaryIO) -> None:
    sys.modules[f"{__package__}.observer"].report_observations(job)  # preloaded: a confined child cannot import it
    _write_report(reports, protocol.END, {})


# The handler of each `job["mode"]`. It gets the job, an empty module for the program, and the report stream.
_MODES = {"script": _run_script, "calls": _run_calls, "suite": _run_suite, "observe": _run_observer}
