"""Connect unittest, doctest and pytest to the recorder, including the runs that a test file starts itself."""

import importlib
import inspect
import os
import sys
import unittest
from collections.abc import Callable
from typing import Any

from .recorder import Recorder, is_skip

_PYTEST_OPTIONS = ("--assert=plain", "--tb=no", "-qq", "-s", "--noconftest", "-p", "no:faulthandler")


def _observe_method(owner: type, name: str, observer: Callable[..., object]) -> None:
    original = getattr(owner, name)

    def call_both(self: Any, *args: Any) -> Any:
        observer(*args)
        return original(self, *args)

    setattr(owner, name, call_both)


def get_case_name(case: Any) -> str:
    """Return `Class.method` for a unittest case."""
    return case.id().partition(".")[2] or case.id()


def observe_unittest(recorder: Recorder, namespace: dict[str, Any]) -> None:
    """Record the results of the cases in `namespace`. Cases nested in a test, or in the program, are only data."""

    def add_hook(method: str, record: Callable[..., None]) -> None:
        def record_if_in_namespace(case: Any, *args: Any) -> None:
            case_type = type(getattr(case, "test_case", case))  # a subtest names its case
            is_fixture = not isinstance(case, unittest.TestCase)
            if is_fixture or namespace.get(case_type.__name__) is case_type:
                record(get_case_name(case), *args)

        _observe_method(unittest.TestResult, method, record_if_in_namespace)

    def record_success(name: str, *_: Any) -> None:
        recorder.count_assert(True)

    def record_failure(name: str, *args: Any) -> None:
        if args[-1]:
            recorder.record_failure(name, args[-1][1])

    add_hook("startTest", lambda name: recorder.completed.add(f"unittest:{name}"))
    add_hook("addSkip", lambda name, reason: recorder.record_skip(name, sys.exc_info()[1]))
    add_hook("addUnexpectedSuccess", lambda name: recorder.record_failure(name, AssertionError("unexpected success")))
    for method in ("addSuccess", "addExpectedFailure"):
        add_hook(method, record_success)
    for method in ("addError", "addFailure", "addSubTest"):
        add_hook(method, record_failure)


def observe_doctest(recorder: Recorder) -> None:
    """Record every doctest example, since `doctest.testmod` reports a failure only in its result."""
    import doctest

    def record_failure(out: Any, test: Any, example: Any, actual: Any) -> None:
        error = actual[1] if isinstance(actual, tuple) else AssertionError(f"got {actual!r}, expected {example.want!r}")
        recorder.record_failure(example.source.strip(), error)

    _observe_method(doctest.DocTestRunner, "report_success", lambda *_: recorder.count_assert(True))
    for method in ("report_failure", "report_unexpected_exception"):
        _observe_method(doctest.DocTestRunner, method, record_failure)


def preload_pytest() -> None:
    """Import pytest's built-in plugins, and the modules that it imports in every session."""
    plugins = importlib.import_module("_pytest.config").default_plugins
    for name in (*(f"_pytest.{plugin}" for plugin in plugins), "pdb", "getpass", "unittest.mock"):
        importlib.import_module(name)


class PytestRunner:
    """A pytest plugin. `is_selected` selects by name; `load_plugins` enables the environment's plugins."""

    def __init__(self, recorder: Recorder, is_selected: Callable[[str], bool], load_plugins: bool) -> None:
        import pytest

        self._recorder, self._is_selected, self._load_plugins = recorder, is_selected, load_plugins
        self._main, self._errors = pytest.main, dict[str, BaseException]()
        self.has_run = False
        if load_plugins:
            del os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
        vars(pytest)["main"] = self._run_session

    def run_file(self, path: str) -> None:
        """Run the tests of the module at `path`, which is already imported."""
        failed_before = self._recorder.failure_count
        cache = () if self._load_plugins else ("-p", "no:cacheprovider")
        code = self._run_session([*_PYTEST_OPTIONS, *cache, path])
        if code not in (0, 5) and self._recorder.failure_count == failed_before:  # 5: nothing was collected
            raise RuntimeError(f"pytest stopped early, with status {int(code)}")

    def _run_session(self, args: Any = None, plugins: Any = None) -> Any:
        root = os.environ["LATENTCODE_SCRATCH"]
        isolation = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}"]
        return self._main([*isolation, *(args or ())], [*(plugins or ()), self])

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        self.has_run = self.has_run or bool(items)
        items[:] = list(filter(self._is_pending, items))

    def _is_pending(self, item: Any) -> bool:
        name = item.nodeid.partition("::")[2].partition("[")[0].replace("::", ".")
        if not self._is_selected(name.partition(".")[0]):
            return False
        if issubclass(getattr(item, "cls", None) or object, unittest.TestCase):
            name = f"unittest:{name}"
        return hasattr(item, "callspec") or name not in self._recorder.completed

    def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool | None:
        """Run a coroutine function that no plugin has claimed, which pytest alone would fail."""
        if not inspect.iscoroutinefunction(function := pyfuncitem.obj) or "anyio_backend" in pyfuncitem.funcargs:
            return None
        import asyncio

        asyncio.run(function(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}))
        return True

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        if call.excinfo:
            self._errors[item.nodeid] = call.excinfo.value

    def pytest_runtest_logreport(self, report: Any) -> None:
        name, error = report.nodeid.partition("::")[2], self._errors.pop(report.nodeid, None)
        if report.failed:  # a strict xfail that passes has no exception
            self._recorder.record_failure(name, error or AssertionError(str(report.longrepr)))
        elif report.skipped and (error is None or is_skip(error) or not hasattr(report, "wasxfail")):
            self._recorder.record_skip(name, error)
        elif report.when == "call":
            self._recorder.run_count += 1

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._recorder.record_failure("collection", RuntimeError(str(report.longrepr)[-300:]))

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        if self._recorder.is_from_program(excinfo.value):  # `pytest.exit` can end a session with status 0
            self._recorder.record_failure("", excinfo.value)
