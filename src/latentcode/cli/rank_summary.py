"""What `rank` prints and checks at its end, collected batch by batch in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from latentcode.cli import evidence
from latentcode.cli.output import print_listing, print_status, print_table
from latentcode.errors import LatentcodeError

if TYPE_CHECKING:
    from latentcode import Ranked

_MAX_PRINTED_ROWS = 40


@dataclass
class RankSummary:
    """The first tasks' results, and the first failures. With an `html` page to write, it keeps every result."""

    html: Path | None = None
    min_probability: float | None = None
    results: list[Ranked] = field(default_factory=list)  # whole tasks, each best first
    _result_count: int = 0
    _task_count: int = 0
    _unranked: list[Ranked] = field(default_factory=list)  # from the first batch that has any
    _other_unranked_task_count: int = 0
    _gate_error: LatentcodeError | None = None

    def add_results(self, results: Sequence[Ranked]) -> None:
        """Add the `results` of whole tasks."""
        from latentcode.ranking.ranker import sort_by_rank

        self._result_count += len(results)
        for _, group in groupby(sort_by_rank(results), lambda result: result.sample.task):
            self._task_count += 1
            if self.html or self._task_count <= _MAX_PRINTED_ROWS:
                self.results += group
        unranked = [result for result in results if result.rank is None]
        if self._unranked:
            self._other_unranked_task_count += len({result.sample.task for result in unranked})
        else:
            self._unranked = unranked
        try:
            evidence.enforce_gates(results, self.min_probability)
        except LatentcodeError as error:
            self._gate_error = self._gate_error or error

    def publish(self, explain: bool, as_json: bool) -> None:
        """Write any page, and print the first results unless `as_json`, with their attributions if `explain`."""
        from latentcode.ranking.attribution_report import build_attribution_report
        from latentcode.reporting.document import Listing

        if self.html:
            build_attribution_report(self.results).write_html(self.html)
            print_status(f"Wrote {self.html}.")
        if as_json:
            return
        printed = self.results[:_MAX_PRINTED_ROWS]
        print_table(map(_build_summary_row, printed), max_rows=_MAX_PRINTED_ROWS, row_count=self._result_count)
        for section in build_attribution_report(printed).sections if explain else ():
            if isinstance(section, Listing):
                print_listing(section)
        print(evidence.format_evidence(self.results))

    def require_winners(self) -> None:
        """Raise `LatentcodeError` if any task has no rank 1."""
        from latentcode.ranking.ranker import require_winners

        require_winners(self._unranked, self._other_unranked_task_count)

    def enforce_gates(self) -> None:
        """Raise `LatentcodeError` if any pick fails its tests or expectations, or is under `min_probability`."""
        if self._gate_error:
            raise self._gate_error


def _build_summary_row(result: Ranked) -> dict[str, object]:
    row, task = result.sample.row, result.sample.task
    location = {"path": row["path"]} if row.keys() == {"path"} else {"task": task.task_id, "row": result.index + 1}
    return {
        "rank": result.rank,
        **location,
        "probability": result.probability,
        "score": result.score,
        "tests": result.verdict.status if result.verdict else None,
        "reason": result.reason,
    }
