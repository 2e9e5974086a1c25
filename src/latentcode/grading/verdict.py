"""The verdict of one program, and how an execution result maps to it."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, Literal

from latentcode.sandbox.pool import ExecutionResult

Status = Literal["pass", "wrong answer", "error", "timeout", "does not parse", "cannot judge"]

ASSERTION_ERRORS = {"AssertionError", "Failed"}  # the second is pytest's
_VOLATILE_TEXT = re.compile(r"0x[0-9a-f]+|/[\w./-]+|line \d+|\d+:\d\d:\d\d(\.\d+)?|\d+\.\d+ ?s\b")


@dataclass(frozen=True)
class Failure:
    """One failed test."""

    test: str
    error: str
    missing_module: str = ""
    line: int = 0  # in the tests; 0 if unknown
    denied: bool = False  # the sandbox caused it


@dataclass(frozen=True)
class Verdict:
    """The result of judging one program."""

    status: Status
    detail: str = ""
    failures: tuple[Failure, ...] = ()
    passed_check_count: int = 0  # of a suite's asserts and cases: orders the programs that fail
    python_version: str = ""  # of the interpreter under test

    @property
    def passed(self) -> bool | None:
        """True or False, or None if the program cannot be judged."""
        return None if self.status == "cannot judge" else self.status == "pass"

    @property
    def fingerprint(self) -> str:
        """A digest that is equal for programs that fail the same tests with the same errors."""
        failures = sorted(f"{failure.test}: {_VOLATILE_TEXT.sub('', failure.error)}" for failure in self.failures)
        return hashlib.sha256("\n".join([self.status, *failures]).encode(errors="replace")).hexdigest()[:16]

    def to_fields(self) -> dict[str, Any]:
        """Return the fields that grading adds to an output row."""
        failing = list(dict.fromkeys(failure.test for failure in self.failures if failure.test))
        fields = {"status": self.status, "passed": self.passed, "failing_tests": failing, "detail": self.detail}
        return fields | {"python_version": self.python_version}


def derive_verdict(result: ExecutionResult, finished: bool, current_test: str = "") -> Verdict:
    """Return the verdict that `result` implies.

    `finished` says whether every test ran. `current_test` names the failures that have no test name.
    """
    reported = [failure for failure in result.summary.get("failures", []) if isinstance(failure, dict)]
    failures = tuple(
        Failure(
            str(failure.get("test") or current_test),
            f"{failure.get('error')}: {failure.get('message')}".removesuffix(": "),
            str(failure.get("module", "")),
            line if isinstance(line := failure.get("line"), int) else 0,
            failure.get("denied") is True,
        )
        for failure in reported
    )
    if mismatch := result.summary.get("mismatch"):
        return Verdict("wrong answer", mismatch, (Failure(current_test, mismatch),))
    if result.exceeded_limit:
        detail = f"passed the limit on {result.exceeded_limit}"
        status: Status = "timeout" if result.exceeded_limit.endswith("time") else "error"
        return Verdict(status, detail, (*failures, Failure(current_test, detail)))
    if failures and reported[0].get("unparsable"):
        return Verdict("does not parse", failures[0].error)
    if failures:
        is_assertion = reported[0].get("error") in ASSERTION_ERRORS
        return Verdict("wrong answer" if is_assertion else "error", failures[0].error, failures)
    if not finished:
        cause = f"signal {-result.exit_code}" if result.exit_code < 0 else f"status {result.exit_code}"
        detail = f"ended early, with {cause}"
        return Verdict("error", detail, (Failure(current_test, detail),))
    return Verdict("pass")


class CannotJudgeError(Exception):
    """This task has no working oracle on this machine; the message is the cause."""
