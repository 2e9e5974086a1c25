"""The matrix of tests against patches, and what it says about each patch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Outcome(StrEnum):
    """A test's result on one copy of the repository."""

    PASS = "pass"
    FAIL = "fail"
    NOT_APPLICABLE = "n/a"  # the test uses a name that only its author's patch defines


@dataclass(frozen=True)
class TestResult:
    """One test's outcomes. Patches are identified by their index in the input."""

    __test__ = False

    name: str
    author: int | None  # the patch that adds or edits the test; None for a test of the base
    base_outcome: Outcome  # without any patch
    outcomes: Mapping[int, Outcome]  # for each patch that applies
    messages: Mapping[int, str]  # for each patch that does not pass


@dataclass(frozen=True)
class TestSummary:
    """One patch's column of the matrix."""

    __test__ = False

    broken_count: int  # the base's tests that pass only without the patch
    fixed_count: int  # the base's tests that pass only with it
    new_passed_count: int  # among all patches' new tests
    new_failed_count: int
    penalty: float  # for the failed new tests; see `summarize_tests`


def summarize_tests(tests: Sequence[TestResult], index: int) -> TestSummary:
    """Return the summary of `tests` for the patch `index`.

    A new test may be wrong, so a failure weighs the fraction of patches that pass the test. The penalty adds the
    heaviest failure from each author, so that an author gains nothing from writing many similar tests.
    """
    transitions = [(test.base_outcome, test.outcomes[index]) for test in tests if test.author is None]
    new_tests = [test for test in tests if test.author is not None]
    failed_tests = [test for test in new_tests if test.outcomes[index] is Outcome.FAIL]
    weights: dict[int | None, float] = defaultdict(float)
    for test in failed_tests:
        pass_rate = list(test.outcomes.values()).count(Outcome.PASS) / len(test.outcomes)
        weights[test.author] = max(weights[test.author], pass_rate)
    return TestSummary(
        broken_count=transitions.count((Outcome.PASS, Outcome.FAIL)),
        fixed_count=transitions.count((Outcome.FAIL, Outcome.PASS)),
        new_passed_count=sum(test.outcomes[index] is Outcome.PASS for test in new_tests),
        new_failed_count=len(failed_tests),
        penalty=round(sum(weights.values()), 9),
    )
