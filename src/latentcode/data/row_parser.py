"""Find the task, the programs and the verdicts in one row of a table."""

import hashlib
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from latentcode.data import cells
from latentcode.data.column_names import (
    CONVERSATION_NAMES,
    LIST_NAMES,
    Columns,
    format_names,
    match_columns,
    normalize_column_name,
    validate_columns,
)
from latentcode.data.io import Row
from latentcode.data.schemas import normalize_task_id
from latentcode.data.task_files import parse_benchmark_task, parse_custom_task
from latentcode.data.tasks import Task
from latentcode.errors import InputError

_VERDICT_BY_STATUS = {"pass": True, "passed": True, "fail": False, "failed": False, "timeout": False}
VERDICT_BY_LABEL: dict[str, bool | None] = {
    **_VERDICT_BY_STATUS,
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0", "ok", "correct", "success", "accepted"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0", "incorrect", "wrong", "failure", "error"), False),
    **dict.fromkeys(("wrong answer", "timed out", "does not parse"), False),
    **dict.fromkeys(("", "none", "null", "nan", "na", "n/a", "cannot judge"), None),
}
_OPTIONAL_TASK_FIELDS = (
    "canonical_solution",
    "difficulty",
    "family",
    "cwe",
    "weakness_tests",
    "vulnerable",
    "preamble",
)
_MAX_CACHED_LAYOUTS = 1024


class Replies(NamedTuple):
    """The programs of one row, or the chat replies that hold them."""

    column: str
    texts: list[str]
    is_list: bool  # the cell holds a list, possibly of one
    is_completion: bool  # each text follows the task's starter code


class RowParser:
    """Reads rows by their usual column names, or by `columns`. Its methods raise `InputError`, naming `location`.

    With `prefer_solution`, a row that has `solution` or `completion` beside other programs is not ambiguous.
    """

    def __init__(self, columns: Columns | None = None, prefer_solution: bool = True) -> None:
        self.columns, self._prefer_solution = validate_columns(columns), prefer_solution
        self._matches_by_layout: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def get_columns(self, row: Row, field: str, location: str) -> list[str]:
        """Return the columns of `row` that may hold `field`."""
        if (matches := self._matches_by_layout.get(names := tuple(row))) is None:
            if len(self._matches_by_layout) >= _MAX_CACHED_LAYOUTS:
                self._matches_by_layout.clear()
            matches = self._matches_by_layout[names] = match_columns(names, self.columns, location)
        return matches[field]

    def get_value(self, row: Row, field: str, location: str, convert: Callable[[Any], Any] | None = None) -> Any:
        """Return `convert` of the value of `field` in `row`, or None if it is missing."""
        name = self._choose_column(row, field, location)
        if name is None or cells.is_missing(row[name]):
            return None
        return _convert_cell(convert, row, name, location) if convert else row[name]

    def _choose_column(self, row: Row, field: str, location: str) -> str | None:
        if len(names := self.get_columns(row, field, location)) < 2:
            return names[0] if names else None
        if self._prefer_solution and field == "solution":
            if row.get("solution") == "" and "solution" in names and cells.is_missing(row.get("completion")):
                return "solution"
            names = [name for name in names if name in ("solution", "completion")] or names
        filled = [name for name in names if not cells.is_missing(row[name])] or names[:1]
        is_preferred = self._prefer_solution and filled[0] == "solution"
        if not is_preferred and (others := [name for name in filled if row[name] != row[filled[0]]]):
            raise InputError(
                f"{location}: both '{filled[0]}' and '{others[0]}' could hold the {field}. "
                f"Choose one, as in --column {field}={others[0]}."
            )
        return filled[0]

    def parse_replies(self, row: Row, location: str) -> Replies:
        """Return the programs of `row`. A missing value is an empty program."""
        if (name := self._choose_column(row, "solution", location)) is None:
            raise InputError(
                f"{location}: no 'solution' or 'completion' field. Name the column of programs with "
                f"--column solution=NAME. {format_names(list(row))}"
            )
        normalized_name = normalize_column_name(name)

        def convert_replies(value: Any) -> Replies:
            is_list_column = normalized_name in LIST_NAMES
            if is_list_column and cells.is_missing(value):
                value = []
            elif is_list_column or normalized_name in CONVERSATION_NAMES or "solution" in self.columns:
                value = cells.decode_list(value)
            else:
                value = cells.decode_conversation(value)
            items = cells.split_replies(value, is_list_column)
            values = [value] if items is None else items
            is_completion = normalized_name.startswith("completion") and not any(
                isinstance(v, list | dict) for v in values
            )
            return Replies(name, list(map(cells.get_reply_text, values)), items is not None, is_completion)

        return _convert_cell(convert_replies, row, name, location)

    def parse_verdicts(self, row: Row, location: str, list_length: int | None = None) -> list[bool | None]:
        """Return the verdict of `row`, or one for each of its `list_length` replies."""

        def convert_labels(value: Any) -> list[bool | None]:
            labels = [value] if list_length is None else cells.decode_list(value)
            if list_length is not None and not (isinstance(labels, list) and len(labels) == list_length):
                raise ValueError(f"expected a list of {list_length} verdicts, one for each program")
            return list(map(_parse_label, labels))

        if list_length is None and not self.get_columns(row, "passed", location):
            return [_get_published_verdict(row)]
        return self.get_value(row, "passed", location, convert_labels) or [None] * (
            1 if list_length is None else list_length
        )

    def parse_prompt(self, row: Row, location: str) -> str:
        """Return the prompt of `row`, from its own column or else from the conversation, or "" if it has none."""

        def convert_prompt(value: Any) -> str:
            return cells.get_prompt_text(cells.decode_conversation(value))

        prompt = self.get_value(row, "prompt", location, convert_prompt)
        if prompt is None:
            names = [name for name in row if normalize_column_name(name) in CONVERSATION_NAMES]
            names = [
                name
                for name in (*names, *self.get_columns(row, "solution", location))
                if cells.is_conversation(cells.decode_conversation(row[name]))
            ]
            prompt = _convert_cell(convert_prompt, row, names[0], location) if names else ""
        elif "prompt" not in self.columns and self._has_alpaca_input(row, location):
            prompt += f"\n\n{row['input']}"
        prompt = prompt.replace("\r\n", "\n")
        return prompt if "\n" in prompt else prompt.strip()  # the end of starter code is significant

    def _has_alpaca_input(self, row: Row, location: str) -> bool:
        return self.get_columns(row, "prompt", location) == ["instruction"] and not cells.is_missing(row.get("input"))

    def parse_task_id(self, row: Row, location: str) -> str | None:
        """Return the task id of `row`, or None if it has none."""
        return self.get_value(row, "task_id", location, _convert_task_id)

    def parse_task_key(self, row: Row, location: str) -> str:
        """Return the task id of `row`, or else a digest of its prompt, or else ""."""
        return self.parse_task_id(row, location) or _digest_prompt(self.parse_prompt(row, location))

    def parse_task(self, row: Row, location: str) -> Task:
        """Return the task that `row` itself defines."""
        task_id = self.parse_task_id(row, location)
        is_standard_layout = task_id and not self.columns.keys() & {"task_id", "prompt", "tests"}
        if is_standard_layout and (task := parse_benchmark_task(row, location)):
            return task
        if not (prompt := self.parse_prompt(row, location)).strip():
            if names := self.get_columns(row, "prompt", location):
                raise InputError(f"{location}: '{names[0]}' is blank. Fill it in on every row.")
            raise InputError(
                f"{location}: no 'prompt' field. Give the tasks with --tasks, or name the column of prompts with "
                f"--column prompt=NAME. {format_names(list(row))}"
            )
        fields = {name: row[name] for name in _OPTIONAL_TASK_FIELDS if not cells.is_missing(row.get(name))}
        if not isinstance(fields.get("vulnerable"), str):
            fields.pop("vulnerable", None)
        fields |= {name: self.get_value(row, name, location) for name in ("entry_point", "language")}
        fields["tests"] = self.get_value(row, "tests", location, _convert_tests)
        return parse_custom_task(fields | {"task_id": task_id or _digest_prompt(prompt), "prompt": prompt}, location)


def _convert_cell[T](convert: Callable[[Any], T], row: Row, name: str, location: str) -> T:
    try:
        return convert(row[name])
    except ValueError as error:
        raise InputError(f"{location}: '{name}' is unusable ({error}). Correct it.") from None


def _digest_prompt(prompt: str) -> str:
    return prompt and hashlib.sha256(prompt.encode(errors="backslashreplace")).hexdigest()[:16]


def _convert_task_id(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise ValueError(f"expected text or a number, got {reprlib.repr(value)}")
    return str(normalize_task_id(value))


def _convert_tests(value: Any) -> str | None:
    """Return the source of the tests, or None if `value` is not source, such as a flag or input-output pairs."""
    value = cells.decode_list(value)
    statements = value if isinstance(value, list) else [value]
    return "\n".join(statements) or None if all(isinstance(item, str) for item in statements) else None


def _parse_label(value: Any) -> bool | None:
    if (label := str(value).strip().lower().replace("_", " ")) not in VERDICT_BY_LABEL:
        raise ValueError(f'expected true, false, null, "pass" or "fail", got {reprlib.repr(value)}')
    return VERDICT_BY_LABEL[label]


def _get_published_verdict(row: Row) -> bool | None:
    if "base_status" in row:
        return row["base_status"] == "pass" and row.get("plus_status") in ("pass", None)
    return _VERDICT_BY_STATUS.get(str(row.get("status")).strip().lower())
