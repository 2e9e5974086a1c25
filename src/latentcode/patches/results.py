"""The result of ranking one task's patches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from latentcode.data.io import Row
from latentcode.patches.matrix import Outcome, TestResult, TestSummary

PROBABILITY_REASON = "no probability is calibrated for patches"
WEAK_EVIDENCE = "weak evidence: without tests, the order is not shown to beat choosing the longer change"


class PatchFailure(StrEnum):
    """Why a patch has no score. Later members rank lower."""

    NO_SOURCE_CHANGE = "changes no source file"
    SYNTAX_ERROR = "does not parse"
    EMPTY = "empty"
    DOES_NOT_APPLY = "does not apply"


@dataclass(frozen=True)
class RankedPatch:
    """A patch with its rank and the evidence for it."""

    name: str
    index: int  # in the input
    row: Mapping[str, Any] = field(default_factory=dict)  # the input's fields
    rank: int | None = None  # 1 is best; None if no patch of the task applies and parses
    signals: Mapping[str, float] = field(default_factory=dict)  # `probe`, `consensus` and `length`
    combined_score: float = 0  # of the signals, relative to the other patches; it orders patches that tie on tests
    tests: TestSummary | None = None  # if tests were run on the patch
    failure: PatchFailure | None = None
    detail: str = ""  # of the failure
    paths: Sequence[str] = ()  # the source files that the patch changes
    excerpt: str = ""  # what the model reads
    is_truncated: bool = False  # whether `excerpt` lacks changed lines
    probability: float | None = None  # always None; see PROBABILITY_REASON

    @property
    def score(self) -> float | None:
        """The probe's score, which depends on the task and this patch alone."""
        return self.signals.get("probe")

    @property
    def reason(self) -> str | None:
        """Why there is no score, as a message."""
        return self.failure and ": ".join(filter(None, (self.failure, self.detail)))

    @property
    def tier(self) -> tuple[float, ...]:
        """The sort key from the failure and the tests, without the signals. Lower is better."""
        severity = list(PatchFailure).index(self.failure) + 1 if self.failure else 0
        tests = self.tests or TestSummary(0, 0, 0, 0, 0)
        return severity, tests.broken_count, -tests.fixed_count, tests.penalty


@dataclass(frozen=True)
class PatchRanking:
    """What `rank_patches` returns."""

    patches: Sequence[RankedPatch]  # best first
    tests: Sequence[TestResult] | None = None  # the matrix; None if no test was run

    @property
    def caution(self) -> str | None:
        """A warning about the pick, or None if the tests favor it or no other patch is usable."""
        if not self.patches or not (first := self.patches[0]).rank:
            return None
        warnings = []
        if first.tests and first.tests.broken_count:
            warnings.append(f"the first patch breaks {first.tests.broken_count:,} of the repository's tests")
        if (tie_count := sum(patch.tier == first.tier for patch in self.patches)) > 1:
            prefix = "" if self.tests is None else f"the tests do not separate the first {tie_count} patches; "
            warnings.append(prefix + WEAK_EVIDENCE)
        return "; ".join(warnings) or None

    def to_rows(self) -> list[Row]:
        """Return a row for each patch, in input order: its input's fields, `rank`, `score` and `evidence`."""
        rows, caution = [], self.caution
        for patch in sorted(self.patches, key=lambda patch: patch.index):
            evidence: Row = {
                **patch.signals,
                "paths": list(patch.paths),
                "truncated": patch.is_truncated,
                "probability_reason": PROBABILITY_REASON,
                "caution": caution,
            }
            if patch.tests:
                evidence |= {**vars(patch.tests), "tests": self._list_test_rows(patch.index)}
            row = {name: value for name, value in (patch.row or {"path": patch.name}).items() if name != "reason"}
            row |= {"score": patch.score, "rank": patch.rank, "probability": None, "evidence": evidence}
            rows.append(row | ({"reason": patch.reason} if patch.failure else {}))
        return rows

    def list_notable_tests(self) -> list[TestResult]:
        """Return the patches' new tests, and the base's tests whose outcome any patch changes."""
        return [
            test
            for test in self.tests or ()
            if test.author is not None or set(test.outcomes.values()) - {test.base_outcome}
        ]

    def _list_test_rows(self, index: int) -> list[Row]:
        names = {patch.index: patch.name for patch in self.patches}
        return [
            {
                "test": test.name,
                "author": None if test.author is None else names[test.author],
                "base": str(test.base_outcome),
                "outcome": str(test.outcomes[index]),
                "message": None if test.outcomes[index] is Outcome.PASS else test.messages[index],
            }
            for test in self.list_notable_tests()
        ]
