"""Restore the tuples, sets and complex numbers that JSON dropped from MBPP+'s inputs."""

from collections.abc import Callable
from typing import Any

Converter = Callable[[Any], Any]


def _keep_value(value: Any) -> Any:
    return value


def _to_list_of_tuples(value: Any) -> Any:
    return [tuple(item) for item in value]


def _to_tuple_of_tuples(value: Any) -> Any:
    return tuple(map(tuple, value))


def _to_mixed_tuple(value: Any) -> Any:
    return tuple(tuple(item) if isinstance(item, list) else item for item in value)


def _to_nested_tuples(value: Any) -> Any:
    return tuple(map(_to_nested_tuples, value)) if isinstance(value, list) else value


def _to_sets_or_empty_dicts(value: Any) -> Any:
    return [set(item) if isinstance(item, list) and item else {} for item in value]


def _to_dict_of_tuples(value: Any) -> Any:
    return {key: tuple(item) for key, item in value.items()}


# Each entry converts the arguments in order; its last conversion serves for any further ones.
_CONVERSIONS: dict[str, tuple[Converter, ...]] = {
    "2 116 132 143 222 261 273 394 399 421 424 429 470 560 579 596 616 630 726 740 744 809": (tuple,),
    "63 64 70 94 120 237 272 299 400 409 417 438 473 614 780": (_to_list_of_tuples,),
    "75 413 444 753": (_to_list_of_tuples, _keep_value),
    "250 307 405 446 617 720 763 808": (tuple, _keep_value),
    "106 750": (_keep_value, tuple, _keep_value),
    "259 401 445": (_to_tuple_of_tuples,),
    "278": (_to_mixed_tuple, _keep_value),
    "580 615 791": (_to_nested_tuples,),
    "115": (_to_sets_or_empty_dicts,),
    "124": (float, complex),
    "252": (complex,),
    "722": (_to_dict_of_tuples, _keep_value),
}
_CONVERTERS_BY_ID = {f"Mbpp/{number}": value for key, value in _CONVERSIONS.items() for number in key.split()}


def restore_types(task_id: str, inputs: list[list[Any]]) -> list[list[Any]]:
    """Return the argument lists `inputs` with the types that the task `task_id` expects."""
    if (converters := _CONVERTERS_BY_ID.get(task_id)) is None:
        return inputs
    return [[converters[min(index, len(converters) - 1)](value) for index, value in enumerate(call)] for call in inputs]
