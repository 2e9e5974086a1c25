"""Judge JavaScript and TypeScript by a file of tests, in node:test or with plain asserts."""

import re
import secrets
from dataclasses import replace

from latentcode.data.tasks import Task
from latentcode.grading.node import NodeRunner
from latentcode.grading.verdict import CannotJudgeError, Verdict, derive_verdict
from latentcode.languages import get_entry_point, get_language, get_reference_solution
from latentcode.languages.names import get_extension
from latentcode.languages.treesitter.grammars import GRAMMARS, parse_code
from latentcode.languages.treesitter.node_source import prepare_source
from latentcode.sandbox.pool import Limits, Sandbox

_RELATIVE_IMPORT = re.compile(r"""(?:from|import|require)\s*\(?\s*['"](\.[^'"\n]*?)(?:\.[cm]?[jt]s)?['"]""")
_FRAMEWORK_NAMES = {"expect", "jest", "vi", "chai", "module", "exports"}  # a stub must not define these
_REFERENCE_TIMEOUT = 60


class NodeSuiteOracle:
    """Runs the tests of `task`. Raises `CannotJudgeError`, before any candidate runs, if they do not work."""

    def __init__(self, task: Task, sandbox: Sandbox, timeout: float) -> None:
        self._language, self._timeout, self._tests = get_language(task).name, timeout, task.tests or ""
        self._runner = NodeRunner(sandbox, self._language)
        if len(modules := sorted(set(_RELATIVE_IMPORT.findall(self._tests)))) > 1:
            raise CannotJudgeError(f"the tests import several files ({', '.join(modules)}). Only the program exists")
        is_typed = self._language == "typescript" or parse_code(GRAMMARS["javascript"], self._tests).has_error
        tests_language = "typescript" if is_typed else "javascript"
        tests_file = f"tests.{get_extension(tests_language)}"
        self._files = {tests_file: prepare_source(self._tests, tests_language)}
        self._request = {
            "testsFile": tests_file,
            "entryPoint": get_entry_point(task),
            "testedNames": sorted(set(re.findall(r"[A-Za-z_$][\w$]*", self._tests)) - _FRAMEWORK_NAMES),
            "requestedNames": [get_entry_point(task), *re.findall(r"(?<![.\w])(\w+)[(`]", task.prompt)],
        }
        self._check_tests(get_reference_solution(task))

    def judge_program(self, program: str) -> Verdict:
        """Return the verdict of `program`."""
        return self._run_suite(program, self._timeout)[0]

    def _check_tests(self, reference: str | None) -> None:
        verdict, _ = self._run_suite(None, self._timeout)
        if verdict.passed:
            raise CannotJudgeError("an empty stub passes the tests, or no test ran")
        is_broken = re.match(r"SyntaxError(?!.*JSON)|ReferenceError|Error: Cannot find", verdict.detail)
        if is_broken or verdict.passed is None:
            raise CannotJudgeError(f"the tests fail on their own ({verdict.detail}). Use node:test or node:assert")
        if reference:
            verdict, cpu_seconds = self._run_suite(reference, max(self._timeout, _REFERENCE_TIMEOUT))
            if not verdict.passed:
                raise CannotJudgeError(f"the task's reference fails here ({verdict.detail})")
            self._timeout = max(self._timeout, 4 * cpu_seconds)

    def _run_suite(self, program: str | None, timeout: float) -> tuple[Verdict, float]:
        """Return the verdict and the CPU seconds of `program`, or of a stub if it is None."""
        token = secrets.token_hex(8)  # so that a forged end report is no pass
        request = self._request | {"token": token, "isStub": program is None}
        source, limits = prepare_source(program or "", self._language), Limits(timeout, max(timeout, 3))
        result, reports = self._runner.run_harness("suite.mjs", source, request, limits, self._files)
        errors = [report for report in reports if isinstance(report.get("failure"), dict)]
        failures = [
            report["failure"]
            | {"unparsable": report.get("isLoading") and report["failure"].get("error") == "SyntaxError"}
            for report in errors
        ]
        exit_code = code if reports and isinstance(code := reports[-1].get("exit_code"), int) else result.exit_code
        is_finished = any(report.get("token") == token for report in reports)
        if is_finished and exit_code and not failures:  # tests that count their own failures
            failures = [{"error": "AssertionError", "message": f"the tests exited with status {exit_code}"}]
        verdict = derive_verdict(replace(result, summary={"failures": failures}, exit_code=exit_code), is_finished)
        if any(report.get("code") == "ERR_UNSUPPORTED_TYPESCRIPT_SYNTAX" for report in errors):
            return Verdict("cannot judge", verdict.detail), result.cpu_seconds
        passed_count = sum("passed" in report for report in reports)
        if verdict.failures and not passed_count:  # plain asserts stop at the first failure
            lines = self._tests.split("\n")[: max(verdict.failures[0].line - 1, 0)]
            passed_count = sum(line.lstrip().startswith("assert") for line in lines)
        return replace(verdict, passed_check_count=passed_count), result.cpu_seconds
