"""A candidate with its score, its probability and its rank."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from latentcode.data.io import Row
from latentcode.data.output_columns import GRADE_COLUMNS, RANK_COLUMNS
from latentcode.data.samples import Sample
from latentcode.grading.verdict import Verdict
from latentcode.languages import describe_language, extract_sample_code
from latentcode.languages.base import FailureReason
from latentcode.ranking.evidence import Confidence, Evidence


@dataclass(frozen=True)
class Ranked:
    """A candidate with its score and its rank within its task."""

    sample: Sample
    index: int  # in the input
    score: float | None = None  # higher is better; comparable within one task only
    components: Mapping[str, float] = field(default_factory=dict)  # of the score
    failure: FailureReason | None = None  # why there is no score
    detail: str = ""  # of the failure
    rank: int | None = None  # 1 is best in its task; None if no candidate of the task has a score or passes its tests
    verdict: Verdict | None = None  # if tests were run
    doubts: dict[int, float] | None = None  # with `explain`: the attribution of each line of `code`, numbered from 1
    probability: float | None = None  # that the program is correct, from all the evidence; comparable across tasks
    evidence: Evidence = field(default_factory=Evidence)
    confidence: Confidence | None = None  # of a task's pick only

    @property
    def code(self) -> str:
        """The program, extracted from any reply around it."""
        return extract_sample_code(self.sample)

    @property
    def reason(self) -> str | None:
        """Why there is no score, as a message."""
        return f"{self.failure}: {self.detail}" if self.failure else None

    def to_fields(self) -> Row:
        """Return `score`, `rank`, `probability`, `evidence` and the optional fields that ranking adds to a row."""
        evidence = self.evidence.to_dict() | ({"confidence": self.confidence.value} if self.confidence else {})
        fields: Row = {"score": self.score, "rank": self.rank, "probability": self.probability, "evidence": evidence}
        fields |= self.verdict.to_fields() if self.verdict else {}
        if not self.sample.row.get("language"):  # the user's spelling stays
            fields |= describe_language(self.sample.task)
        if self.doubts is not None:
            lines = self.code.split("\n")
            fields["doubts"] = [{"line": n, "text": lines[n - 1], "doubt": self.doubts[n]} for n in sorted(self.doubts)]
        return fields | ({"reason": self.reason} if self.failure else {})

    def to_row(self) -> Row:
        """Return the sample's row with `to_fields()`. One whose name the user's row has goes in `latentcode_NAME`."""
        columns = RANK_COLUMNS | GRADE_COLUMNS if self.verdict else RANK_COLUMNS
        return columns.add_fields(self.sample.to_row(), self.to_fields())
