"""The abstract value of the analysis: the origins of a value, and the hazards that remain for each."""

import ast
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

Origin = tuple[str, ...]  # a source, then the attributes and calls applied to it
Taint = frozenset[tuple[Origin, str]]
CLEAN: Taint = frozenset()
UNKNOWN: Any = object()
_MAX_ORIGIN_LENGTH = 6


class TaintValue(NamedTuple):
    """What the analysis knows about a runtime value."""

    taint: Taint = CLEAN
    name: str = ""  # dotted, with imports resolved: "os.path.join", "tarfile.open()"
    constant: Any = UNKNOWN
    literals: frozenset[str] = frozenset()  # the strings and library names that it may equal or contain
    flags: frozenset[str] = frozenset()
    if_true: Taint = CLEAN  # the taint that it clears when it is a true condition
    if_false: Taint = CLEAN
    items: Mapping[Any, TaintValue] | None = None  # of a literal tuple or dictionary
    definition: ast.AST | None = None  # a function or class in this file, or an instance's class
    owner: TaintValue | None = None  # a method's receiver, or a comprehension's iterable

    def select_taint(self, hazards: Iterable[str]) -> Taint:
        """Return the entries of `taint` that have one of `hazards`."""
        return frozenset(entry for entry in self.taint if entry[1] in hazards)

    def drop_hazards(self, hazards: Iterable[str]) -> TaintValue:
        """Return a copy without the taint for `hazards`."""
        return self._replace(taint=self.taint - self.select_taint(hazards), items=None)

    def add_flags(self, *flags: str) -> TaintValue:
        """Return a copy that also has `flags`."""
        return self._replace(flags=self.flags.union(flags))

    def drop_separator(self) -> TaintValue:
        """Return this path after an operation that strips its trailing separator."""
        return self._replace(flags=self.flags - {"separator"})

    def derive_value(self, key: str) -> TaintValue:
        """Return the attribute or call result `key` of this value. A guard on the result does not clear this value."""
        if "syntax" in self.flags:
            return TaintValue(self.taint, flags=self.flags)
        flags = self.flags & {"html", "archive"}
        return TaintValue(_extend_origins(self.taint, key), literals=self.literals, flags=flags)

    def apply_guards(self, cleared: Taint) -> TaintValue:
        """Return a copy without the taint that is in `cleared`, or is derived from it."""
        if not (cleared and self.taint):
            return self
        removed = _find_cleared_taint(self.taint, cleared)
        return self._replace(taint=self.taint - removed, items=None) if removed else self

    @property
    def text(self) -> str:
        """The value if it is a constant string, else ""."""
        return self.constant if isinstance(self.constant, str) else ""

    @property
    def is_falsy(self) -> bool:
        """Whether the value is a constant that is false."""
        return self.constant is not UNKNOWN and not self.constant


EMPTY_VALUE = TaintValue()


@lru_cache(1024)
def _extend_origins(taint: Taint, key: str) -> Taint:
    return frozenset(((*origin, key)[:_MAX_ORIGIN_LENGTH], hazard) for origin, hazard in taint)


@lru_cache(1024)
def _find_cleared_taint(taint: Taint, cleared: Taint) -> Taint:
    """Return the entries of `taint` whose origin is, or is derived from, an origin in `cleared`."""
    sources = {origin[0] for origin, _ in cleared}
    return frozenset(
        (origin, hazard)
        for origin, hazard in taint
        if origin[0] in sources and any((origin[: end + 1], hazard) in cleared for end in range(len(origin)))
    )


class Call(NamedTuple):
    """A call with its evaluated receiver and arguments."""

    name: str
    method: str  # the last part of the name
    receiver: TaintValue
    args: list[TaintValue]
    keywords: dict[str, TaintValue]
    line: int

    def get_argument(self, index: int, *names: str) -> TaintValue:
        """Return the positional argument at `index`, else the first keyword among `names`, else `EMPTY_VALUE`."""
        if index < len(self.args):
            return self.args[index]
        return next((self.keywords[name] for name in names if name in self.keywords), EMPTY_VALUE)

    @property
    def inputs(self) -> list[TaintValue]:
        """The positional and keyword arguments."""
        return [*self.args, *self.keywords.values()]


def split_names(text: str) -> frozenset[str]:
    """Return the set of whitespace-separated names in `text`."""
    return frozenset(text.split())
