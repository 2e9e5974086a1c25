"""How far a generated input is from the task's domain, as its examples and its wording describe that domain."""

from collections.abc import Iterator
from decimal import Decimal
from itertools import combinations
from typing import Any

from latentcode.differential.sampling import ValueSampler, get_element_shape
from latentcode.differential.scenarios import Call, Scenario, find_range_parameters
from latentcode.differential.shapes import FIELD, KEY, LENGTH, POSITION, VALUE, Shape, get_value_kind, sort_if_set
from latentcode.differential.values import Wrapped

# An unusual value is one that the task neither shows nor mentions. An excluded one contradicts the task.
_UNUSUAL, _EXCLUDED = 1.0, 3.0
_COMPATIBLE_KINDS = {"tuple": ("row", "list"), "dict": ("record",), "int": ("float",), "str": ("file", "directory")}


class Domain:
    """Scores the inputs of one task."""

    def __init__(self, sampler: ValueSampler) -> None:
        self._sampler, self._mentions = sampler, sampler.description.mentions
        self._character_classes: dict[Shape, set[str]] = {}

    def measure_distance(self, scenario: Scenario) -> float:
        """Return 0 for an ordinary input, about 1 for each kind of unusual value, and 3 or more if it is excluded."""
        violations = dict(violation for call in scenario for violation in self._check_call(call))
        return sum(violations.values())

    def _check_call(self, call: Call) -> Iterator[tuple[str, float]]:
        for parameter, value in call.arguments.items():
            yield from self._check_value(parameter.shape, value)
        if any(call.arguments[low] > call.arguments[high] for low, high in find_range_parameters(call)):
            yield "reversed range", 0 if self._mentions("before|after|reversed|backwards|wrap") else _EXCLUDED
        sequences = [item for item in call.arguments.items() if isinstance(item[1], list | tuple | str)]
        for (first, left), (second, right) in combinations(sequences, 2):
            if len(left) != len(right) and self._are_parallel(first.shape, second.shape):
                yield "unequal lengths", _EXCLUDED

    def _are_parallel(self, first: Shape, second: Shape) -> bool:
        if self._mentions("(different|unequal) (length|size)|shorter|longer"):
            return False
        pairs = list(zip(first.examples, second.examples, strict=False))
        if pairs:
            return all(hasattr(a, "__len__") and hasattr(b, "__len__") and len(a) == len(b) for a, b in pairs)
        return LENGTH in first.children and second.children.get(LENGTH) in first.children[LENGTH].peers

    def _check_value(self, shape: Shape, value: Any) -> Iterator[tuple[str, float]]:
        if shape.choices and value not in shape.choices:
            yield "choice", _EXCLUDED
        if shape.choices or shape.fixed_value is not None or not (shape.votes or shape.peers or shape.alternatives):
            return
        kind, weights = get_value_kind(value), self._sampler.get_kind_weights(shape)
        if kind and kind not in shape.alternatives and not shape.recursion_target:
            support = max(weights.get(name, 0) for name in (kind, *_COMPATIBLE_KINDS.get(kind, ())))
            if kind == "none":
                yield "none", _UNUSUAL if self._mentions(r"None\b|null|NaN|missing") else _EXCLUDED
            elif support < 0.5:
                yield "type", _UNUSUAL if support > 0.1 else _EXCLUDED
        match value:
            case bool():
                pass
            case int() | float() | Decimal():
                yield from self._check_number(shape, value)
            case str() | list() | tuple() | set() | dict() if not value:
                if value not in shape.examples:
                    is_excluded = self._mentions(r"non-?empty|not empty|at least one|never be empty")
                    yield "empty", _EXCLUDED if is_excluded else 0 if self._mentions("empty|blank") else _UNUSUAL
            case str():
                yield from self._check_string(shape, value)
            case list() | tuple() | set():
                yield from self._check_sequence(shape, value)
            case dict():
                for key, item in value.items():
                    if (FIELD, key) not in shape.children:
                        yield from self._check_value(shape.get_child(KEY), key)
                    yield from self._check_value(shape.children.get((FIELD, key)) or shape.get_child(VALUE), item)
            case Wrapped("frame", rows):
                for name, cell in (item for row in rows for item in row.items()):
                    yield from self._check_value(shape.children.get((FIELD, name)) or shape.get_child(VALUE), cell)

    def _check_number(self, shape: Shape, value: float | Decimal) -> Iterator[tuple[str, float]]:
        examples = [example for example in shape.examples if isinstance(example, int | float | Decimal)]
        if value > 0 or (examples and min(examples) <= value) or (value < 0 and min(examples, default=0) < 0):
            if len(examples) > 3 and set(examples) <= {0, 1} and value not in (0, 1):
                yield "not binary", _EXCLUDED
        elif self._mentions(r"positive (int|num|float|whole)|natural num|1-based|(from|at least) 1\b"):
            yield "not positive", _EXCLUDED if not self._mentions(r"(?<!non-)negative|zero|ValueError") else 0
        elif value == 0:
            yield "zero", 0 if self._mentions(r"zero|0\b|non-?negative|falsy") else _UNUSUAL / 2
        elif self._mentions("non-?negative"):
            yield "negative", _EXCLUDED
        else:
            yield "negative", 0 if self._mentions("negative|below zero|ValueError") else 1.5 * _UNUSUAL

    def _check_string(self, shape: Shape, value: str) -> Iterator[tuple[str, float]]:
        if shape not in self._character_classes:
            examples = [example for example in shape.examples if isinstance(example, str)]
            sources = examples + self._sampler.description.strings if examples else []
            self._character_classes[shape] = set(map(_classify_character, "".join(sources)))
        known = self._character_classes[shape]
        if value in shape.examples:
            return
        if known and (unknown := set(map(_classify_character, value)) - known):
            is_case = unknown <= {"a", "A"} and self._mentions(r"case|upper|lower|capital")
            yield "characters", 0 if is_case else _UNUSUAL
        if value != value.strip() and not self._mentions(r"whitespace|space|strip|trim|newline|blank"):
            yield "padding", _UNUSUAL

    def _check_sequence(self, shape: Shape, value: Any) -> Iterator[tuple[str, float]]:
        items, positions = sort_if_set(value), shape.get_children(POSITION)
        is_row = isinstance(value, tuple) and shape.votes["row"] >= max(shape.votes["tuple"], 1)
        for index, item in enumerate(items):
            yield from self._check_value((is_row and positions.get(index)) or get_element_shape(shape), item)
        examples = [example for example in shape.examples if isinstance(example, list | tuple)]
        if len(examples) > 1 and len(set(map(len, examples))) == 1 and len(items) != len(examples[0]):
            yield "length", _UNUSUAL * (2 if len(examples) > 3 else 1)
        if all(isinstance(item, list) for item in items) and len(set(map(len, items))) > 1:
            yield "ragged", _EXCLUDED if self._mentions("matrix|grid|board") else 0
        if is_row and len(items) == 2 and not _is_sorted(items) and self._mentions(r"start|interval|range"):
            yield "reversed range", _EXCLUDED * all(map(_is_sorted, examples))
        elif not _is_sorted(items) and all(map(_is_sorted, examples)):
            is_required = self._mentions(r"(a|two|is|are|given|already) sorted|sorted (list|array|input)")
            yield "unsorted", _EXCLUDED if is_required and (examples or not self._mentions("return")) else 0
        has_duplicates = len(set(map(repr, items))) < len(items)
        if has_duplicates and all(len(set(map(repr, example))) == len(example) for example in examples):
            is_required = self._mentions(
                r"(of|are|with|all) (unique|distinct)|no duplicate|will not (contain|have) dup"
            )
            yield "duplicates", _EXCLUDED if is_required and not is_row else 0


def _is_sorted(items: Any) -> bool:
    """Items that cannot be compared count as sorted, as their order says nothing."""
    try:
        return list(items) == sorted(items)
    except TypeError:
        return True


def _classify_character(character: str) -> str:
    return "0" if character.isdigit() else "a" if character.islower() else "A" if character.isupper() else character
