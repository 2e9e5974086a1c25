"""Create `TaintValue`s, and combine them in expressions and after branches."""

from collections.abc import Iterable
from typing import Any

from latentcode.security.hazards import SOURCE_HAZARDS
from latentcode.security.taint_values import CLEAN, UNKNOWN, TaintValue

_MAX_TAINT_COUNT, _MAX_LITERAL_COUNT = 220, 200


def create_source(*origin: str, hazards: Iterable[str] = SOURCE_HAZARDS) -> TaintValue:
    """Return an untrusted value from `origin` that has `hazards`."""
    return TaintValue(frozenset((origin, hazard) for hazard in hazards))


def create_literal(constant: Any) -> TaintValue:
    """Return the value of the literal `constant`. Bytes are treated as a string."""
    if isinstance(constant, bytes):
        constant = constant.decode("latin-1")
    if isinstance(constant, str):
        flags = frozenset({"separator"} if constant.endswith(("/", "\\")) else ())
        return TaintValue(constant=constant, literals=frozenset({constant}), flags=flags)
    return TaintValue(constant=constant, flags=frozenset({"disabled"} if constant == 0 else ()))


def merge_values(values: Iterable[TaintValue]) -> TaintValue:
    """Return a value that is computed from all `values`, with the union of their taint and literals."""
    taint, literals, flags = CLEAN, frozenset[str](), frozenset[str]()
    for value in values:
        taint, flags = taint | value.taint if taint else value.taint, flags | value.flags
        if len(literals) < _MAX_LITERAL_COUNT:
            literals |= value.literals
        if len(taint) > _MAX_TAINT_COUNT:  # merge the origins, so that the time stays linear in the file length
            taint = frozenset((("request" if origin[0] == "request" else "many",), hazard) for origin, hazard in taint)
    return TaintValue(taint, literals=literals, flags=flags & {"html", "archive", "path"})


def join_values(first: TaintValue, second: TaintValue, depth: int = 2) -> TaintValue:
    """Return the value that is `first` or `second` after a branch. Known elements are joined to `depth` levels."""
    if first is second:
        return first
    if first.constant is None or second.constant is None:  # None is a placeholder, so the other value decides
        other = second if first.constant is None else first
        return other._replace(constant=None if other.constant is None else UNKNOWN, if_false=CLEAN)
    sides, flags = (first, second), first.flags | second.flags
    for guarantee in flags & {"resolved", "json", "escaping", "no builtins"}:
        if any(guarantee not in side.flags and (side.taint or guarantee != "resolved") for side in sides):
            flags -= {guarantee}
    items = None
    if first.items and second.items and depth:
        items = dict(first.items)
        for key, item in second.items.items():
            items[key] = join_values(items.get(key, item), item, depth - 1)
    merged = merge_values(sides)
    constant = first.constant if first.constant == second.constant else UNKNOWN
    if_true = second.if_true if first.is_falsy else first.if_true if second.is_falsy else first.if_true & second.if_true
    if_false = frozenset.intersection(*[side.if_false for side in sides if side.constant is not True] or [CLEAN])
    name = first.name or second.name
    definition, owner = first.definition or second.definition, first.owner or second.owner
    return TaintValue(merged.taint, name, constant, merged.literals, flags, if_true, if_false, items, definition, owner)
