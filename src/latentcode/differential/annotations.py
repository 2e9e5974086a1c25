"""Read type annotations into shapes, from their syntax alone."""

import ast

from latentcode.differential.shapes import ELEMENT, KEY, POSITION, RESULT, VALUE, Shape
from latentcode.differential.usage_rules import KIND_BY_TYPE_NAME

_ANNOTATION_VOTES = 8


def get_type_kinds(node: ast.expr) -> list[str]:
    """Return the kinds that a type expression, a union or a tuple of types names."""
    match node:
        case ast.Tuple(members):
            return [kind for member in members for kind in get_type_kinds(member)]
        case ast.BinOp(left, _, right):
            return get_type_kinds(left) + get_type_kinds(right)
        case ast.Subscript(generic):
            return get_type_kinds(generic)
    kind = KIND_BY_TYPE_NAME.get(ast.unparse(node).rpartition(".")[2])
    return [kind] if kind else []


def apply_annotation(shape: Shape, annotation: ast.expr | None) -> None:
    """Add the evidence of `annotation` to `shape` and its children."""
    if annotation is None:
        return
    name, members = "", []
    if isinstance(annotation, ast.BinOp):
        name, members = "Union", [annotation.left, annotation.right]
    elif isinstance(annotation, ast.Subscript):
        name = ast.unparse(annotation.value).rpartition(".")[2]
        members = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
    if name == "Literal":
        shape.vote(str=1).constants += [member.value for member in members if isinstance(member, ast.Constant)]
    elif name in ("Union", "Optional"):
        shape.alternatives += get_type_kinds(ast.Tuple(members)) + ["none"] * (name == "Optional")
        for member in members:
            apply_annotation(shape, member)
    elif (kinds := get_type_kinds(annotation)) and kinds != ["none"]:
        kind = kinds[0]
        keys: list[object] = {"dict": [KEY, VALUE], "callable": [None, RESULT]}.get(kind, [ELEMENT])  # type: ignore[assignment]
        if kind == "tuple" and members and not isinstance(members[-1], ast.Constant):
            kind, keys = "row", [(POSITION, index) for index in range(len(members))]
        shape.vote(**{kind: _ANNOTATION_VOTES})
        for key, member in zip(keys, members, strict=False):
            if key:
                apply_annotation(shape.get_child(key), member)
