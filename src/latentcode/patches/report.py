"""A ranking of patches as tables, for the terminal and for an HTML page."""

from collections.abc import Iterator, Mapping

from latentcode.data.io import Row
from latentcode.patches.matrix import Outcome
from latentcode.patches.results import PROBABILITY_REASON, PatchRanking
from latentcode.reporting.document import Listing, Report, Section, Table

_LINE_SHADES = {"+": 0.45, "-": 0.15}


def build_summary_rows(ranking: PatchRanking) -> Iterator[Row]:
    """Yield a row for each patch of `ranking`, best first."""
    for patch in ranking.patches:
        row: Row = {"rank": patch.rank, "patch": patch.name}
        if ranking.tests is not None:
            row |= dict.fromkeys(("tests broken", "tests fixed", "new tests passed"))
        if tests := patch.tests:
            new_count = tests.new_passed_count + tests.new_failed_count
            row |= {"tests broken": tests.broken_count, "tests fixed": tests.fixed_count}
            row["new tests passed"] = f"{tests.new_passed_count} of {new_count}" if new_count else None
        yield row | {"score": patch.score, "reason": patch.reason}


def build_matrix_rows(ranking: PatchRanking) -> list[Row]:
    """Return a row for each notable test, those that separate patches first, with a column for each patch's rank.

    The last rows count the base's remaining tests.
    """
    labels = {patch.index: f"#{number}" for number, patch in enumerate(ranking.patches, start=1) if patch.tests}
    notable_tests = sorted(ranking.list_notable_tests(), key=lambda test: len(set(test.outcomes.values())) == 1)
    rows = [
        {"test": test.name, "from": "base" if test.author is None else labels[test.author]}
        | {"no patch": _format_outcome(test.base_outcome)}
        | {label: _format_outcome(test.outcomes[index]) for index, label in labels.items()}
        for test in notable_tests
    ]
    base_tests = [test for test in ranking.tests or () if test.author is None]
    for outcome in (Outcome.PASS, Outcome.FAIL):
        if count := sum({test.base_outcome, *test.outcomes.values()} == {outcome} for test in base_tests):
            cells = dict.fromkeys(("no patch", *labels.values()), _format_outcome(outcome))
            rows.append({"test": f"{count:,} unaffected", "from": "base", **cells})
    return rows


def list_findings(rankings: Mapping[str, PatchRanking]) -> list[str]:
    """Return the distinct cautions of `rankings`, and why there is no probability, as sentences."""
    cautions = dict.fromkeys(filter(None, (ranking.caution for ranking in rankings.values())))
    return [*(f"Caution: {caution}." for caution in cautions), f"Probability is null: {PROBABILITY_REASON}."]


def build_excerpt_listings(ranking: PatchRanking) -> Iterator[Listing]:
    """Yield the text that the model reads for each patch of `ranking`, with the changed lines shaded."""
    for patch in ranking.patches:
        if patch.excerpt:
            lines = [(line, _LINE_SHADES.get(line[:1], 0)) for line in patch.excerpt.split("\n")]
            note = "what the model reads" + (", cut at the size limit" if patch.is_truncated else "")
            yield Listing(f"{patch.rank or 'Unranked'}. {patch.name}", lines, note)


def build_patch_report(rankings: Mapping[str, PatchRanking]) -> Report:
    """Return a report with the order, the test matrix, the failures and the excerpts of `rankings`, by task id."""
    sections: list[Section] = []
    for task_id, ranking in rankings.items():
        sections.append(Table(task_id or "Order", list(build_summary_rows(ranking))))
        if matrix_rows := build_matrix_rows(ranking):
            note = "Columns are patches, by rank. n/a: the test uses a name that only its author's patch defines."
            sections.append(Table("Tests against patches", matrix_rows, note))
        failure_rows = [
            {"patch": patch.name, "test": test.name, "message": test.messages[patch.index]}
            for patch in ranking.patches
            for test in ranking.list_notable_tests()
            if patch.index in test.messages
        ]
        if failure_rows:
            sections.append(Table("Failure messages", failure_rows, collapsed=True))
        sections += build_excerpt_listings(ranking)
    return Report("Ranked patches", list_findings(rankings), sections)


def _format_outcome(outcome: Outcome) -> str:
    return outcome.upper() if outcome is Outcome.FAIL else str(outcome)
