"""Parquet files. Rows hold only JSON values, so that every row that is read can be written in any format."""

import base64
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import batched, repeat
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.parquet
from pydantic_core import to_jsonable_python

from latentcode.errors import InputError

_BATCH_SIZE = 4096
_ARROW_ERRORS = (ValueError, TypeError, OverflowError, KeyError, pyarrow.ArrowException)
_Row = dict[str, Any]


class ArrowSource(NamedTuple):
    """The unchanged columns of the rows being written, in the same order."""

    schema: pyarrow.Schema
    batches: Iterable[pyarrow.RecordBatch]


def get_decoded_size(file: IO[bytes]) -> int:
    """Return the size in bytes of the data in the Parquet `file`, once decompressed."""
    metadata = pyarrow.parquet.read_metadata(file)
    return sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))


def read_batches(file: IO[bytes], columns: list[str] | None = None) -> Iterator[pyarrow.RecordBatch]:
    """Yield `columns` of the Parquet `file` in batches, without holding a whole row group in memory."""
    reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    return reader.iter_batches(_BATCH_SIZE, columns=columns, use_threads=False)


def read_parquet_rows(file: IO[bytes], source: str) -> Iterator[_Row]:
    """Yield the rows of `file`. Raises `InputError`, naming `source` and the column, if one cannot be converted."""
    schema = pyarrow.parquet.read_schema(file)
    if duplicates := [name for name in schema.names if schema.names.count(name) > 1]:
        raise InputError(f"{source}: column '{duplicates[0]}' appears twice. Rename one of them.")
    # One encoding for a whole column, so that a reader can decode it.
    encoded = {field.name for field in schema if "binary" in str(field.type) and not _is_utf8(file, field.name)}
    for batch in read_batches(file):
        columns = [_convert_column(batch[name], name, name in encoded, source) for name in schema.names]
        yield from (dict(zip(schema.names, values, strict=True)) for values in zip(*columns, strict=True))


def _is_utf8(file: IO[bytes], name: str) -> bool:
    try:
        for batch in read_batches(file, [name]):
            _convert_value(batch[name].to_pylist(), use_base64=False)
    except (ValueError, OverflowError):
        return False
    return True


def _convert_column(column: pyarrow.Array, name: str, use_base64: bool, source: str) -> list[Any]:
    try:
        if pyarrow.types.is_timestamp(column.type) and column.type.unit == "ns":  # datetime holds only microseconds
            return [text and text.replace(" ", "T") for text in column.cast(pyarrow.string()).to_pylist()]
        return _convert_value(column.to_pylist(), use_base64)
    except _ARROW_ERRORS as error:
        raise InputError(
            f"{source}: column '{name}' of type {column.type} has no JSON form ({error}). Cast it to string."
        ) from None


def _convert_value(value: Any, use_base64: bool) -> Any:
    match value:
        case None | str() | int():
            return value
        case float() if math.isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
        case float():
            return None if math.isnan(value) else value
        case bytes():
            return (base64.b64encode(value) if use_base64 else value).decode()
        case dict():
            return {name: _convert_value(item, use_base64) for name, item in value.items()}
        case list() | tuple():
            return [_convert_value(item, use_base64) for item in value]
    return to_jsonable_python(value)  # ISO 8601 for dates, times and durations; a string for a decimal or a UUID


def combine_files(files: list[IO[bytes]], changed_names: Collection[str], row_count: int) -> ArrowSource | None:
    """Return the columns that have one type in all the Parquet `files` and are not in `changed_names`.

    Return None if the files do not have `row_count` rows, as when a harness's results were flattened.
    """
    if sum(pyarrow.parquet.read_metadata(file).num_rows for file in files) != row_count:
        return None
    first, *others = map(pyarrow.parquet.read_schema, files)
    fields = [field for field in first if field.name not in changed_names and all(field in list(s) for s in others)]
    names = [field.name for field in fields]
    batches = (batch.select(names) for file in files for batch in read_batches(file) if len(batch))
    return ArrowSource(pyarrow.schema(fields, first.metadata), batches) if fields else None


def write_parquet_rows(file: IO[bytes], read_rows: Callable[[], Iterator[_Row]], source: ArrowSource | None) -> None:
    """Write the rows to `file`, with the columns of `source` copied from it. `read_rows` is called twice."""
    copied = source.schema if source else pyarrow.schema([])
    types = _infer_types(read_rows(), copied.names)
    fields = [copied.field(name) if name in copied.names else (name, types[name] or "string") for name in types]
    schema, rows = pyarrow.schema(fields, copied.metadata), read_rows()
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in source.batches if source else repeat(None):
            if not (chunk := next(batched(rows, _BATCH_SIZE if batch is None else len(batch)), None)):
                break
            arrays = [
                batch[name] if batch is not None and name in copied.names else _build_array(chunk, name, types[name])
                for name in types
            ]
            writer.write_batch(pyarrow.record_batch(arrays, schema=schema))


def infer_array(values: list[Any]) -> pyarrow.Array:
    """Return the JSON `values` as an array of their common type, or as JSON text if they have none."""
    rows = [{"": value} for value in values]
    return _build_array(rows, "", _infer_types(rows, ()).get(""))


def _infer_types(rows: Iterable[_Row], skipped: Collection[str]) -> dict[str, pyarrow.DataType | None]:
    """Return each column's type, or None if no Parquet type holds all its values."""
    types: dict[str, pyarrow.DataType | None] = {}
    for chunk in batched(rows, _BATCH_SIZE):
        for name in dict.fromkeys(name for row in chunk for name in row):
            if name in skipped or (known := types.get(name, pyarrow.null())) is None:
                types[name] = None
                continue
            values = [row.get(name) for row in chunk]
            try:
                schemas = [pyarrow.schema({name: type_}) for type_ in (known, pyarrow.array(values).type)]
                types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
            except _ARROW_ERRORS:
                types[name] = None
            if {bool, float} <= set(map(type, values)):  # Arrow would turn True into 1.0
                types[name] = None
    # Parquet cannot store a struct without fields.
    return {name: None if "struct<>" in str(type_) else type_ for name, type_ in types.items()}


def _build_array(rows: Iterable[_Row], name: str, type_: pyarrow.DataType | None) -> pyarrow.Array:
    values = [row.get(name) for row in rows]
    if type_ is None:
        texts = (value if isinstance(value, str | None) else json.dumps(value) for value in values)
        return pyarrow.array([text and text.encode(errors="backslashreplace") for text in texts], pyarrow.string())
    try:
        return pyarrow.array(values, type_)
    except _ARROW_ERRORS as error:
        raise InputError(f"Column '{name}' has no single Parquet type ({error}). Write .jsonl instead.") from None
