"""Draw a value for a shape. Values are small and repeat often, because bugs show at ties and boundaries."""

import random
import re
from collections import defaultdict
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

from latentcode.differential.hints import Description
from latentcode.differential.shapes import (
    ATTRIBUTE,
    CONTENT,
    CSV,
    ELEMENT,
    FIELD,
    JSON,
    KEY,
    LENGTH,
    POSITION,
    RESULT,
    VALUE,
    Shape,
)
from latentcode.differential.strings import StringSampler
from latentcode.differential.values import Expression, Wrapped, render_value

SCALAR_KINDS = {"bool", "int", "float", "decimal", "str", "bytes", "date", "datetime", "time", "timedelta"}
_KINDS = SCALAR_KINDS | {"list", "tuple", "row", "set", "dict", "record", "object", "frame", "series", "stream"}
_KINDS |= {
    "file",
    "directory",
    "callable",
    "async_callable",
    "clock",
    "exception",
    "argv",
    "queue",
    "async_iterator",
    "coroutine",
}
_CALENDAR_BOUNDARIES = [
    datetime(*day)
    for day in [(2024, 2, 29), (2023, 12, 31), (2024, 1, 31), (2023, 2, 28), (2021, 1, 1), (2024, 3, 9), (2024, 12, 30)]
]
_FILE_NAMES = [
    "a.txt",
    "b.txt",
    "c.py",
    "D.TXT",
    ".hidden",
    "notes",
    "e.tar.gz",
    "sub/a.txt",
    "sub/deep/f.log",
    "g.csv",
]
_GRAPH_WORDS = r"graph|prerequisite|depend|neighbo|adjacen|child|cycle"
_MAX_DEPTH = 4
_MAX_MAGNITUDE = 10**7


class ValueSampler:
    """Seeded values for the shapes of one task. The values of one input are correlated."""

    def __init__(self, description: Description, rng: random.Random) -> None:
        self.description, self.rng = description, rng
        self.strings = StringSampler(description, rng)
        self._kind_weights: dict[Shape, dict[str, float]] = {}
        self._constants: dict[Shape, list[Any]] = {}
        self.start_input()

    def start_input(self) -> None:
        """Forget the previous input's values, and draw the next one's scale."""
        self._spread = self.rng.choice([3, 3, 5, 5, 10, 10, 30, 200])
        self._length = self.rng.choice([1, 2, 2, 3, 3, 4, 4, 5, 6, 8])
        self._moment = self.rng.choice(_CALENDAR_BOUNDARIES)
        self._time_unit = timedelta(seconds=self.rng.choice([1, 60, 900, 3600, 86400]))
        self._allows_negative = self.rng.random() < (0.4 if self.description.mentions("negative") else 0.12)
        self._is_mixed = self.description.mentions(r"any|None\b|falsy|hashable") and self.rng.random() < 0.15
        self._node_names: list[Any] | None = None
        self._edge_lists: list[Shape] = []
        self._kinds: dict[Shape, str] = {}
        self._drawn: dict[str, list[Any]] = defaultdict(list)

    def get_kind_weights(self, shape: Shape) -> dict[str, float]:
        """Return the kinds that `shape` may have, with weights that sharply favour the best supported."""
        if shape not in self._kind_weights:
            votes = {kind: weight for kind, weight in shape.get_kind_weights().items() if kind in _KINDS and weight > 0}
            if shape.votes["cell"]:  # a column's methods describe its cells
                votes = {kind: weight for kind, weight in votes.items() if kind in SCALAR_KINDS}
            if not votes:
                votes = dict.fromkeys(set(shape.alternatives) & _KINDS, 1.0) or {"int": 1, "str": 0.5}
            if "async_callable" in votes:
                votes.pop("callable", None)
            if "record" in votes:
                votes["frame" if votes.get("frame", 0) > 6 else "record"] += votes["record"] + votes.pop("dict", 0)
            top = max(votes.values())
            self._kind_weights[shape] = {kind: (votes[kind] / top) ** 3 for kind in sorted(votes)}
        return self._kind_weights[shape]

    def sample_value(self, shape: Shape, depth: int = 0) -> Any:
        """Return a value for `shape`, which is nested `depth` levels inside an argument."""
        rng = self.rng
        if shape.fixed_value is not None:
            return shape.fixed_value
        if shape.choices:
            return rng.choice(shape.choices)
        if shape.recursion_target and depth:
            if depth < _MAX_DEPTH - 1 and rng.random() < 0.35:
                return self.sample_value(shape.recursion_target, depth + 1)
            if not shape.examples:
                return rng.choice([0, 1, 2, 3, 1, 2, "a", "", None, False] if shape.alternatives else [1, 2, 3])
        if depth > _MAX_DEPTH:
            return rng.randint(0, 3)
        if "none" in shape.alternatives and rng.random() < 0.15:
            return None
        if (
            depth
            and not shape.votes["cell"]
            and self.description.mentions(r"None\b|null|NaN|missing")
            and rng.random() < 0.03
        ):
            return None
        if self._is_mixed and depth and not (shape.votes or shape.peers or shape.examples):
            return rng.choice([None, 0, 1, 1.0, "a", "", [1], [1], [], 1000])
        kind = self._choose_kind(shape)
        if kind not in SCALAR_KINDS:
            return self._sample_compound(shape, kind, depth + 1)
        texts = [text for text in self._drawn["str"] if len(text) > 4] if kind == "str" else []
        if texts and not self._get_constants(shape) and rng.random() < 0.3:  # a needle from an earlier haystack
            start = rng.randrange(len(text := rng.choice(texts)))
            return rng.choice([text[start : start + rng.randint(1, 3)], *text.split()[:3], *text.splitlines()[-1:]])
        if self._drawn[kind] and not (shape.examples or self._get_constants(shape)) and rng.random() < 0.15:
            return rng.choice(self._drawn[kind])
        self._drawn[kind].append(value := self._sample_scalar(shape, kind, depth))
        return value

    def sample_record(self, shape: Shape, depth: int, role: str = FIELD) -> dict[str, Any]:
        """Return a dictionary with the fields of `shape`. In a data frame, no field is absent."""
        return {
            name: self.sample_value(child, depth)
            for name, child in shape.get_children(role).items()
            if child.votes["cell"] or not child.is_optional or self.rng.random() < 0.8
        }

    def _choose_kind(self, shape: Shape) -> str:
        alternatives = sorted(set(shape.alternatives) & _KINDS)
        if alternatives and self.rng.random() < 0.25:
            return self.rng.choice(alternatives)
        if shape not in self._kinds:
            weights = self.get_kind_weights(shape)
            # Parameters that are compared with each other must get the same kind.
            shared = [self._kinds[peer] for peer in shape.peers if weights.get(self._kinds.get(peer, ""), 0) > 0.05]
            self._kinds[shape] = shared[0] if shared else self.rng.choices(list(weights), list(weights.values()))[0]
        return self._kinds[shape]

    def _get_constants(self, shape: Shape) -> list[Any]:
        if shape not in self._constants:
            self._constants[shape] = shape.get_constants()
        return self._constants[shape]

    def _sample_scalar(self, shape: Shape, kind: str, depth: int) -> Any:
        rng = self.rng
        match kind:
            case "bool":
                return rng.random() < 0.5
            case "int":
                return round(self._sample_number(shape))
            case "float":
                fraction = rng.choice([0, 0, 0.5, 0.5, 0.25, 0.1, 0.99, 0.125, 0.335])
                is_rate = shape.examples and all(isinstance(x, float) and 0 <= x < 1 for x in shape.examples)
                is_rate = is_rate or (not shape.examples and any("rate" in name for name in shape.names[:3]))
                return float(fraction if is_rate else round(self._sample_number(shape) + fraction, 4))
            case "decimal":
                return Decimal(
                    f"{round(self._sample_number(shape))}.{rng.choice(['00', '50', '25', '05', '99', '01'])}"
                )
            case "str":
                return self.strings.sample_string(shape, depth == 0, self._spread, self._sample_moment(shape))
            case "bytes":
                return bytes(rng.choices(b"ab\n\x00\xff", k=self._length))
            case "date":
                return self._sample_moment(shape, timedelta(days=1)).date()
            case "datetime":
                moment = self._sample_moment(shape)
                is_aware = self.description.mentions(r"aware|time ?zone|UTC") and self._length % 4
                return moment.replace(tzinfo=rng.choice([UTC, timezone(timedelta(hours=5))])) if is_aware else moment
            case "time":
                return time(rng.choice([0, 6, 9, 12, 17, 22, 23]), rng.choice([0, 0, 0, 30]))
        return self._time_unit * rng.randint(0, self._spread)

    def _sample_number(self, shape: Shape) -> float:
        rng, choice = self.rng, self.rng.random()
        examples = [x for x in shape.examples if type(x) in (int, float) and abs(x) < _MAX_MAGNITUDE]
        constants = [x for x in self._get_constants(shape) if type(x) in (int, float) and abs(x) < _MAX_MAGNITUDE]
        constants = [x for x in constants if x >= 0] + self.description.numbers[:12] * (not examples)
        number: float
        if examples and choice < 0.25:
            return rng.choice(examples) + rng.choice([0, 0, 1])
        if examples and choice < 0.55 and self._spread > 3:
            return rng.randint(
                int(min(examples)), int(max(examples)) * rng.choice([1, 1, 2]) if max(examples) > 0 else 0
            )
        if constants and choice > 0.8:
            number = max(0, rng.choice(constants) * rng.choice([1, 1, 1, 2]) + rng.choice([-1, 0, 0, 1]))
        elif self._spread > 100 and choice > 0.6:
            number = rng.choice([100, 250, 999, 1000, 1005, 12345])
        else:
            number = 0 if rng.random() < 0.08 else rng.randint(1, self._spread)
        is_signed = self._allows_negative or (examples and min(examples) < 0)
        return -number if is_signed and rng.random() < 0.35 else number

    def _sample_moment(self, shape: Shape, unit: timedelta | None = None) -> datetime:
        rng, moment = self.rng, self._moment
        if (examples := [x for x in shape.examples if isinstance(x, date)]) and rng.random() < 0.3:
            moment = datetime.fromisoformat(rng.choice(examples).isoformat()).replace(tzinfo=None)
        days = rng.choice([0, 0, 0, 1, 30, 365, -365, 1461] if self._spread > 5 else [0])
        offset = timedelta(days=days) + (unit or self._time_unit) * rng.randint(-1, min(self._spread, 40))
        return moment + offset if 2 < moment.year < 9990 else moment

    def _sample_length(self, shape: Shape) -> int:
        choice = self.rng.random()
        limits = shape.children[LENGTH].get_constants() if LENGTH in shape.children else []
        lengths = {len(example) for example in shape.examples if hasattr(example, "__len__")}
        if len(shape.examples) > 1 and len(lengths) == 1 and choice < 0.7:
            return min(*lengths, 30)
        if (limits := [limit for limit in limits if type(limit) is int and 0 < limit < 20]) and choice > 0.85:
            return self.rng.choice(limits) + self.rng.randint(0, 1)
        return 0 if choice < 0.04 else self._length if choice < 0.7 else self.rng.randint(1, 5)

    def _sample_compound(self, shape: Shape, kind: str, depth: int) -> Any:
        rng = self.rng
        length = min(self._sample_length(shape), 30 if depth == 1 else 4)
        positions = shape.get_children(POSITION)
        if self._node_names is not None and shape in self._edge_lists and not get_element_shape(shape).children:
            return rng.sample(self._node_names, rng.randint(0, min(3, len(self._node_names))))
        match kind:
            case "row" if positions:
                cells = [
                    positions.get(index) or shape.get_child(ELEMENT) for index in range(max(2, max(positions) + 1))
                ]
                row = [self.sample_value(cell, depth) for cell in cells]
                if len(row) == 2 and type(row[0]) is type(row[1]) and isinstance(row[0], int | date):
                    row = sorted(row) if rng.random() < 0.8 else row
                return tuple(row)
            case "list" | "tuple" | "row" | "set" | "series" | "queue" | "async_iterator":
                items = [self.sample_value(get_element_shape(shape), depth) for _ in range(length)]
                if len({type(item) for item in items}) == 1 and isinstance(items[0], int | float | str | date):
                    is_sorted = rng.random() < (0.6 if self.description.mentions("sorted|ascending") else 0.1)
                    items = sorted(items) if is_sorted else items
                if kind == "set":
                    return {item for item in items if is_hashable(item)}
                if kind == "list":
                    is_lazy = (
                        depth == 1 and self.description.mentions("iterable|iterator|generator") and rng.random() < 0.2
                    )
                    return Wrapped("iterator", items) if is_lazy and LENGTH not in shape.children else items
                items += [None] * (kind == "queue" and self.description.mentions("sentinel"))
                return tuple(items) if kind in ("tuple", "row") else Wrapped(kind, items)
            case "dict":
                keys = [self.sample_value(shape.get_child(KEY), depth) for _ in range(length)]
                keys = [key for key in keys if is_hashable(key) and key is not None]
                if keys and self.description.mentions(_GRAPH_WORDS) and (edges := _find_edge_lists(shape)):
                    return self._sample_graph(shape.get_child(VALUE), edges, list(dict.fromkeys(keys)), depth)
                return {key: self.sample_value(shape.get_child(VALUE), depth) for key in keys}
            case "record":
                return self.sample_record(shape, depth)
            case "object":
                return Wrapped(kind, self.sample_record(shape, depth, ATTRIBUTE))
            case "frame":
                self._spread = min(self._spread, 5)
                rows = [self.sample_record(shape, depth) for _ in range(length + 3)]
                return Wrapped(
                    "indexed_frame" if self.description.mentions("index") and rng.random() < 0.3 else kind, rows
                )
            case "callable" | "async_callable":
                return self._sample_callback(shape, kind == "async_callable")
            case "coroutine":
                return Expression(f"{self._sample_callback(shape, True).source}({rng.randrange(9)})")
            case "clock":
                return Expression("read_clock")
            case "exception":
                return Expression(rng.choice(["(ValueError,)", "(KeyError, ValueError)", "(LookupError,)"]))
            case "argv":
                return self._sample_command_line(shape)
        return self._sample_file(shape, kind)

    def _sample_graph(self, value: Shape, edges: list[Shape], nodes: list[Any], depth: int) -> dict[Any, Any]:
        """Return adjacency lists over `nodes`. Most graphs are acyclic: an edge goes to an earlier node."""
        is_acyclic = self.rng.random() < 0.7 or self.description.mentions("acyclic|(no|without) cycles")
        graph = {}
        for index, node in enumerate(nodes):
            self._node_names = nodes[:index] if is_acyclic else nodes
            self._edge_lists = edges
            graph[node] = self.sample_value(value, depth)
        self._node_names = None
        return dict(self.rng.sample(list(graph.items()), len(graph)))

    def _sample_callback(self, shape: Shape, is_async: bool) -> Expression:
        rng, result = self.rng, shape.get_child(RESULT)
        outcomes = [render_value(self.sample_value(result, 1)) for _ in range(3)]
        if not result.votes and rng.random() < 0.5:
            outcomes[rng.randrange(3)] = rng.choice(["None", "0", "False"])
        if rng.random() < (0.6 if self.description.mentions(r"raise|exception|fail|error|retr") else 0.05):
            for _ in range(rng.randint(1, 3)):
                outcomes.insert(rng.randint(0, 1), rng.choice(["ValueError", "ValueError", "KeyError"]))
        is_scripted = self.description.mentions(r"retr|attempt|again|poll|until") and rng.random() < 0.7
        factory = "make_async_callback" if is_async else "make_callback"
        return Expression(f"{factory}([{', '.join(outcomes)}]{', in_turn=True' * is_scripted})")

    def _sample_file(self, shape: Shape, kind: str) -> Wrapped:
        rng = self.rng
        if kind == "directory":
            suffixes = [text for text in self.description.strings if text.startswith(".") and text[1:].isalnum()]
            shown = re.findall(r"\b[\w-]+\.[a-z]{2,4}\b", self.description.head)[:4]
            varied = [self.strings.mutate_string(shape, name).strip() for name in shown * 3]
            names = [*_FILE_NAMES, *shown, *varied, *(f"{stem}{suffix}" for suffix in suffixes for stem in "hi")]
            names = rng.sample([name for name in names if name.strip(".")], self._length)
            file = Wrapped(kind, {name: rng.choice(["", "x", "x", "one\ntwo\n"]) for name in names})
        else:
            file = Wrapped(kind, self._sample_content(shape if kind == "stream" else shape.get_child(CONTENT)))
        return Wrapped("path", file) if shape.votes["path"] and not shape.votes["str"] and kind != "stream" else file

    def _sample_content(self, content: Shape) -> Any:
        if JSON in content.children:
            return Wrapped("json", self.sample_value(content.children[JSON].vote(dict=0.1), 1))
        if CSV in content.children:
            return Wrapped("csv", [self.sample_value(content.children[CSV].get_child(ELEMENT), 1) for _ in range(4)])
        line = content.children.get(ELEMENT) or content.get_children("part").get("\n", Shape()).get_child(ELEMENT)
        line.names[:] = ["line"]
        lines = [
            "" if self.rng.random() < 0.12 else self.strings.sample_string(line, True, self._spread, self._moment)
            for _ in range(self._sample_length(content))
        ]
        return "\n".join(lines) + "\n" * (bool(lines) and self.rng.random() < 0.7)

    def _sample_command_line(self, shape: Shape) -> list[Any]:
        """Each child of `shape` is an argument that the programs give to argparse."""
        words: list[Any] = []
        for name, argument in shape.get_children(FIELD).items():
            if name.startswith("-") and self.rng.random() < 0.5:
                continue
            words += [name] * name.startswith("-")
            if argument.votes["file"]:
                words.append(self._sample_file(argument, "file"))
            elif not argument.votes["bool"]:
                words.append(str(self._sample_scalar(argument, "int" if argument.votes["int"] else "str", 1)))
        return words


def _find_edge_lists(mapping: Shape) -> list[Shape]:
    return [
        shape for shape in mapping.get_child(VALUE).walk() if ELEMENT in shape.children and not shape.votes["row"] >= 3
    ]


def get_element_shape(shape: Shape) -> Shape:
    """Return the shape of a sequence's items. Programs that only index it describe the first position instead."""
    element, first = shape.get_child(ELEMENT), shape.children.get((POSITION, 0))
    return first if first and not element.examples and len(first.children) > len(element.children) else element


def is_hashable(value: Any) -> bool:
    """Return whether `value` can be a key or a set's member, both here and once it is rendered."""
    if isinstance(value, tuple):
        return all(map(is_hashable, value))
    return not isinstance(value, list | dict | set | Wrapped | Expression)
