"""Small changes to a value: random ones for the search, and reductions that shrink a distinguishing input."""

from collections.abc import Iterator
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from latentcode.differential.sampling import ValueSampler, get_element_shape, is_hashable
from latentcode.differential.shapes import FIELD, KEY, POSITION, VALUE, Shape, sort_if_set
from latentcode.differential.values import Wrapped


def mutate_value(sampler: ValueSampler, shape: Shape, value: Any, depth: int = 0) -> Any:
    """Return a variation of `value`, which has the shape `shape`. `value` itself is not changed."""
    rng = sampler.rng
    if shape.fixed_value is not None or shape.choices or rng.random() < 0.15:
        return sampler.sample_value(shape, depth)
    match value:
        case bool():
            return not value
        case int() | float() | Decimal() if rng.random() < 0.6:
            changed = rng.choice([value + 1, value - 1, value + 2, value * 2, value // 2, value * 10, -value])
            return round(changed, 6) if isinstance(changed, float) else changed
        case str() if shape.children or shape.patterns or shape.fragments or shape.examples or len(value) > 3:
            return sampler.strings.mutate_string(shape, value)
        case date() if 2 < value.year < 9990:
            return value + timedelta(days=rng.choice([-1, 1, 2, 7, 30, 365]))
        case tuple() if value and shape.get_children(POSITION) and shape.votes["row"] >= shape.votes["tuple"]:
            index = rng.randrange(len(value))
            item = mutate_value(sampler, shape.get_child((POSITION, index)), value[index], depth + 1)
            return (*value[:index], item, *value[index + 1 :])
        case list() | tuple() | set() if value and not shape.votes["argv"]:
            items = _mutate_items(sampler, get_element_shape(shape), sort_if_set(value), depth + 1)
            return set(filter(is_hashable, items)) if isinstance(value, set) else type(value)(items)
        case dict() if value:
            return _mutate_mapping(sampler, shape, value, depth + 1)
        case Wrapped("frame", rows):
            index = rng.randrange(len(rows))
            row = rows[index] | (_mutate_mapping(sampler, shape, rows[index], depth + 1) if rows[index] else {})
            return Wrapped("frame", [*rows[: index + rng.randint(0, 1)], row, *rows[index + 1 :]])
        case Wrapped("file", str() as content):
            return Wrapped("file", sampler.strings.mutate_string(shape, content))
    return sampler.sample_value(shape, depth)


def _mutate_items(sampler: ValueSampler, element: Shape, items: list[Any], depth: int) -> list[Any]:
    rng = sampler.rng
    index, other = rng.randrange(len(items)), rng.randrange(len(items))
    match rng.randrange(9):
        case 0:
            del items[index]
        case 1:
            items.insert(other, items[index])
        case 2:
            items[index], items[other] = items[other], items[index]
        case 3:
            items.insert(rng.choice([0, index, len(items)]), sampler.sample_value(element, depth))
        case 4:
            items = rng.choice([items[::-1], items[: index + 1], items[index:]])
        case 5:
            items.insert(other, mutate_value(sampler, element, items[index], depth))
        case _:
            items[index] = mutate_value(sampler, element, items[index], depth)
    return items


def _mutate_mapping(sampler: ValueSampler, shape: Shape, mapping: dict[Any, Any], depth: int) -> dict[Any, Any]:
    key, choice = sampler.rng.choice(list(mapping)), sampler.rng.random()
    field = shape.children.get((FIELD, key))
    if choice < 0.2 and (field is None or field.is_optional):
        return {other: item for other, item in mapping.items() if other != key}
    if choice < 0.45 and field is None and is_hashable(added := sampler.sample_value(shape.get_child(KEY), depth)):
        return {added: mapping[key]} | mapping
    return mapping | {key: mutate_value(sampler, field or shape.get_child(VALUE), mapping[key], depth)}


def shrink_value(value: Any) -> Iterator[Any]:
    """Yield smaller values than `value`, the greatest reductions first."""
    match value:
        case _ if type(value) in (list, str) and len(value) > 1:
            half = len(value) // 2
            yield from (value[:half], value[half:])
            yield from (value[:index] + value[index + 1 :] for index in range(min(len(value), 8)))
        case int() if abs(value) > 10:
            yield from (value // 10, value // 2)
        case Wrapped("frame" | "series" | "file" | "csv" as kind, content):
            yield from (Wrapped(kind, smaller) for smaller in shrink_value(content))
