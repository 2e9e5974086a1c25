"""Argument values, and the Python source that builds them in the sandbox."""

import ast
import csv
import io
import json
import math
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from latentcode.differential.shapes import sort_if_set


@dataclass(frozen=True)
class Expression:
    """A value that only source can describe, such as a callback."""

    source: str


@dataclass(frozen=True)
class Wrapped:
    """Plain data in `content`, and the kind of object that is built from it."""

    kind: str  # a key of `_TEMPLATES`, or "json" or "csv" for text in that format
    content: Any


_TEMPLATES = {
    "file": "write_file({})",
    "directory": "make_directory({})",
    "path": "Path({})",
    "stream": "io.StringIO({})",
    "iterator": "iter({})",
    "async_iterator": "iterate_async({})",
    "queue": "make_queue({})",
    "object": "SimpleNamespace(**{})",
    "frame": "pd.DataFrame({})",
    "indexed_frame": "pd.DataFrame({}).iloc[::-1]",
    "series": "pd.Series({})",
    "timestamps": "pd.to_datetime({})",
}
_MAX_DECIMAL = 10**20
_CONSTRUCTORS: dict[str, Any] = {kind.__name__: kind for kind in (date, datetime, time, timedelta, Decimal)}


def render_value(value: Any) -> str:
    """Return an expression that evaluates to `value` beside the sandbox's input fixtures."""
    match value:
        case Expression(source):
            return source
        case Wrapped("json", content):
            return repr(json.dumps(content, default=str, skipkeys=True))
        case Wrapped("csv", rows):
            return repr(_format_csv(rows))
        case Wrapped("frame" | "indexed_frame" as kind, rows):
            return _TEMPLATES[kind].format(render_value(_convert_to_columns(rows)))
        case Wrapped(kind, content):
            return _TEMPLATES[kind].format(render_value(content))
        case list():
            return f"[{', '.join(map(render_value, value))}]"
        case tuple():
            return f"({', '.join(map(render_value, value))}{',' * (len(value) == 1)})"
        case set() if value:
            return f"{{{', '.join(map(render_value, sort_if_set(value)))}}}"
        case dict():
            return f"{{{', '.join(f'{render_value(key)}: {render_value(item)}' for key, item in value.items())}}}"
        case float() if not math.isfinite(value):
            return f"float('{value}')"
        case str():
            return repr(value)
    return repr(value).replace("datetime.", "")


def evaluate_literal(node: ast.expr | None, variables: dict[str, Any]) -> Any:
    """Return the value of a literal, which may hold dates, decimals and the names in `variables`.

    Raises:
        ValueError: If `node` is anything else. No code is run.
    """
    try:
        match node:
            case ast.Name(name):
                return variables[name]
            case ast.List(items) | ast.Tuple(items):
                values = [evaluate_literal(item, variables) for item in items]
                return values if isinstance(node, ast.List) else tuple(values)
            case ast.Dict(keys, items):
                return {
                    evaluate_literal(k, variables): evaluate_literal(v, variables)
                    for k, v in zip(keys, items, strict=True)
                }
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments, keywords) if name in _CONSTRUCTORS:
                options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                value = _CONSTRUCTORS[name](*map(ast.literal_eval, arguments), **options)
                if isinstance(value, Decimal) and not (value.is_finite() and abs(value) < _MAX_DECIMAL):
                    raise ValueError("comparing or dividing this decimal raises")
                return value
        return ast.literal_eval(node or ast.Pass())
    except (KeyError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError("not a literal") from error


def _convert_to_columns(rows: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    return {
        name: Wrapped("timestamps", [cell and str(cell) for cell in cells])
        if any(hasattr(cell, "year") for cell in cells)
        else cells
        for name, cells in columns.items()
    }


def _format_csv(rows: list[Any]) -> str:
    text = io.StringIO()
    header = list(dict.fromkeys(name for row in rows if isinstance(row, dict) for name in row))
    lines = [header] * bool(header) + [
        [row.get(name) for name in header] if isinstance(row, dict) else row if isinstance(row, list | tuple) else [row]
        for row in rows
    ]
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()
