"""Run one program on many inputs, and report what each step of each input does."""

import ast
import dis
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import types
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from . import input_fixtures
from .canonical import describe_value, is_close, shorten_text
from .compatibility import compile_benchmark_program
from .input_fixtures import fixture_state

_FILENAME = "solution.py"
_RAISE = dis.opmap["RAISE_VARARGS"]
_MAX_ITERATIONS = 200
_CONTAINERS = (list, dict, set)
# Only so many inputs get the full limits, which bounds the cost of a program that loops on most of them.
_MAX_LINE_TIMEOUTS, _MAX_TIMER_TIMEOUTS = 10, 2


class _TimeoutError(BaseException):
    """Not an `Exception`, so that the program's own handlers let it through."""


class Observer:
    """Each input gets a fresh copy of the program, an empty working directory and a simulated `time.sleep`."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job, self._attributes = job, tuple(job["attributes"])
        self._module: types.ModuleType | None = None
        self._preamble: dict[str, Any] = {}
        exec(job["preamble"], self._preamble)
        self._fixtures = {name: getattr(input_fixtures, name) for name in input_fixtures.__all__}
        self._fixtures["_pack"] = lambda *args, **kwargs: (args, kwargs)
        self._lines_left = self._line_timeouts = self._timer_timeouts = self._previous_line = 0
        self._arcs: set[int] = set()
        self._is_reloadable = True
        self._output = os.open("output", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._process_id = os.getpid()
        os.dup2(self._output, 1)
        os.mkdir("work")
        os.chdir("work")
        self._directory = os.getcwd()
        signal.signal(signal.SIGPROF, self._raise_timeout)
        _simulate_sleep()

    @cached_property
    def _code(self) -> types.CodeType:
        """Compiled in the first step, so that a syntax error for this interpreter is the program's own failure."""
        if self._job["benchmark"]:
            return compile_benchmark_program(self._job["program"], _FILENAME)
        return compile(self._job["program"], _FILENAME, "exec", dont_inherit=True)

    def observe_inputs(self) -> Iterator[dict[str, Any]]:
        """Yield a report for each input, until too many have exceeded the limit on CPU time."""
        for steps in self._job["inputs"]:
            if self._timer_timeouts >= _MAX_TIMER_TIMEOUTS:
                return
            known_count = len(self._arcs)
            observations = self._observe_input(steps)
            yield {"steps": observations, "is_new": len(self._arcs) > known_count}

    def _observe_input(self, steps: list[Any]) -> list[dict[str, Any]]:
        input_fixtures.reset_fixtures()
        random.seed(self._job["seed"])
        os.chdir(self._directory)
        for entry in os.scandir():
            shutil.rmtree(entry.path, True) if entry.is_dir(follow_symlinks=False) else os.unlink(entry.path)
        is_example = any(step[5] is not None for step in steps)
        self._files: dict[str, str] = {}
        self._arguments: list[Any] = []
        namespace: dict[str, Any] = {}
        observations = []
        for step in steps:
            observations.append(observation := self._observe_step(step, namespace, is_example))
            if observation.get("timeout") or ("error" in observation and step[4] and step[5] is None):
                break
        return observations

    def _observe_step(self, step: list[Any], namespace: dict[str, Any], is_example: bool) -> dict[str, Any]:
        _, kind, code, arguments, target, expected = step
        observation: dict[str, Any] = {}
        value, before, self._has_timed_out = None, None, False
        signal.setitimer(signal.ITIMER_PROF, self._job["example_seconds" if is_example else "input_seconds"], 0.05)
        try:
            if not namespace and kind != "script":
                namespace.update(self._load_program())
            if kind == "call":
                function, (args, kwargs) = eval(code, namespace), eval(f"_pack({arguments})", namespace)
                self._arguments += [item for item in (*args, *kwargs.values()) if _is_mutable(item)]
                self._files = _read_files() if fixture_state.path_count else self._files
            before = self._describe_value(self._arguments) if self._arguments else None
            if not is_example:
                self._lines_left = self._job["max_lines"] // (10 if self._line_timeouts > _MAX_LINE_TIMEOUTS else 1)
                sys.settrace(self._trace_call)
            if kind == "script":
                self._run_script(code)
            else:
                value = (
                    function(*args, **kwargs) if kind == "call" else (eval if kind == "eval" else exec)(code, namespace)
                )
                value = _resolve_value(value, bool(target), observation)
            sys.settrace(None)
            namespace[target] = value
            observation["value"] = "<object>" if target == "subject" else self._describe_value(value)
            if self._job["includes_repr"] and not observation["value"].startswith(("<", "pd.")):
                observation["repr"] = shorten_text(repr(value))
            if self._arguments and _is_mutable(value):
                observation["aliasing"] = _describe_aliasing(value, self._arguments)
        except BaseException as error:
            sys.settrace(None)
            signal.setitimer(signal.ITIMER_PROF, 0)
            value = error
            observation.update(_describe_error(error, self._job["error_names"]))
        signal.setitimer(signal.ITIMER_PROF, 0)
        if os.getpid() != self._process_id:  # the program forked, and only its parent reports
            os._exit(0)
        if self._has_timed_out or isinstance(value, (_TimeoutError, MemoryError)):
            return {"timeout": True}
        with suppress(Exception):
            self._add_effects(observation, before)
        if expected is not None:
            observation["is_expected"] = _check_expectation(expected, value, observation, namespace, kind == "script")
        if kind == "script" and "value" in observation:
            observation["value"] = self._describe_value("\n".join(_split_lines(observation.pop("output", ""))))
        if "output" in observation:
            observation["output"] = shorten_text(observation["output"])
        return observation

    def _load_program(self) -> dict[str, Any]:
        if self._module is None or self._is_reloadable:
            started, module = time.process_time(), types.ModuleType("solution")
            vars(module).update(self._preamble, __name__="solution")
            sys.modules["solution"] = module
            self._reset_output()
            exec(self._code, vars(module))
            # The first load pays for imports, so it does not show what another would cost.
            self._is_reloadable = self._module is None or time.process_time() - started < 0.02
            self._module = module
            self._read_output()
        names = {**vars(self._module), **self._fixtures}
        if "pandas" in sys.modules:
            names["pd"] = sys.modules["pandas"]
        for name in self._job["entry_point"], self._job["own_name"]:
            if name in vars(self._module):
                names[self._job["entry_point"]] = getattr(self._module, name)
        return names

    def _run_script(self, stdin: str) -> None:
        with open("../input", "w") as file:
            file.write(stdin)
        os.dup2(descriptor := os.open("../input", os.O_RDONLY), 0)
        self._reset_output()
        if descriptor:  # it is 0 itself if the previous run closed standard input
            os.close(descriptor)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        try:
            exec(self._code, {**self._preamble, "__name__": "__main__"})
        except SystemExit as ending:
            if ending.code:
                raise
        for thread in threading.enumerate():  # as the interpreter does before it exits
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()

    def _reset_output(self) -> None:
        """Undo an earlier input's closing or replacing of standard output."""
        vars(sys).update(stdout=None, __stdout__=None)  # releasing the old stream may close descriptor 1
        os.dup2(self._output, 1)
        stream = open(1, "w", closefd=False)  # noqa: SIM115
        vars(sys).update(stdout=stream, __stdout__=stream)

    def _add_effects(self, observation: dict[str, Any], arguments_before: str | None) -> None:
        if arguments_before is not None and (after := self._describe_value(self._arguments)) != arguments_before:
            observation["arguments"] = after
        if output := self._read_output():
            observation["output"] = output
        if fixture_state.events:
            observation["calls"], fixture_state.events = self._describe_value(fixture_state.events), []
        if (files := _read_files()) != self._files:
            changed = {
                path: files.get(path) for path in {*files, *self._files} if files.get(path) != self._files.get(path)
            }
            observation["files"], self._files = self._describe_value(changed), files

    def _read_output(self) -> str:
        with suppress(ValueError, OSError, AttributeError):  # the program closed or replaced it
            sys.stdout.flush()
        output = os.pread(self._output, 2**20, 0)
        if output:
            os.ftruncate(self._output, 0)
        return output.decode(errors="replace")

    def _describe_value(self, value: Any) -> str:
        return shorten_text(describe_value(value, self._attributes).replace(self._directory, "."))

    def _trace_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        return self._trace_line if frame.f_code.co_filename == _FILENAME else None

    def _trace_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        """Record coverage, and count lines. A limit on lines, unlike one on time, gives the same result every run."""
        line = frame.f_lineno or 0
        self._arcs.add(self._previous_line << 16 | line)
        self._previous_line = line
        self._lines_left -= 1
        if self._lines_left < 0:
            self._line_timeouts, self._has_timed_out = self._line_timeouts + 1, True
            raise _TimeoutError
        return self._trace_line

    def _raise_timeout(self, *_: object) -> None:
        self._timer_timeouts += not self._has_timed_out
        self._has_timed_out = True
        raise _TimeoutError


def report_observations(job: dict[str, Any]) -> None:
    """Write one line of JSON to standard output for each input of `job`, as soon as it has run."""
    with open(os.dup(1), "w", buffering=1) as reports:
        observer = Observer(job)
        reports.write("ready\n")  # before any of the program has run, so its absence is the environment's fault
        for report in observer.observe_inputs():
            reports.write(json.dumps(report) + "\n")


def _describe_error(error: BaseException, expected_names: list[str]) -> dict[str, Any]:
    """An error is deliberate if the task names it, or a `raise` statement of the program or a callback raised it."""
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    code = traceback.tb_frame.f_code if traceback else None
    is_own = bool(code) and code.co_filename in (_FILENAME, input_fixtures.__file__)  # type: ignore[union-attr]
    is_deliberate = is_own and code.co_code[traceback.tb_lasti] == _RAISE  # type: ignore[union-attr]
    bases = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ in ("builtins", "solution")]
    return {"error": bases[0], "is_deliberate": is_deliberate or any(name in bases for name in expected_names)}


def _check_expectation(
    expected: str, value: Any, observation: dict[str, Any], namespace: dict[str, Any], is_script: bool
) -> bool:
    if expected.startswith("!") and expected[1:].isidentifier():
        return "error" in observation and expected[1:] in (kind.__name__ for kind in type(value).__mro__)
    if "error" in observation:
        return False
    printed = _split_lines(observation.get("output", ""))
    with suppress(Exception):
        if not is_script and not (value is None and printed):
            return is_close(value, eval(expected, namespace))
    with suppress(Exception):
        if not printed:
            return _split_lines(expected) in (_split_lines(repr(value)), _split_lines(str(value)))
        if printed == _split_lines(expected):
            return True
        expected_value = ast.literal_eval(expected)  # it may be quoted, or written with other digits or spaces
        if isinstance(expected_value, str):
            return printed == _split_lines(expected_value)
        is_exact = is_script and not isinstance(expected_value, float)
        return not is_exact and is_close(ast.literal_eval("\n".join(printed)), expected_value)
    return False


def _split_lines(text: str) -> list[str]:
    return [" ".join(line.split()) for line in text.strip().splitlines()]


def _is_mutable(value: Any) -> bool:
    return isinstance(value, (*_CONTAINERS, types.SimpleNamespace)) or type(value).__name__ in ("DataFrame", "Series")


def _describe_aliasing(value: Any, arguments: list[Any]) -> str:
    if any(value is argument for argument in arguments):
        return "an argument itself"
    return "part of an argument" if _find_containers(value) & _find_containers(arguments) else "a new object"


def _find_containers(root: Any) -> set[int]:
    identities: set[int] = set()
    pending = [root]
    while pending and len(identities) < _MAX_ITERATIONS:
        if isinstance(value := pending.pop(), _CONTAINERS) and id(value) not in identities:
            identities.add(id(value))
            pending += islice(value.values() if isinstance(value, dict) else value, _MAX_ITERATIONS)
    return identities


def _read_files() -> dict[str, str]:
    files = {}
    for directory, subdirectories, names in os.walk(".") if os.listdir() else ():
        files.update({os.path.join(directory, name)[2:] + "/": "" for name in subdirectories})
        for path in (os.path.join(directory, name)[2:] for name in names):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    files[path] = file.read(2**16).decode(errors="replace")
    return files


def _resolve_value(value: Any, is_stored: bool, observation: dict[str, Any]) -> Any:
    """Await a coroutine, and exhaust an iterator unless a variable keeps it for later steps."""
    if isinstance(value, Awaitable) or (isinstance(value, AsyncIterator) and not is_stored):
        observation["consumer"] = "asyncio.run" if isinstance(value, Awaitable) else "collect_async"
        return sys.modules[f"{__package__}.virtual_loop"].run_awaitable(value, _MAX_ITERATIONS, _TimeoutError)
    if isinstance(value, Iterator) and not is_stored:
        observation["consumer"] = "list"
        return list(islice(value, _MAX_ITERATIONS))
    return value


def _simulate_sleep() -> None:
    def sleep(seconds: float) -> None:
        if seconds:
            fixture_state.events.append(("sleep", seconds))
        input_fixtures.advance_clock(seconds)

    def add_clock(read: Any) -> Any:
        return lambda: read() + fixture_state.clock

    vars(time).update(
        {name: add_clock(getattr(time, name)) for name in ("time", "monotonic", "perf_counter")}, sleep=sleep
    )
