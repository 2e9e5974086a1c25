"""Add a command's fields to a row without replacing the user's own columns of the same names."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from latentcode.data.cells import is_missing
from latentcode.data.io import Row
from latentcode.data.row_parser import VERDICT_BY_LABEL

PREFIX = "latentcode_"
_FAILURE_REASONS = ("empty", "does not parse", "too long")


@dataclass(frozen=True)
class OutputColumns:
    """The columns that a command adds.

    Attributes:
        names: Those that could be the user's. If one is, the command's value goes in `PREFIX` + name.
        is_own: Returns whether the value of a name in a row is from an earlier run, and may be replaced.
        optional_names: Those that are removed from a row if this run has no value for them.
    """

    names: tuple[str, ...]
    is_own: Callable[[str, Mapping[str, Any]], bool]
    optional_names: tuple[str, ...] = ()

    def find_conflicts(self, row: Mapping[str, Any]) -> set[str]:
        """Return the `names` that are the user's columns in `row`."""
        return {
            name
            for name in self.names
            if PREFIX + name in row or (name in row and not is_missing(row[name]) and not self.is_own(name, row))
        }

    def add_fields(self, row: Mapping[str, Any], fields: Row) -> Row:
        """Return `row` with `fields`, judging the conflicts by this row alone."""
        return self.merge_fields(row, fields, self.find_conflicts(row))

    def merge_fields(self, row: Mapping[str, Any], fields: Row, conflicts: Collection[str]) -> Row:
        """Return `row` with `fields`, of which those in `conflicts` get `PREFIX`."""
        merged = dict(row)
        for name in self.optional_names:
            if name in conflicts:
                merged[PREFIX + name] = None  # so that a later run also knows whose the other column is
            else:
                merged.pop(name, None)
        return merged | {PREFIX + name if name in conflicts else name: value for name, value in fields.items()}

    def __or__(self, other: "OutputColumns") -> "OutputColumns":
        return OutputColumns(
            self.names + other.names,
            lambda name, row: (self if name in self.names else other).is_own(name, row),
            self.optional_names + other.optional_names,
        )


def _get_output(row: Mapping[str, Any], name: str) -> Any:
    return row.get(PREFIX + name, row.get(name))


def _is_from_ranking(name: str, row: Mapping[str, Any]) -> bool:
    evidence, score = _get_output(row, "evidence"), _get_output(row, "score")
    if (value := row[name]) == []:  # a row with no replies
        return True
    if name == "reason" and isinstance(value, str):  # notes that were added to a ranked table are the user's
        return "score" in row and is_missing(score) and value.partition(":")[0] in _FAILURE_REASONS
    if isinstance(evidence, list) and evidence:
        evidence = evidence[0]
    if not (
        ("terms" in evidence) if isinstance(evidence, dict) else str(evidence).startswith(('{"terms"', '[{"terms"'))
    ):
        return False
    return name not in ("reason", "doubts") or str(value).startswith("[")


def _is_from_grading(name: str, row: Mapping[str, Any]) -> bool:
    if name == "vulnerable":  # in a task's row, a program
        return not isinstance(row[name], str) or row[name].lower() in VERDICT_BY_LABEL
    is_graded = not is_missing(_get_output(row, "failing_tests")) and not is_missing(_get_output(row, "status"))
    return is_graded or (name == "status" and str(row[name]).lower() in ("pass", "fail", "timeout"))


def _is_from_audit(name: str, row: Mapping[str, Any]) -> bool:
    return isinstance(_get_output(row, "parses"), bool) and isinstance(_get_output(row, "findings"), list)


RANK_COLUMNS = OutputColumns(
    ("score", "rank", "probability", "evidence", "reason", "doubts"), _is_from_ranking, ("reason", "doubts")
)
GRADE_COLUMNS = OutputColumns(("status", "failing_tests", "detail", "python_version", "vulnerable"), _is_from_grading)
AUDIT_COLUMNS = OutputColumns(("parses", "findings", "checked", "safe"), _is_from_audit)
