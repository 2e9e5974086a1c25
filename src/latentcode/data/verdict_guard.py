"""Keep an output from replacing a program's verdict with null."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any

from latentcode.data.column_names import Columns
from latentcode.data.io import PathLike
from latentcode.data.overwrite import find_descriptor, guard_files
from latentcode.data.row_parser import RowParser
from latentcode.data.samples import SampleRow, parse_sample_rows, read_sample_rows
from latentcode.data.temporary_database import open_temporary_database, translate_database_errors
from latentcode.errors import InputError

_VERDICT_FIELDS = ("passed", "vulnerable")
_SCHEMA = "CREATE TABLE unjudged (key BLOB PRIMARY KEY, detail TEXT) WITHOUT ROWID"


def guard_verdicts(
    output: PathLike, rows: Iterable[Mapping[str, Any]], columns: Columns | None = None
) -> Iterator[Mapping[str, Any]]:
    """Yield `rows`, then raise `InputError` if one has null for a verdict that the file `output` holds."""
    if not os.path.isfile(output) or find_descriptor(output) is not None:
        yield from rows
        return
    columns = {field: name for field, name in (columns or {}).items() if field != "passed"}
    parser = RowParser(columns)
    with open_temporary_database(_SCHEMA) as database, translate_database_errors():
        for row in rows:
            yield row
            for key in _list_unjudged_keys(parser, row):
                detail = row.get("detail") if isinstance(row.get("detail"), str) else None
                database.execute("INSERT OR IGNORE INTO unjudged VALUES (?, ?)", (key, detail and ascii(detail)[1:-1]))
        if database.total_changes:
            _require_verdicts_kept(output, columns, database)


def _list_unjudged_keys(parser: RowParser, row: Mapping[str, Any]) -> list[bytes]:
    if not (names := [name for name in _VERDICT_FIELDS if name in row and not isinstance(row[name], bool)]):
        return []
    try:
        programs = parse_sample_rows(parser, dict(row), "")
    except InputError:  # not a sample
        return []
    return [_get_key(name, fields) for fields in programs for name in names if getattr(fields, name) is None]


def _require_verdicts_kept(output: PathLike, columns: Columns, database: sqlite3.Connection) -> None:
    first_loss, loss_count = None, 0
    try:
        with guard_files():  # this read does not make `output` an input of the command
            for location, _, fields in read_sample_rows(output, columns):
                for name in (name for name in _VERDICT_FIELDS if getattr(fields, name) is not None):
                    query = database.execute("SELECT detail FROM unjudged WHERE key = ?", [_get_key(name, fields)])
                    if match := query.fetchone():
                        first_loss, loss_count = first_loss or (location, name, match[0]), loss_count + 1
    except InputError:  # not a samples file, so it holds no verdicts
        return
    if first_loss:
        location, name, detail = first_loss
        raise InputError(
            f"{location}: the verdict in '{name}' would be replaced by null ({detail or 'not judged in this run'}), "
            f"{loss_count:,} in all. {output} is unchanged. Check --tasks and --python, or name another output file."
        )


def _get_key(name: str, fields: SampleRow) -> bytes:
    return sha256(ascii((name, fields.task_id, fields.text)).encode()).digest()[:16]
