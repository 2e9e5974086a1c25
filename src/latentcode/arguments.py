"""Report an argument of the wrong type to a public function as an `InputError` that names the parameter.

Arguments are compared with their annotations only after a call has failed, so a call that works, with any duck-typed
value, is neither refused nor slowed. One mistake is checked before the call, because it would not fail: a string
instead of a list, which would be iterated by character.
"""

import inspect
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache, wraps
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from latentcode.errors import ArgumentTypeError, LatentcodeError

_COLLECTIONS = (list, tuple, set, frozenset, Sequence, Collection, Iterable)
_ACCEPTED_TYPES: dict[type, type] = {int: numbers.Integral, float: numbers.Real}
_TYPE_MISMATCH_ERRORS = (TypeError, AttributeError, LookupError, ValueError)
_TYPE_NAMES = {NoneType: "None", os.PathLike: "a path"}


def add_argument_checks(export: Any, package_name: str) -> Any:
    """Return the function `export` wrapped, or the class `export` with its constructor and public methods wrapped."""
    if inspect.isfunction(export):
        wrapper = _wrap_function(export)
        wrapper.__module__ = package_name  # where pickle finds the wrapper
        return wrapper
    if inspect.isclass(export):
        for name, member in list(vars(export).items()):
            # A plain record's constructor cannot fail. Its fields are checked when it is passed to a function.
            is_constructor = name == "__init__" and (not is_dataclass(export) or hasattr(export, "__post_init__"))
            if name.startswith("_") and not is_constructor:
                continue
            if isinstance(member, classmethod | staticmethod):
                setattr(export, name, type(member)(_wrap_function(member.__func__)))
            elif inspect.isfunction(member) and not inspect.iscoroutinefunction(member):
                setattr(export, name, _wrap_function(member))
    return export


def _wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call_checked(*args: Any, **kwargs: Any) -> Any:
        for name, value, annotation in _bind_arguments(function, args, kwargs):
            if isinstance(value, str) and any(_get_class(item) in _COLLECTIONS for item in _split_union(annotation)):
                _check_argument(function, name, value, annotation)
        try:
            return function(*args, **kwargs)
        except _TYPE_MISMATCH_ERRORS as error:
            # A nested public call may have refused the value, but the caller knows only this function's parameters.
            if isinstance(error, LatentcodeError) and not isinstance(error, ArgumentTypeError):
                raise
            for name, value, annotation in _bind_arguments(function, args, kwargs):
                _check_argument(function, name, value, annotation)
            raise

    return call_checked


@cache
def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        from annotationlib import Format
    except ModuleNotFoundError:  # the engine also runs on Python 3.12
        return inspect.signature(function)
    # Some annotations name types that are imported only for the type checker.
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _bind_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the parameter name, value and annotation of each annotated argument."""
    parameters = _get_signature(function).parameters
    pairs: list[tuple[inspect.Parameter, Any]] = []
    for index, parameter in enumerate(parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            pairs += [(parameter, value) for value in args[index:]]
        elif parameter.name in kwargs:
            pairs.append((parameter, kwargs[parameter.name]))
        elif index < len(args) and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            pairs.append((parameter, args[index]))
    for parameter, value in pairs:
        if parameter.annotation is not parameter.empty:
            yield parameter.name, value, parameter.annotation


def _check_argument(function: Callable[..., Any], name: str, value: Any, annotation: Any) -> None:
    if mismatch := _find_mismatch(name, value, annotation):
        raise ArgumentTypeError(f"{function.__qualname__.removesuffix('.__init__')}(): {mismatch}.")


def _find_mismatch(name: str, value: Any, annotation: Any) -> str | None:
    """Describe the first part of `value` that contradicts `annotation`. An unresolved annotation accepts any value."""
    options = _split_union(annotation)
    matching = next((option for option in options if _is_instance(value, _get_class(option))), None)
    if matching is None:
        expected = " or ".join(dict.fromkeys(map(_describe_type, options)))
        return f"{name} must be {expected}, got {type(value).__name__} {reprlib.repr(value)}"
    parts: Iterable[tuple[str, Any, Any]] = ()
    if (item_type := _get_item_type(matching)) and isinstance(value, Collection):
        parts = ((f"{name}[{index}]", item, item_type) for index, item in enumerate(value))
    elif is_dataclass(value) and type(value).__module__.startswith("latentcode.data."):  # records that users build
        parts = ((f"{name}.{field.name}", getattr(value, field.name), field.type) for field in fields(value))
    return next(filter(None, (_find_mismatch(*part) for part in parts)), None)


def _is_instance(value: Any, expected: Any) -> bool:
    if expected is Any or not isinstance(expected, type):
        return True
    if expected in _COLLECTIONS:
        container = Iterable if expected is Iterable else Collection
        return isinstance(value, container) and not isinstance(value, str | bytes | Mapping)
    if getattr(expected, "_is_protocol", False):
        return all(hasattr(type(value), name) for name, item in vars(expected).items() if _is_method(name, item))
    return isinstance(value, _ACCEPTED_TYPES.get(expected, expected))


def _is_method(name: str, member: Any) -> bool:
    return inspect.isfunction(member) and not name.startswith("_")


def _describe_type(annotation: Any) -> str:
    expected = _get_class(annotation)
    if expected not in _COLLECTIONS:
        return _TYPE_NAMES.get(expected) or getattr(expected, "__name__", str(expected))
    item_type = _get_item_type(annotation)
    return f"a list of {' or '.join(map(_describe_type, _split_union(item_type)))}" if item_type else "a list"


def _get_item_type(annotation: Any) -> Any:
    type_arguments = [argument for argument in get_args(annotation) if argument is not Ellipsis]
    return type_arguments[0] if _get_class(annotation) in _COLLECTIONS and len(type_arguments) == 1 else None


def _get_class(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def _split_union(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
