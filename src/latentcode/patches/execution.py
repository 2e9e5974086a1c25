"""Run the base's tests and each patch's new tests on a sandboxed copy of the repository for each patch."""

import json
import marshal
import os
import re
import xml.etree.ElementTree as xml
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from latentcode.errors import InputError
from latentcode.patches.changes import Changes
from latentcode.patches.layout import Layout, Role
from latentcode.patches.matrix import Outcome, TestResult
from latentcode.patches.repository import Tree
from latentcode.sandbox.junit import parse_junit_failures
from latentcode.sandbox.pool import Limits, Sandbox
from latentcode.sandbox.toolchain import find_toolchain

MAX_REPOSITORY_BYTES, MAX_REPOSITORY_PATHS = 512 * 2**20, 18_000
BASE_TIMEOUT_SECONDS, MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR = 1800, 30, 5
EXIT_STATUS_TEST = "exit status"  # stands for all tests of a command that writes no JUnit report
_PROGRAM = "from latentcode_runtime.workspace import main\nmain()"
_MISSING_NAME = re.compile(
    r"(?:cannot import name|No module named|has no attribute|does not have the attribute|unexpected keyword argument)"
    r" '(?:[\w.]*\.)?(\w+)'"
)


@dataclass(frozen=True)
class _Suite:
    files: Changes  # written over the copy while the suite runs
    targets: list[str]  # the modules that pytest runs; by default, all


@dataclass(frozen=True)
class _SuiteResult:
    failures: Mapping[str, str | None]  # by test; None if it passed
    error: str  # why any other test has no result
    exit_code: int | None = None
    cpu_seconds: float = 0  # of the whole job

    def get_failure(self, test: str) -> str | None:
        """Return why `test` did not pass, or None if it did."""
        if test in self.failures:
            return self.failures[test]
        return next(filter(None, map(self.failures.get, _list_collectors(test))), self.error)


def run_patch_tests(
    base: Tree, patches: Mapping[int, Changes], layout: Layout, task: str, sandbox: Sandbox, command: str | None
) -> list[TestResult]:
    """Return each test's outcome on `base` and on each of `patches`, which are keyed by candidate index.

    `command` replaces pytest. A new test does not count against a patch that lacks a name which only the test's
    author introduced and `task` does not mention.

    Raises:
        InputError: The repository is too large to copy, or its tests cannot run.
    """
    sources = {index: _select_changes(changes, layout, is_test=False) for index, changes in patches.items()}
    suites = {index: suite for index, changes in patches.items() if (suite := _build_suite(changes, layout, command))}
    runner, base_suite = _Runner(base, layout, sandbox, command, suites.values()), _Suite({}, [])
    (base_result,) = runner.run_suites({}, [base_suite], BASE_TIMEOUT_SECONDS)
    if base_result.exit_code is None or (not base_result.failures and base_result.exit_code != 5):  # 5: no tests
        raise _build_unusable_error(base_result.error)
    timeout = max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * base_result.cpu_seconds)

    def test_copy(index: int | None) -> list[_SuiteResult]:
        if index is None:
            return [base_result, *runner.run_suites({}, list(suites.values()), timeout)]
        return runner.run_suites(sources[index], [base_suite, *suites.values()], timeout)

    copies = [None, *patches]
    results = {copies[position]: result for position, result in sandbox.map(test_copy, copies)}
    tests = list(_collect_base_tests(base_result, {index: results[index][0] for index in patches}))
    outcomes_by_name = {test.name: (test.base_outcome, test.outcomes) for test in tests}
    for position, author in enumerate(suites, start=1):
        private_names = _find_private_names(base, sources[author], task)
        suite_results = {index: results[index][position] for index in patches}
        for test in _collect_new_tests(author, results[None][position], suite_results, private_names):
            # The suite's modules also contain the base's tests. One is new only if the edit changed an outcome.
            if outcomes_by_name.get(test.name) != (test.base_outcome, test.outcomes):
                tests.append(test)
    if base_result.failures and not any(Outcome.PASS in (test.base_outcome, *test.outcomes.values()) for test in tests):
        reason = next(filter(None, base_result.failures.values()))
        if base_result.exit_code in (126, 127) or "ModuleNotFoundError" in reason or "No module named" in reason:
            raise _build_unusable_error(reason)
    return tests


class _Runner:
    def __init__(
        self, base: Tree, layout: Layout, sandbox: Sandbox, command: str | None, suites: Iterable[_Suite]
    ) -> None:
        path_count = len(base.entries) + len(base.directories)
        byte_count = sum(entry.size for entry in base.entries.values())
        if path_count > MAX_REPOSITORY_PATHS or byte_count > MAX_REPOSITORY_BYTES:
            raise InputError(
                f"{base.repository.root} has {path_count:,} files and directories in {byte_count // 2**20:,} MiB. "
                f"--run copies at most {MAX_REPOSITORY_PATHS:,} and {MAX_REPOSITORY_BYTES // 2**20} MiB. Omit --run."
            )
        self._files = marshal.dumps(_to_builtin(base.read_build_outputs() | base.read_files(base.entries)), 2)
        test_paths = (path for path in base.entries if layout.get_role(path) in (Role.TEST, Role.TEST_CONFIGURATION))
        test_files = [
            *base.read_files(test_paths).values(),
            *(file for suite in suites for file in suite.files.values()),
        ]
        test_texts = [command or "", *(file.text for file in test_files if file)]
        toolchain = find_toolchain(command, "node" if re.search(r"\b(?:npm|npx|yarn)\b", command or "") else None)
        search_path = f"{os.path.dirname(sandbox.python)}:{toolchain.environment['PATH']}"
        self._request = {
            "environment": toolchain.environment | {"PATH": search_path},
            "command": command,
            "test_words": {word for text in test_texts for word in re.findall(r"[a-z]+", text.lower())},
            "import_roots": layout.list_import_roots(),
            "repository": str(base.repository.root),
        }
        self._sandbox = sandbox
        self._job = {
            "mode": "script",
            "program": _PROGRAM,
            "preload": [".workspace"] if command else [".workspace", "pytest"],
            "toolchain_paths": toolchain.readable_paths,
        }

    def run_suites(self, changes: Changes, suites: Sequence[_Suite], timeout: float) -> list[_SuiteResult]:
        """Run `suites` on one copy with `changes`. After a suite that exceeds a limit, the rest get a new copy."""
        limits = Limits(timeout, timeout, file_bytes=MAX_REPOSITORY_BYTES, disk_bytes=4 * MAX_REPOSITORY_BYTES)
        results: list[_SuiteResult] = []
        while pending := suites[len(results) :]:
            encoded = [{"files": _to_builtin(suite.files), "targets": suite.targets} for suite in pending]
            request = marshal.dumps({**self._request, "changes": _to_builtin(changes), "suites": encoded}, 2)
            execution = self._sandbox.run_job(self._job, limits, stdin=marshal.dumps((self._files, request), 2))
            lines = execution.output.split(b"\n")[:-1][: len(pending)]
            results += [self._parse_result(line, execution.cpu_seconds) for line in lines]
            if not lines:  # only a suite that had the whole limit to itself is blamed
                limit = execution.exceeded_limit
                results.append(_SuiteResult({}, f"exceeded the limit on {limit}" if limit else "the test run crashed"))
        return results

    def _parse_result(self, line: bytes, cpu_seconds: float) -> _SuiteResult:
        try:
            record = json.loads(line)
            exit_code, output, report = record["exit_code"], record["output"].strip(), record["report"]
            error = f"exit status {exit_code}: {' '.join(output.split())[-300:]}"
            if report:
                failures = parse_junit_failures(report)
                return _SuiteResult(failures, "skipped or not run" if failures else error, exit_code, cpu_seconds)
        except ValueError, LookupError, TypeError, AttributeError, xml.ParseError:
            return _SuiteResult({}, "the test report is malformed")
        command = self._request["command"]
        has_status = command and "pytest" not in command
        failures = {EXIT_STATUS_TEST: error if exit_code else None} if has_status else {}
        return _SuiteResult(failures, error, exit_code, cpu_seconds)


def _to_builtin(files: Mapping[str, Any]) -> dict[str, Any]:
    return {path: file and tuple(file) for path, file in files.items()}


def _select_changes(changes: Changes, layout: Layout, is_test: bool) -> Changes:
    """Return the changes to tests, or all others. Test configuration and bytecode are in neither."""
    roles = {path: layout.get_role(path) for path in changes if not path.endswith(".pyc")}
    return {
        path: changes[path]
        for path, role in roles.items()
        if role is not Role.TEST_CONFIGURATION and (role is Role.TEST) == is_test
    }


def _build_suite(changes: Changes, layout: Layout, command: str | None) -> _Suite | None:
    files: Changes = {path: file for path, file in _select_changes(changes, layout, is_test=True).items() if file}
    targets = sorted(path for path in files if path.endswith(".py") and layout.is_test_module(path))
    return _Suite(files, targets) if targets or (files and command) else None


def _list_collectors(test: str) -> list[str]:
    """Return the names under which pytest reports that the module or package of `test` failed to import."""
    parts = test.partition("::")[0].split(".")
    return [f"::{'.'.join(parts[:stop])}" for stop in range(len(parts), 0, -1)]


def _collect_base_tests(base: _SuiteResult, results: Mapping[int, _SuiteResult]) -> Iterator[TestResult]:
    # A patch can add tests to this suite, such as doctests. The base's are in modules that failed to import.
    patched_names = dict.fromkeys(name for result in results.values() for name in result.failures)
    revealed = [name for name in patched_names if any(map(base.failures.get, _list_collectors(name)))]
    collectors = {collector for name in revealed for collector in _list_collectors(name)}
    for name in dict.fromkeys((*base.failures, *revealed)):
        if name not in collectors:
            yield _build_test_result(name, None, base, results, set())


def _collect_new_tests(
    author: int, base: _SuiteResult, results: Mapping[int, _SuiteResult], private_names: set[str]
) -> Iterator[TestResult]:
    names = dict.fromkeys(name for result in (results[author], *results.values()) for name in result.failures)
    for name in names:
        if not name.startswith("::"):
            yield _build_test_result(name, author, base, results, private_names)


def _build_test_result(
    name: str, author: int | None, base: _SuiteResult, results: Mapping[int, _SuiteResult], private_names: set[str]
) -> TestResult:
    outcomes, messages = dict.fromkeys(results, Outcome.PASS), {}
    for index, result in results.items():
        if failure := result.get_failure(name):
            is_private = index != author and not private_names.isdisjoint(_MISSING_NAME.findall(failure))
            outcomes[index] = Outcome.NOT_APPLICABLE if is_private else Outcome.FAIL
            messages[index] = failure.partition("\n")[0][:300]
    return TestResult(name, author, Outcome.FAIL if base.get_failure(name) else Outcome.PASS, outcomes, messages)


def _find_private_names(base: Tree, changes: Changes, task: str) -> set[str]:
    """Return the identifiers that `changes` introduce, apart from those in `task`."""
    old_files = base.read_files(changes)
    old_text = "\n".join([task, *old_files, *(file.text for file in old_files.values())])
    new_text = "\n".join([*changes, *(file.text for file in changes.values() if file)])
    return set(re.findall(r"\w+", new_text)) - set(re.findall(r"\w+", old_text))


def _build_unusable_error(reason: str) -> InputError:
    return InputError(
        f"The repository's tests cannot run in the sandbox ({reason}). "
        "Give --python an environment with their dependencies, or correct --test-command."
    )
