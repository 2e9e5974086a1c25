"""Approximate the type of an expression from astroid's inference and from annotations."""

from typing import Literal

import astroid
from astroid import nodes

TypeCategory = Literal["number", "bool", "str", "collection", "other"]

_BUILTIN_TYPES: dict[str, TypeCategory] = {
    **dict.fromkeys(("int", "float"), "number"),
    **dict.fromkeys(("list", "tuple", "set", "frozenset", "dict"), "collection"),
    "bool": "bool",
    "str": "str",
}
_RETURN_TYPES: dict[str, TypeCategory] = {
    **dict.fromkeys(("len", "int", "float", "abs", "round", "ord", "sum", "count", "index"), "number"),
    **dict.fromkeys(("sorted", "list", "tuple", "set", "dict", "split"), "collection"),
    **dict.fromkeys(("str", "chr", "bin", "join", "lower", "upper", "strip", "replace"), "str"),
}
_MAX_DEPTH = 4


def infer_type(node: nodes.NodeNG, depth: int = 0) -> TypeCategory | None:
    """Return the type category of `node`, or None if it is unknown. `depth` counts the recursive calls so far."""
    if depth > _MAX_DEPTH:
        return None
    match node:
        case nodes.AssignName() if not isinstance(node.parent, nodes.AugAssign):
            return _infer_assigned_type(node, depth + 1)
        case nodes.Name() | nodes.AssignName():
            return _get_unique_type({_infer_assigned_type(binding, depth + 1) for binding in node.lookup(node.name)[1]})
        case nodes.Call() if (name := getattr(node.func, "name", getattr(node.func, "attrname", ""))) in _RETURN_TYPES:
            return _RETURN_TYPES[name]
        case nodes.BinOp():
            operand_types = {infer_type(node.left, depth + 1), infer_type(node.right, depth + 1)}
            sequence = _get_unique_type(operand_types & {"str", "collection"})
            return sequence or ("number" if node.op in ("/", "//", "**") or "number" in operand_types else None)
        case nodes.ListComp() | nodes.SetComp() | nodes.DictComp():
            return "collection"
        case nodes.Compare():
            return "bool"
        case nodes.JoinedStr():
            return "str"
        case nodes.Subscript() if isinstance(node.slice, nodes.Slice) or infer_type(node.value, depth + 1) == "str":
            return infer_type(node.value, depth + 1)
    return _infer_with_astroid(node)


def is_constructor(call: nodes.Call) -> bool:
    """Return whether `call` instantiates a class."""
    try:
        return isinstance(next(call.func.infer()), nodes.ClassDef)
    except (astroid.AstroidError, StopIteration, RecursionError):
        return False


def _infer_assigned_type(binding: nodes.NodeNG, depth: int) -> TypeCategory | None:
    match binding.parent:
        case nodes.Arguments() as arguments if binding in (arguments.args or ()):
            annotation = arguments.annotations[arguments.args.index(binding)]
            type_name = annotation.as_string().partition("[")[0].lower() if annotation else ""
            return _BUILTIN_TYPES.get(type_name) or _infer_with_astroid(binding)
        case nodes.Assign(value=value) | nodes.AnnAssign(value=nodes.NodeNG() as value):
            return infer_type(value, depth)
        case nodes.For(iter=source) | nodes.Comprehension(iter=source):
            if source.as_string().startswith("range("):
                return "number"
            return "str" if infer_type(source, depth) == "str" else _infer_with_astroid(binding)
        case nodes.AugAssign():
            return None
    return _infer_with_astroid(binding) if isinstance(binding, nodes.AssignName) else "other"


def _infer_with_astroid(node: nodes.NodeNG) -> TypeCategory | None:
    try:
        values = [value for value in node.inferred() if value is not astroid.Uninferable]
        type_names = (value.pytype().removeprefix("builtins.") for value in values)
        return _get_unique_type({_BUILTIN_TYPES.get(name, "other") for name in type_names})
    except (astroid.AstroidError, AttributeError, RecursionError):
        return None


def _get_unique_type(categories: set[TypeCategory | None]) -> TypeCategory | None:
    categories = categories - {None}
    return categories.pop() if len(categories) == 1 else None
