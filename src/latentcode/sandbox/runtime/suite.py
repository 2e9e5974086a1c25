"""Run a test file once, as Python would, and then the tests that it defines and has not called, as pytest would."""

import ast
import builtins
import importlib.util
import inspect
import os
import sys
import types
import unittest
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from . import frameworks
from .instrumentation import GUARD, RECORDER, EqualityGuard, instrument_tests
from .recorder import Recorder
from .solution import find_entry_point, get_implicit_names, import_solution

_TESTS_MODULE = "test_solution"
_PYTEST_NAMES = frozenset(
    ("setup_module", "teardown_module", "setup_function", "teardown_function", "pytest_generate_tests", "pytestmark")
)


class SuiteRunner:
    """The tests of a `suite` job. `report` gets each failure, and `recorder` holds the counts."""

    def __init__(self, job: dict[str, Any], report: Callable[[dict[str, Any]], None]) -> None:
        self._job = job
        self._paths = (os.path.abspath(f"{_TESTS_MODULE}.py"), os.path.abspath("solution.py"))
        if job["benchmark"]:
            self._paths = ("<tests>", "<program>")
        self.recorder = Recorder(job["tests"], self._paths, report)
        self._namespace: dict[str, Any] = {}
        self._initial_names: dict[str, Any] = {}
        self._pytest: frameworks.PytestRunner | None = None

    def run_benchmark_tests(self, program: types.ModuleType) -> None:
        """Run the tests in the namespace of `program`, as the official harnesses do."""
        if self._execute_file(program, trusted_modules=()):
            if not self._job["cases_only"]:
                self._run_functions()
                self._run_check(program)
            self._run_cases()

    def run_user_tests(self) -> None:
        """Run the tests in a module of their own, as a file beside `solution.py`."""
        try:
            tests = self._prepare_user_module()
            # pytest discards the warning filters that a module sets while it is imported.
            with nullcontext() if self._job["as_main"] else warnings.catch_warnings():
                completed = self._execute_file(tests, trusted_modules=(tests.__name__,))
            if not completed:
                return
            if not (self._pytest and self._pytest.has_run):
                self._run_remaining_tests()
            if self._job["calls_check"]:
                self._run_check(importlib.import_module("solution"))
        except BaseException as error:
            self.recorder.record_failure("", error)

    def _run_remaining_tests(self) -> None:
        if self._job["has_implicit_fixtures"]:  # a direct call ran the test without them
            self.recorder.completed.clear()
        if self._needs_pytest():
            self._get_pytest().run_file(self._paths[0])
        else:
            self._run_functions()
            self._run_cases()

    def _prepare_user_module(self) -> types.ModuleType:
        job, (tests_path, program_path) = self._job, self._paths
        for path, source in ((tests_path, job["tests"]), (program_path, job["program"])):
            with open(path, "w", encoding="utf-8") as file:
                file.write(source)
        sys.path.insert(0, os.path.dirname(tests_path))
        sys.argv = [tests_path]
        # The runtime's frames do not count against the program's recursion depth.
        frame, depth = inspect.currentframe(), 0
        while frame:
            frame, depth = frame.f_back, depth + 1
        sys.setrecursionlimit(sys.getrecursionlimit() + depth + 4)

        if job["as_main"]:
            tests = types.ModuleType("__main__")
            tests.__file__ = tests_path
            if job["free_names"] and "__name__" not in job["tests"]:
                # Stops a spawned process from running the file again, which it cannot do without the implicit names.
                tests.__spec__ = importlib.util.spec_from_file_location("__main__", tests_path)
        else:
            spec: Any = importlib.util.spec_from_file_location(_TESTS_MODULE, tests_path)
            tests = importlib.util.module_from_spec(spec)
        # A spawned process imports `__main__` again, which under pytest is not the test file.
        sys.modules["__main__"] = types.ModuleType("__main__")
        if job["imports_eagerly"]:
            vars(tests).update(get_implicit_names(job, import_solution(job, program_path)))
        for name in job["required_modules"]:
            if name not in sys.modules and importlib.util.find_spec(name) is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        sys.modules[_TESTS_MODULE] = sys.modules[tests.__name__] = tests
        if job["calls_pytest"]:
            self._get_pytest()
        if "os._exit" in job["tests"]:
            self.recorder.convert_immediate_exit()
        if "doctest" in job["tests"]:
            frameworks.observe_doctest(self.recorder)
        return tests

    def _execute_file(self, module: types.ModuleType, trusted_modules: tuple[str, ...]) -> bool:
        """Run the tests' top level in `module`. Return whether it ended normally."""
        source, recorder = self._job["tests"], self.recorder
        self._namespace, self._initial_names = vars(module), dict(vars(module))
        guard = EqualityGuard(source, trusted_modules) if self._job["guards_equality"] else lambda value: value
        for names in (vars(builtins), self._namespace.get("__builtins__", {})):
            names.update({GUARD: guard, RECORDER: recorder})
        frameworks.observe_unittest(recorder, self._namespace)
        try:
            tree = instrument_tests(ast.parse(source, self._paths[0]))
            exec(compile(tree, self._paths[0], "exec", dont_inherit=True), self._namespace)
        except SystemExit as error:
            recorder.exit_if_forked(error)
            if not recorder.is_exit_from_tests(error):
                recorder.record_failure("", error)
            elif error.code in (None, 0):
                return True
            elif not recorder.failure_count:
                failure = AssertionError(f"the tests exited with status {error.code}")
                recorder.record_failure("", failure.with_traceback(error.__traceback__))
            return False
        except BaseException as error:
            recorder.record_error("", error)
            return False
        return True

    def _is_defined_by_tests(self, name: str) -> bool:
        """Return whether the tests bound `name` to an object that is not the program's."""
        value = self._namespace.get(name)
        if name in self._initial_names and self._initial_names[name] is value:
            return False
        return self._job["benchmark"] or not callable(value) or getattr(value, "__module__", None) != "solution"

    def _get_test_globals(self) -> dict[str, Any]:
        return {name: value for name, value in list(self._namespace.items()) if self._is_defined_by_tests(name)}

    def _needs_pytest(self) -> bool:
        """Return whether pytest would do more than call plain functions and run unittest cases."""
        values, has_tests = self._get_test_globals(), False
        for name, value in values.items():
            if isinstance(value, type) and issubclass(value, unittest.TestCase):
                has_tests = True
                if any(hasattr(value, attribute) for attribute in ("__test__", "setup_method", "setup_class")):
                    return True
            elif isinstance(value, type):
                if name.startswith("Test") or getattr(value, "__test__", False) is True:
                    members = [f"{name}.{member}" for member in dir(value) if member.startswith(("test", "Test"))]
                    if not self.recorder.completed.issuperset(members) or self._job["uses_marks"]:
                        return True
            elif inspect.isfunction(value) and "__test__" in vars(value):
                return True
            elif name.startswith("test") and callable(value):
                has_tests = True
                if name not in self.recorder.completed and not _is_plain_function(value):
                    return True
        return has_tests and (self._job["uses_marks"] or "__test__" in values or not _PYTEST_NAMES.isdisjoint(values))

    def _get_pytest(self) -> frameworks.PytestRunner:
        self._pytest = self._pytest or frameworks.PytestRunner(
            self.recorder, self._is_defined_by_tests, self._job["loads_plugins"]
        )
        return self._pytest

    def _run_functions(self) -> None:
        values, completed = self._get_test_globals(), set(self.recorder.completed)
        tests = {
            name: value
            for name, value in values.items()
            if name.startswith("test") and name not in completed and _is_plain_function(value)
        }
        if tests:  # pytest also applies unittest's module fixtures to functions
            for name, test in (("setUpModule", None), *tests.items(), ("tearDownModule", None)):
                if function := test or values.get(name):
                    self._run_test(name, function)

    def _run_check(self, program: types.ModuleType) -> None:
        if self._job["calls_check"]:
            self._run_test("check", lambda: self._namespace["check"](find_entry_point(self._job, program)))

    def _run_cases(self) -> None:
        classes = [value for value in self._get_test_globals().values() if isinstance(value, type)]
        cases = [
            case
            for case_type in dict.fromkeys(classes)
            if issubclass(case_type, unittest.TestCase)
            for case in unittest.defaultTestLoader.loadTestsFromTestCase(case_type)
            if f"unittest:{frameworks.get_case_name(case)}" not in self.recorder.completed
        ]
        if cases:
            unittest.TestSuite(cases).run(_SilentResult())

    def _run_test(self, name: str, test: Callable[[], Any]) -> None:
        try:
            with warnings.catch_warnings():
                if inspect.iscoroutine(result := test()):
                    import asyncio

                    asyncio.run(result)
            self.recorder.run_count += name.startswith("test")
        except BaseException as error:
            self.recorder.record_error(name, error)


def _is_plain_function(value: Any) -> bool:
    """Return whether `value` is a function that needs no fixture and is not a generator."""
    if not inspect.isfunction(value) or inspect.isgeneratorfunction(value) or inspect.isasyncgenfunction(value):
        return False
    return all(parameter.default is not parameter.empty for parameter in inspect.signature(value).parameters.values())


class _SilentResult(unittest.TestResult):
    def _exc_info_to_string(self, error: Any, test: Any) -> str:
        return ""  # the recorder has the exception, and formatting tracebacks is slow
