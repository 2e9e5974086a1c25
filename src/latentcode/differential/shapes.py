"""What is known about a parameter's values: votes for its type, constants, examples, and the shapes of its parts."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

# Keys of `Shape.children`. The last four are paired with a name, an index or a separator.
ELEMENT, KEY, VALUE, LENGTH, RESULT, CONTENT, JSON, CSV = "element key value length result content json csv".split()  # noqa: SIM905
FIELD, ATTRIBUTE, POSITION, PART = "field", "attribute", "position", "part"

_KIND_BY_TYPE = {
    **{kind: kind.__name__ for kind in (bool, int, float, str, bytes, list, tuple, set, dict)},
    **{kind: kind.__name__.lower() for kind in (date, datetime, time, timedelta, Decimal)},
    type(None): "none",
}
_EXAMPLE_VOTES = 40
_PEER_WEIGHT = 0.4


@dataclass(eq=False)
class Shape:
    """One node of a parameter's inferred structure. Every candidate's code adds evidence to the same nodes."""

    votes: Counter[str] = field(default_factory=Counter)  # by kind: a type's name, "record", "frame", "file", ...
    names: list[str] = field(default_factory=list)  # of the parameters, variables and fields that hold it
    constants: list[Any] = field(default_factory=list)  # that it is compared with
    examples: list[Any] = field(default_factory=list)  # values that the task shows
    children: dict[Hashable, Shape] = field(default_factory=dict)
    peers: list[Shape] = field(default_factory=list)  # compared or combined with it, so probably of the same type
    operands: list[Shape] = field(default_factory=list)  # if it is a difference, its two sides
    patterns: list[str] = field(default_factory=list)  # regular expressions that it is matched with
    time_formats: list[str] = field(default_factory=list)
    fragments: list[str] = field(default_factory=list)  # substrings that are searched for, stripped or replaced
    alternatives: list[str] = field(default_factory=list)  # kinds that the code or a union annotation tests for
    recursion_target: Shape | None = None  # the parameter that it is passed to in a recursive call
    fixed_value: Any = None  # the only valid value, such as the name of a column
    choices: list[Any] = field(default_factory=list)  # the only valid values, if a type lists them
    is_optional: bool = False  # as a field: it may be absent

    def vote(self, **weights: float) -> Shape:
        """Add `weights` to the votes of the kinds that they name, and return this shape."""
        self.votes.update(weights)
        return self

    def get_child(self, key: Hashable) -> Shape:
        """Return the child at `key`, which is created if it is new."""
        if key not in self.children:
            is_named = isinstance(key, tuple) and key[0] in (FIELD, ATTRIBUTE)
            self.children[key] = Shape(names=[str(key[1])] if is_named else [])  # type: ignore[index]
        return self.children[key]

    def get_children(self, role: str) -> dict[Any, Shape]:
        """Return the children whose key is (`role`, label), by label."""
        return {key[1]: child for key, child in self.children.items() if isinstance(key, tuple) and key[0] == role}

    def link(self, other: Shape) -> None:
        """Record that this shape and `other` probably have the same type."""
        if other is not self and other not in self.peers:
            self.peers.append(other)
            other.peers.append(self)

    def get_kind_weights(self) -> dict[str, float]:
        """Return the votes by kind, with those of the peers at a lower weight."""
        weights = dict[str, float](self.votes)
        for peer in self.peers:
            for kind, weight in peer.votes.items():
                weights[kind] = weights.get(kind, 0) + _PEER_WEIGHT * min(weight, 6)
        return weights

    def get_constants(self) -> list[Any]:
        """Return the distinct constants of this shape and of its peers."""
        constants = (constant for shape in (self, *self.peers) for constant in shape.constants)
        return list({(type(constant), constant): constant for constant in constants}.values())

    def add_example(self, value: Any) -> None:
        """Record `value`, and recursively its parts, as an example that the task gives."""
        kind = get_value_kind(value)
        if kind is None:
            return
        self.examples.append(value)
        if kind == "none":
            self.alternatives.append(kind)
            return
        if kind == "dict" and self.get_children(FIELD).keys() & value.keys():
            kind = "record"
        elif kind == "tuple" and value and (self.get_children(POSITION) or len(set(map(type, value))) > 1):
            kind = "row"
        self.votes[kind] += _EXAMPLE_VOTES
        parts: list[tuple[Hashable, Any]]
        if kind == "record":
            parts = [((FIELD, name), item) for name, item in value.items()]
        elif kind == "dict":
            parts = [*((KEY, key) for key in value), *((VALUE, item) for item in value.values())]
        elif kind in ("list", "tuple", "set", "row"):
            items = sort_if_set(value)
            parts = [*((ELEMENT, item) for item in items), *(((POSITION, i), item) for i, item in enumerate(items))]
            parts = [(key, item) for key, item in parts if key == ELEMENT or kind == "row" or key in self.children]
        else:
            parts = []
        for key, item in parts[:100]:
            self.get_child(key).add_example(item)

    def walk(self, visited: set[Shape] | None = None) -> Iterator[Shape]:
        """Yield this shape and all that are below it, once each."""
        visited = set() if visited is None else visited
        if self not in visited:
            visited.add(self)
            yield self
            for child in list(self.children.values()):
                yield from child.walk(visited)


def get_value_kind(value: Any) -> str | None:
    """Return the kind of a plain value, or None for any other object."""
    return _KIND_BY_TYPE.get(type(value))


def sort_if_set(values: Any) -> list[Any]:
    """Return `values` as a list. A set is sorted, because its own order changes between processes."""
    return sorted(values, key=repr) if isinstance(values, set) else list(values)
