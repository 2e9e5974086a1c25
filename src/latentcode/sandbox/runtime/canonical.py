"""Canonical text for a value: equal for values that a test would call equal, without calling their `__eq__`."""

import math
import types
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from pathlib import PurePath
from typing import Any

_MAX_ITEMS, _MAX_DEPTH, _MAX_CHARACTERS = 2000, 12, 240
_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()), range, deque)


def describe_value(value: Any, attributes: tuple[str, ...] = (), depth: int = 0) -> str:
    """Return canonical text for `value`. Of an object of the program's own class, only `attributes` are read."""
    kind = type(value)
    if value is None or kind is str or kind is bool or kind is bytes:
        return repr(value)
    if kind is int:
        return str(value) if value.bit_length() < 4000 else f"<int {value % (2**61 - 1)}>"
    if isinstance(value, (float, Decimal, Fraction)):
        return _describe_number(value)
    if depth > _MAX_DEPTH:
        return "..."

    def describe_items(items: Any) -> list[str]:
        return [describe_value(item, attributes, depth + 1) for item in islice(items, _MAX_ITEMS)]

    if isinstance(value, (list, *_VIEWS)):
        return f"[{', '.join(describe_items(value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(describe_items(value))}{',' * (len(value) == 1)})"
    if isinstance(value, Mapping):
        pairs = map("{}: {}".format, describe_items(value.keys()), describe_items(value.values()))
        return f"{{{', '.join(sorted(pairs))}}}"
    if isinstance(value, (set, frozenset)):
        return f"{{{', '.join(sorted(describe_items(value)))}}}" if value else "set()"
    return _describe_object(value, attributes, depth + 1)


def shorten_text(text: str) -> str:
    """Return `text`, or its start and a checksum if it is long."""
    if len(text) <= _MAX_CHARACTERS:
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()  # JSON has no surrogates
    checksum = zlib.crc32(text.encode(errors="surrogatepass"))
    return f"{shorten_text(text[: _MAX_CHARACTERS - 40])}... <{len(text)} characters, {checksum:x}>"


def is_close(actual: Any, expected: Any) -> bool:
    """Return whether `actual` equals `expected`, whose floats may have been rounded when they were written down."""
    if isinstance(expected, float) and isinstance(actual, (int, float, Decimal, Fraction)):
        digits = len(repr(expected).partition(".")[2])
        return math.isclose(actual, expected, rel_tol=1e-6, abs_tol=0.5 * 10**-digits if digits > 2 else 1e-9)
    if isinstance(expected, (list, tuple)) and isinstance(actual, type(expected)):
        return len(actual) == len(expected) and all(map(is_close, actual, expected))
    if isinstance(expected, dict) and isinstance(actual, dict):
        return actual.keys() == expected.keys() and all(is_close(actual[key], expected[key]) for key in expected)
    if isinstance(expected, int) and isinstance(actual, int):  # True equals 1
        return int.__eq__(actual, expected)
    return describe_value(actual) == describe_value(expected)


def _describe_number(number: Any) -> str:
    try:
        rounded = float(f"{float(number):.10g}") if abs(number) > 1e-12 else 0.0
        return str(int(number)) if number == int(number) else str(int(rounded)) if rounded % 1 == 0 else repr(rounded)
    except (ArithmeticError, ValueError):
        return f"float('{number}')".lower()


def _describe_object(value: Any, attributes: tuple[str, ...], depth: int) -> str:
    name, library = type(value).__name__, type(value).__module__.partition(".")[0]
    if library == "pandas" and name in ("NAType", "NaTType"):
        return "float('nan')"
    if library == "pandas" and name in ("DataFrame", "Series"):
        labels = {"columns": list(value.columns)} if name == "DataFrame" else {}
        parts = {**labels, "index": value.index.tolist(), "data": value.to_numpy(object).tolist()}
        return f"pd.{name}(**{describe_value(parts, attributes, depth)})"
    if library in ("numpy", "pandas") and hasattr(value, "tolist"):
        return describe_value(value.tolist(), attributes, depth)
    if isinstance(value, datetime):
        moment = value.astimezone(timezone.utc) if value.tzinfo else value
        return f"datetime.fromisoformat('{moment.isoformat()}')"
    if isinstance(value, (date, time, timedelta, complex)):
        return repr(value).replace("datetime.", "")
    if isinstance(value, PurePath):
        return f"Path({str(value)!r})"
    for base in (int, str, bytes):
        if isinstance(value, base):
            return repr(base.__getnewargs__(value)[0])  # type: ignore[arg-type]
    if isinstance(value, BaseException):
        return f"<{name}>"
    if isinstance(value, Iterator):
        return "<iterator>"
    state = getattr(value, "__dict__", {})
    names = state if isinstance(value, types.SimpleNamespace) else [key for key in attributes if key in state]
    fields = {key: state[key] for key in names}
    return f"<object {describe_value(fields, attributes, depth)}>" if fields else "<object>"
