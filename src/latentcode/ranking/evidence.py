"""Why a candidate ranks where it does, and how far the pick can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latentcode.differential.report import Difference
    from latentcode.scorers.execution import Execution

_MIN_MARGIN, _MIN_LIKELY_PROBABILITY, _MIN_SURE_PROBABILITY = 0.1, 0.25, 0.8


class Confidence(StrEnum):
    """How the pick stands against the other candidates."""

    CLEAR = "clear"
    TOO_CLOSE = "too close to call"
    NONE_CORRECT = "probably none is correct"


@dataclass(frozen=True)
class Evidence:
    """What is known about one candidate.

    Attributes:
        terms: Each scorer's term of the log-odds that the candidate is correct.
        execution: What running the task's candidates showed, if they were run.
        pick_program: The pick's index among the programs of `execution`.
        note: Why there is no probability, or another limit of the evidence.
    """

    terms: Mapping[str, float] = field(default_factory=dict)
    execution: Execution | None = None
    pick_program: int | None = None
    note: str = ""

    @property
    def difference(self) -> Difference | None:
        """The smallest input found on which the candidate differs from the pick."""
        if self.execution is None or self.pick_program is None:
            return None
        return self.execution.report.find_difference(self.execution.program, self.pick_program)

    @property
    def meets_expectations(self) -> bool:
        """Whether it satisfies all that the user stated with `RunOptions.expectations`."""
        return self.execution is None or self.execution.report.programs[self.execution.program].meets_expectations

    def to_dict(self) -> dict[str, Any]:
        """Return the evidence as JSON data."""
        data: dict[str, Any] = {"terms": {name: round(term, 4) for name, term in self.terms.items()}}
        if self.execution:
            report, program = self.execution
            differences = [self.difference] if self.difference and self.pick_program is not None else []
            data |= {
                "inputs": report.valid_input_count,
                "examples": report.example_count,
                "examples_passed": report.programs[program].passed_example_count,
                "failed_examples": [example.model_dump() for example in report.programs[program].failed_examples],
                "differences": [
                    {
                        "input": difference.source,
                        "outcome": difference.describe_outcome(program),
                        "pick_outcome": difference.describe_outcome(self.pick_program or 0),
                    }
                    for difference in differences
                ],
            }
        return data | ({"note": self.note} if self.note else {})


def assess_confidence(
    probability: float, other_probabilities: Sequence[float], fails_example: bool = False
) -> Confidence:
    """Judge a pick by its `probability`, those of the candidates that differ from it, and its examples."""
    if probability < (0.5 if fails_example else _MIN_LIKELY_PROBABILITY):
        return Confidence.NONE_CORRECT
    is_close = probability - max(other_probabilities, default=0) < _MIN_MARGIN
    return Confidence.TOO_CLOSE if is_close and probability < _MIN_SURE_PROBABILITY else Confidence.CLEAR
