"""Parse JSON Lines and JSON arrays into rows."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from latentcode.errors import InputError

MAX_NESTING = 100  # well inside Python's own limit, so that a row that was read can be written
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def parse_json_rows(
    lines: Iterable[str], source: str, check_size: Callable[[], None]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (location, row) for each object in `lines`. Raises `InputError`, naming `source` and the line.

    JSON Lines is parsed one line at a time. A document that spans lines is parsed whole, after `check_size()`.
    """
    lines, is_first = iter(lines), True
    for line_number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        if is_first and not _is_complete(line):
            check_size()
            line += "".join(lines)
        is_first = False
        yield from _parse_values(line, source, line_number)


def _is_complete(line: str) -> bool:
    try:
        _DECODER.raw_decode(line.lstrip())
    except (ValueError, RecursionError):
        return False
    return True


def _parse_values(text: str, source: str, line: int) -> Iterator[tuple[str, dict[str, Any]]]:
    first_line, previous, end = line, 0, 0
    while match := _NOT_SPACE.search(text, end):
        line, previous = line + text.count("\n", previous, match.start()), match.start()
        row_location = f"{source}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: line {first_line + error.lineno - 1} column {error.colno}"
            raise InputError(f"{row_location}: this is not valid JSON ({cause}). Repair or remove the row.") from None
        except RecursionError:
            raise _build_nesting_error(row_location) from None
        except ValueError:
            raise InputError(f"{row_location}: a number has more digits than Python reads. Make it a string.") from None
        if is_too_deep(value):
            raise _build_nesting_error(row_location)
        items = value if isinstance(value, list) else [value]
        for number, item in enumerate(items, start=1):
            location = f"{source}, item {number}" if isinstance(value, list) else row_location
            if not isinstance(item, dict):
                raise InputError(f"{location}: expected an object in braces. Write one object per row.")
            yield location, item


def is_too_deep(value: Any) -> bool:
    """Return whether the JSON `value` is nested more than `MAX_NESTING` levels deep."""
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        children = chain.from_iterable(item.values() if type(item) is dict else item for item in level)
        if not (level := [item for item in children if type(item) in (dict, list)]):
            return False
    return True


def _build_nesting_error(location: str) -> InputError:
    return InputError(f"{location}: a value is nested too deeply, past the limit of {MAX_NESTING} levels. Remove it.")
