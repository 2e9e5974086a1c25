"""Judge by a test suite: HumanEval, MBPP, BigCodeBench and a user's own tests."""

import secrets
from collections import Counter
from dataclasses import replace
from typing import Any

from latentcode.data.tasks import Task
from latentcode.grading.suite_plan import SuitePlan
from latentcode.grading.verdict import ASSERTION_ERRORS, CannotJudgeError, Failure, Verdict, derive_verdict
from latentcode.languages import get_reference_solution
from latentcode.languages.base import normalize_newlines
from latentcode.languages.python.syntax import check_syntax, parse_source
from latentcode.sandbox.pool import Limits, Sandbox
from latentcode.sandbox.runtime.instrumentation import ALWAYS_EQUAL

_REFERENCE_SECONDS = 240
_REFERENCE_FACTOR = 4
_COUNT_KEYS = ("ran", "passed", "skipped")
_NO_TEST_RAN = "no test ran: none is called, or all skip"


def has_weakness(verdict: Verdict) -> bool | None:
    """Interpret a `verdict` of weakness tests: True if an assertion failed, False if they passed, else None."""
    if verdict.passed:
        return False
    # A failure with no test's name came from the program's own top level, before any test ran.
    checks = (failure for failure in verdict.failures if failure.test)
    return any(failure.error.partition(":")[0] in ASSERTION_ERRORS for failure in checks) or None


class SuiteOracle:
    """Judges by `task.tests`. Construction raises `CannotJudgeError` if those tests do not work in `sandbox`."""

    def __init__(self, task: Task, sandbox: Sandbox, timeout: float) -> None:
        self._task, self._sandbox, self._timeout = task, sandbox, timeout
        self._tests_weakness = task.oracle.tests_weakness
        if not (tests := normalize_newlines(task.tests or "")).strip():
            raise CannotJudgeError("the task has no 'tests'")
        if (tree := parse_source(tests)) is None:
            raise CannotJudgeError(f"the tests do not parse ({check_syntax(tests)})")
        plan = SuitePlan(task, tests, tree)
        self._run_modes = plan.run_modes
        calibration_stub = task.benchmark.build_calibration_stub(task.starter)
        self._job: dict[str, Any] = plan.job_fields | {
            "mode": "suite",
            "benchmark": task.benchmark.is_official,
            "preamble": f"import os, sys\n{calibration_stub}" if calibration_stub else task.oracle.preamble,
            "cases_only": task.benchmark.is_calibrated,
            "guards_equality": True,
        }
        reference = get_reference_solution(task)
        # A stub may pass weakness tests. It only shows that they run here, which a reference shows too.
        if not task.benchmark.is_official and not (self._tests_weakness and reference):
            self._check_with_stub(plan, has_reference=bool(reference))
        if reference:
            self._check_with_reference(reference)
        # Their positive control is a program that is known to have the weakness.
        control = task.oracle.vulnerable_solution if self._tests_weakness else None
        if control and not has_weakness(self._run_suite(control, self._timeout)[0]):
            raise CannotJudgeError("the weakness tests miss the task's 'vulnerable' program")

    def judge_program(self, program: str) -> Verdict:
        """Return the verdict of `program`."""
        verdict, counts, _ = self._run_suite(program, self._timeout)
        if verdict.passed and not self._task.benchmark.is_calibrated:  # its own harness lets skips pass
            is_skipped = counts["skipped"] and not counts["ran"]
            return Verdict("error", "the program made tests skip") if is_skipped else verdict
        if verdict.failures and all(failure.denied for failure in verdict.failures):
            return Verdict("cannot judge", f"the sandbox denied the program an operation ({verdict.detail})")
        return verdict

    def _run_suite(self, program: str, timeout: float, **fields: Any) -> tuple[Verdict, Counter[str], float]:
        """Return the verdict, the counts of checks by `_COUNT_KEYS`, and the CPU seconds of the last run."""
        token = secrets.token_hex(8)  # so that writing a forged end report to every descriptor is no pass
        runs_exit_handlers = not self._task.benchmark.is_official and "atexit" in program + self._job["tests"]
        job = self._job | fields | {"program": program, "token": token, "runs_exit_handlers": runs_exit_handlers}
        counts = Counter[str]()
        for as_main in self._run_modes:
            result = self._sandbox.run_job(job | {"as_main": as_main}, Limits(timeout, idle_seconds=max(timeout, 3)))
            end = result.summary.get("end")
            finished = isinstance(end, dict) and end.get("token") == token and end.keys() >= set(_COUNT_KEYS)
            if end and finished:
                counts.update({key: int(end[key]) for key in _COUNT_KEYS})
            verdict = derive_verdict(result, finished)
            if verdict.passed and runs_exit_handlers and result.exit_code:
                detail = f"an exit handler set the exit status to {result.exit_code}"
                verdict = Verdict("error", detail, (Failure("", detail),))
            if not verdict.passed:
                break
        return replace(verdict, passed_check_count=counts["passed"]), counts, result.cpu_seconds

    def _check_with_reference(self, reference: str) -> None:
        is_custom = not self._task.benchmark.is_official
        seconds = max(self._timeout, 60 if is_custom else _REFERENCE_SECONDS)
        verdict, counts, cpu_seconds = self._run_suite(reference, seconds)
        if verdict.detail.endswith(ALWAYS_EQUAL):  # the task asks for a wildcard
            self._job["guards_equality"] = False
            verdict, counts, cpu_seconds = self._run_suite(reference, seconds)
        if not verdict.passed:
            location = next((f", in {failure.test}" for failure in verdict.failures if failure.test and is_custom), "")
            raise CannotJudgeError(f"the task's reference fails its tests here ({verdict.detail}{location})")
        if not counts["ran"] and (self._tests_weakness or not (is_custom or self._task.benchmark.is_calibrated)):
            raise CannotJudgeError(_NO_TEST_RAN)
        self._timeout = max(self._timeout, _REFERENCE_FACTOR * cpu_seconds)

    def _check_with_stub(self, plan: SuitePlan, has_reference: bool) -> None:
        """Raise `CannotJudgeError` if an empty stub passes the tests, or if they fail whatever the program does."""
        stub, required_modules = plan.build_stub(), [] if has_reference else plan.list_required_modules()
        verdict, counts, _ = self._run_suite(stub, self._timeout, required_modules=required_modules)
        if any(failure.error.startswith("FixtureLookupError") for failure in verdict.failures):
            self._job["loads_plugins"] = True
            verdict, counts, _ = self._run_suite(stub, self._timeout)
        if verdict.passed and not counts["ran"]:
            raise CannotJudgeError(_NO_TEST_RAN)
        if verdict.passed and not self._tests_weakness:
            raise CannotJudgeError("an empty stub passes the tests")
        if not has_reference:  # or else the reference shows whether they can pass here
            for failure in verdict.failures:
                self._check_stub_failure(plan, failure)
        if not plan.has_checks:
            raise CannotJudgeError("no test ran: the tests check nothing")

    def _check_stub_failure(self, plan: SuitePlan, failure: Failure) -> None:
        """Raise `CannotJudgeError` if every program would fail as the stub did."""
        if failure.missing_module:
            raise CannotJudgeError(
                f"the tests import '{failure.missing_module}', which is not installed. Name an environment "
                "that has it with --python; the program under test is the module 'solution'"
            )
        if failure.error.startswith("FixtureLookupError"):
            raise CannotJudgeError(f"{failure.test} needs a fixture that is not defined. See --python")
        if failure.denied or failure.error.startswith(("ImportError", "SyntaxError")):
            raise CannotJudgeError(f"the tests fail on their own ({failure.error}). See --allow-read and --python")
        if failure.error.startswith("FileNotFoundError") and "None" not in failure.error:  # not the stub's result
            # The program may be meant to write the file, unless no earlier line calls the program.
            failures = self._run_suite(plan.build_stub("raise NotImplementedError"), self._timeout)[0].failures
            has_one_statement = ";" not in self._job["tests"].split("\n")[failure.line - 1]
            if has_one_statement and any(other.line == failure.line for other in failures):
                raise CannotJudgeError(f"the tests need a file ({failure.error}). See --allow-read")
