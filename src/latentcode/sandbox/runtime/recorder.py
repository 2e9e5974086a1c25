"""Counts a suite's results and reports its failures, whichever runner produced them."""

import atexit
import errno
import os
import re
import sys
import traceback
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from .protocol import MAX_FAILURES


def describe_error(test: str, error: BaseException) -> dict[str, Any]:
    """Return the report of `error`, raised in the test named `test`."""
    try:
        message = str(error)[:300]
    except Exception:
        message = ""
    return {
        "test": test,
        "error": type(error).__name__,
        "message": message,
        "module": (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else "",
    }


def is_skip(error: BaseException) -> bool:
    """Return whether `error` is how unittest or pytest skips a test."""
    return isinstance(error, unittest.SkipTest) or type(error).__name__ in ("Skipped", "XFailed")


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):  # a chain can be cyclic
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


class Recorder:
    """`paths` are the file names that the tests and the program were compiled with."""

    def __init__(self, tests: str, paths: tuple[str, str], report: Callable[[dict[str, Any]], None]) -> None:
        self._lines, self._report = tests.split("\n"), report
        self._tests_path, self._program_path = paths
        self._scratch, self._pid = os.getcwd(), os.getpid()
        self.run_count = self.passed_count = self.skip_count = self.failure_count = 0
        self.is_exiting = False  # the exit handlers are running
        self.completed: set[str] = set()  # qualified names of the tests that have run

    def count_assert(self, value: Any) -> bool:
        passed = bool(value)
        self.run_count, self.passed_count = self.run_count + 1, self.passed_count + passed
        return passed

    @contextmanager
    def track_call(self, name: str, is_helper: bool) -> Iterator[None]:
        """A test whose failure the file swallows is not complete, unless it takes arguments and cannot be rerun."""
        if is_helper:
            self.completed.add(name)
        yield
        self.completed.add(name)
        self.run_count += 1

    @contextmanager
    def isolate_assert(self) -> Iterator[None]:
        """Record a failure and continue, so that failing programs can be ordered by the checks that held."""
        try:
            yield
        except BaseException as error:
            self.record_failure("", error)

    def is_from_program(self, error: BaseException | None) -> bool:
        """Return whether `error`, or a cause of it, passed through the program's code."""
        return error is not None and any(
            frame.f_code.co_filename == self._program_path for frame, _ in traceback.walk_tb(error.__traceback__)
        )

    def is_exit_from_tests(self, error: SystemExit) -> bool:
        """Return whether the tests chose to exit. The program may also bind one of its names to `sys.exit`."""
        lines = (line for frame, line in traceback.walk_tb(error.__traceback__) if self._is_in_tests(frame))
        line = self._lines[[0, *lines][-1] - 1]
        return not self.is_from_program(error) and bool(re.search("exit|quit|main|raise", line, re.IGNORECASE))

    def convert_immediate_exit(self) -> None:
        """Make `os._exit` raise SystemExit when the tests call it, so that their status is reported."""
        exit_immediately = os._exit

        def exit_process(status: int) -> None:
            if os.getpid() == self._pid and not self.is_exiting and self._is_in_tests(sys._getframe(1)):
                atexit._clear()  # `os._exit` skips the handlers
                raise SystemExit(status)
            exit_immediately(status)

        vars(os)["_exit"] = exit_process

    def _is_in_tests(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename == self._tests_path

    def record_skip(self, test: str, error: BaseException | None) -> None:
        """Only the tests may skip: a skip that the program raises is a failure."""
        if any(is_skip(cause) and self.is_from_program(cause) for cause in _walk_causes(error)):
            self.record_failure(test, RuntimeError("the program made tests skip"))
        else:
            self.skip_count += 1

    def record_error(self, test: str, error: BaseException) -> None:
        (self.record_skip if is_skip(error) else self.record_failure)(test, error)

    def record_failure(self, test: str, error: BaseException) -> None:
        """A failure is named by `test`, or else by its line in the tests. One in loading the program has no name."""
        self.exit_if_forked(error)
        self.failure_count += 1
        if self.failure_count > MAX_FAILURES:
            return
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        line_number = next((line for code, line in reversed(frames) if code.co_filename == self._tests_path), 0)
        if any(code.co_filename == self._program_path and code.co_name == "<module>" for code, _ in frames):
            test = ""
        elif test in ("", "check") and line_number:
            test = self._lines[line_number - 1].strip()[:200]
        unparsable = isinstance(error, SyntaxError) and error.filename == self._program_path
        denied = any(map(self._is_denial, _walk_causes(error)))
        self._report({**describe_error(test, error), "line": line_number, "denied": denied, "unparsable": unparsable})

    def exit_if_forked(self, error: BaseException | None) -> None:
        """In a process that the program or the tests forked, exit as the interpreter would and report nothing."""
        if os.getpid() != self._pid:
            code = error.code if isinstance(error, SystemExit) else error
            sys.stdout.flush()
            os._exit(code if isinstance(code, int) else int(code is not None))

    def _is_denial(self, error: BaseException) -> bool:
        """Return whether the sandbox caused `error`."""
        if isinstance(error, PermissionError) and error.errno == errno.EACCES:  # Landlock, or the file's own mode
            paths = [path for path in (error.filename, error.filename2) if isinstance(path, str | bytes | os.PathLike)]
            return any(not os.path.realpath(os.fsdecode(path)).startswith(self._scratch) for path in paths)
        if isinstance(error, OSError):
            is_eperm = isinstance(error, PermissionError) and error.errno == errno.EPERM  # seccomp
            return is_eperm or type(error).__name__ == "gaierror"
        message = error.args[0] if type(error) in (RuntimeError, KeyError) and error.args else ""
        return isinstance(message, str) and message.startswith(("can't start new thread", "getpwuid()"))
