"""Tables in memory: pandas data frames, `datasets` and Arrow tables, and lists of dicts."""

import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from latentcode.data.io import Row
from latentcode.errors import ArgumentTypeError, InputError

_BATCH_SIZE = 4096


def _is_instance(table: Any, module_name: str, class_name: str) -> bool:
    return module_name in sys.modules and isinstance(table, getattr(sys.modules[module_name], class_name))


def read_frame_rows(table: Any) -> Iterator[tuple[str, Row]]:
    """Yield (location, row) for each row of `table`, with JSON values. Raises `InputError` for an unknown type."""
    for index, row in enumerate(_iterate_records(table)):
        if not isinstance(row, Mapping):
            raise ArgumentTypeError(f"table[{index}] must be a dict, got {type(row).__name__}.")
        yield f"table, row {index} (from 0)", _convert_value(row)


def _iterate_records(table: Any) -> Iterator[Any]:
    if _is_instance(table, "pandas", "DataFrame"):
        if table.columns.has_duplicates:
            raise InputError(
                f"table has the column {table.columns[table.columns.duplicated()][0]!r} twice. Rename one."
            )
        for start in range(0, len(table), _BATCH_SIZE):
            chunk = table.iloc[start : start + _BATCH_SIZE].astype(object)
            yield from chunk.where(chunk.notna(), None).to_dict("records")
    elif _is_instance(table, "datasets", "Dataset"):
        for batch in table.with_format("arrow").iter(_BATCH_SIZE):
            yield from batch.to_pylist()
    elif _is_instance(table, "pyarrow", "Table"):
        for batch in table.to_batches(_BATCH_SIZE):
            yield from batch.to_pylist()
    elif isinstance(table, Sequence) and not isinstance(table, str | bytes):
        yield from table
    else:
        raise ArgumentTypeError(
            "table must be a pandas DataFrame, a datasets Dataset (one split), a pyarrow Table or a list of dicts, "
            f"got {type(table).__name__}. For a file, call rank_file."
        )


def _convert_value(value: Any) -> Any:
    match value:
        case None | str() | int():
            return value
        case float():
            return None if math.isnan(value) else float(value)
        case Mapping():
            return {str(name): _convert_value(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(_convert_value, value))
        case bytes():
            return value.decode(errors="replace")
    return _convert_value(value.tolist()) if hasattr(value, "tolist") else str(value)


def replace_columns(table: Any, columns: Mapping[str, list[Any]], removed_names: Collection[str]) -> Any:
    """Return a copy of `table` with `columns` added or replaced, and without the others of `removed_names`."""
    removed_names = set(removed_names) - columns.keys()
    if _is_instance(table, "pandas", "DataFrame"):
        return table.drop(columns=list(removed_names), errors="ignore").assign(**columns)
    if isinstance(table, Sequence):
        return [
            {name: value for name, value in row.items() if name not in removed_names}
            | {name: values[index] for name, values in columns.items()}
            for index, row in enumerate(table)
        ]
    from latentcode.data.parquet import infer_array

    stale_names = [name for name in table.column_names if name in removed_names or name in columns]
    is_dataset = _is_instance(table, "datasets", "Dataset")
    table = table.remove_columns(stale_names) if is_dataset else table.drop_columns(stale_names)
    for name, values in columns.items():
        table = (table.add_column if is_dataset else table.append_column)(name, infer_array(values))
    return table
