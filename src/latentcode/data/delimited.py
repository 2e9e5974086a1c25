"""CSV and TSV, as spreadsheets save and open them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from io import TextIOWrapper
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from latentcode.data.column_names import normalize_column_name
from latentcode.data.json_rows import is_too_deep
from latentcode.errors import InputError

MAX_CELL_CHARACTERS = 2**26
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?%?")
_FORMULA = re.compile(r"\s*[-+=@]")
# Text that looks escaped already is escaped again, so that reading reverses writing exactly. A second apostrophe
# never follows the first directly, so a program that starts with ''' is left alone.
_ESCAPED = re.compile(r"(?:' )*'\s*[-+=@]")


class Header(NamedTuple):
    """The header row of a delimited file."""

    line_index: int
    delimiter: str
    known_count: int  # of its names that were expected
    names: list[str]


def find_header(lines: Iterable[str], known_names: Collection[str]) -> Header:
    """Return the first row near the start of `lines` that has the most of `known_names`, or else the most cells."""
    candidates = []
    for index, line in enumerate(islice(lines, _MAX_HEADER_LINE)):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                names = [unescape_formula(cell).strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
                known_count = len({name for name in map(normalize_column_name, names) if name in known_names})
                candidates.append(Header(index, delimiter, known_count, names))
        if any(header.known_count > 1 for header in candidates):
            break
    if any(header.known_count for header in candidates):
        return max(candidates, key=lambda header: (header.known_count, len(header.names) > 1))
    wide_headers = (header for header in candidates if sum(map(bool, header.names)) > 1)
    return next(wide_headers, candidates[0] if candidates else Header(0, ",", 0, []))


def parse_delimited_rows(
    read_lines: Callable[[], Iterable[str]], source: str, known_names: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (location, row) for each row below the header. `read_lines` returns the file's lines from its start.

    A column holds numbers, booleans or JSON only if writing those back gives the same text in every cell, so `007`
    and `1.50` stay text. Raises `InputError`, naming `source` and the line, for a malformed row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    header = find_header(read_lines(), known_names)
    kinds: dict[int, str] = {}  # by column index; a column with no entry is empty
    for _, cells in _read_records(read_lines(), header, source):
        for index, cell in enumerate(cells):
            if cell and kinds.get(index) != "text" and kinds.setdefault(index, kind := _get_kind(cell)) != kind:
                kinds[index] = "text"
    names = {index: name or f"column_{index + 1}" for index, name in enumerate(header.names) if name or index in kinds}
    if duplicates := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise InputError(f"{source}, line {header.line_index + 1}: column '{duplicates[0]}' appears twice. Rename one.")
    parsers = [
        (index, name, unescape_formula if kinds.get(index) == "text" else _parse_cell) for index, name in names.items()
    ]
    for location, cells in _read_records(read_lines(), header, source):
        yield location, {name: parse(cells[index]) for index, name, parse in parsers}


def _read_records(lines: Iterable[str], header: Header, source: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(islice(lines, header.line_index, None), delimiter=header.delimiter, strict=True)
    width = len(header.names)
    while True:
        is_header, location = reader.line_num == 0, f"{source}, line {header.line_index + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(
                f"{location}: this row is malformed ({error}). Put the cell in double quotes, and double those in it."
            ) from None
        if any(map(str.strip, cells[width:])):
            raise InputError(
                f"{location}: {len(cells)} cells, and the header has {width}. "
                f"Put double quotes around a cell that holds {header.delimiter!r}."
            )
        if not is_header and any(map(str.strip, cells)) and cells != header.names:  # joined files repeat the header
            yield location, cells[:width] + [""] * (width - len(cells))


def _parse_cell(cell: str) -> Any:
    return None if not cell else cell == "True" if cell in ("True", "False") else json.loads(cell)


def _get_kind(cell: str) -> str:
    try:
        value = _parse_cell(cell)
    except (ValueError, RecursionError):
        return "text"
    if isinstance(value, str) or is_too_deep(value) or format_cell(value) != cell:
        return "text"
    if type(value) in (int, float):
        return "number" if abs(value) < 2**53 else "text"
    return type(value).__name__


def write_delimited_rows(file: BinaryIO, read_rows: Callable[[], Iterable[Mapping[str, Any]]], delimiter: str) -> None:
    """Write a header and the rows to `file`, with lists and objects as JSON. `read_rows` is called twice."""
    names, is_ascii = dict[str, None](), True
    for row in read_rows():
        names |= dict.fromkeys(row)
        is_ascii = is_ascii and json.dumps(row, ensure_ascii=False).isascii()
    # Without a byte order mark, Excel decodes the file in the locale's legacy encoding.
    text_file = TextIOWrapper(file, "utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline="")
    writer = csv.writer(text_file, delimiter=delimiter)
    writer.writerow(map(format_cell, names))
    writer.writerows([format_cell(row.get(name)) for name in names] for row in read_rows())
    text_file.detach()


def format_cell(value: Any) -> str:
    """Return the JSON `value` as the text of a cell."""
    if isinstance(value, str):
        return escape_formula(value)
    return "" if value is None else str(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def escape_formula(text: str) -> str:
    """Return `text` with a leading apostrophe if a spreadsheet would evaluate it. `unescape_formula` is the inverse."""
    if _FORMULA.match(text):
        return text if _NUMBER.fullmatch(text) else "'" + text
    return "' " + text if _ESCAPED.match(text) else text


def unescape_formula(cell: str) -> str:
    """Return `cell` without the prefix that `escape_formula` adds."""
    if not _ESCAPED.match(cell):
        return cell
    return cell[2:] if cell.startswith("' '") else cell[1:]
