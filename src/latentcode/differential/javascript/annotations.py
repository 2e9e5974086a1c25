"""Read TypeScript's type annotations into the shapes of an interface."""

from collections.abc import Sequence

from tree_sitter import Node

from latentcode.differential.interface import Interface
from latentcode.differential.javascript.outline import get_parameter_name, list_parameter_nodes
from latentcode.differential.shapes import ELEMENT, FIELD, KEY, POSITION, VALUE, Shape
from latentcode.languages.treesitter.grammars import GRAMMARS, get_text, parse_code, walk_tree
from latentcode.languages.treesitter.syntax import find_definitions

_ANNOTATION_VOTES, _MAX_DEPTH = 30, 6
_KINDS = {"string": "str", "boolean": "bool", "Date": "datetime", "Record": "dict", "Set": "set", "ReadonlySet": "set"}
_KINDS |= dict.fromkeys(("Array", "ReadonlyArray", "Iterable"), "list")


def apply_annotations(interface: Interface | None, programs: Sequence[str], own_names: Sequence[str]) -> None:
    """Add to the parameters of `interface` their types in the first of `programs` that defines its entry point."""
    for program, own_name in zip(programs, own_names, strict=True):
        definitions = dict(find_definitions(parse_code(GRAMMARS["typescript"], program)))
        if interface and own_name in definitions:
            types: dict[str, Node | None] = {}
            for function in walk_tree(definitions[own_name]):
                for index, node in enumerate(list_parameter_nodes(function)):
                    types.setdefault(get_parameter_name(node, index), node.child_by_field_name("type"))
            for parameter in interface.parameters:
                _apply_type(parameter.shape, types.get(parameter.name), definitions, 0)
            return


def _apply_type(shape: Shape, node: Node | None, definitions: dict[str, Node], depth: int) -> None:
    if node is None or depth > _MAX_DEPTH:
        return
    members = [child for child in node.named_children if child.type != "comment"]
    name = get_text(node.child_by_field_name("name") if node.type == "generic_type" else node)
    parts: list[tuple[Shape, Node | None]] = []
    kind = _KINDS.get(name)
    match node.type:
        case "type_annotation" | "parenthesized_type" | "readonly_type" | "union_type" | "intersection_type":
            for member in members:
                _apply_type(shape, member, definitions, depth)
            if any(member.type == "predefined_type" for member in members):  # as in `number | 'auto'`
                shape.constants, shape.choices = shape.constants + shape.choices, []
        case "literal_type" if name in ("null", "undefined"):
            shape.alternatives.append("none")
        case "literal_type" if name[0] in "'\"":
            shape.vote(str=_ANNOTATION_VOTES).choices.append(name[1:-1])
        case "predefined_type" if name == "number" and not shape.examples:
            kind = "float" if shape.votes["float"] > shape.votes["int"] else "int"
        case "array_type":
            kind = "list"
            parts = [(shape.get_child(ELEMENT), members[0])]
        case "tuple_type":
            kind = "row"
            parts = [(shape.get_child((POSITION, index)), item) for index, item in enumerate(members)]
        case "function_type":
            kind = "callable"
        case "object_type" | "interface_body" if members and members[0].type == "index_signature":
            kind, parts = "dict", [(shape.get_child(VALUE), members[0].child_by_field_name("type"))]
        case "object_type" | "interface_body":
            kind = "record"
            for member in (member for member in members if member.type == "property_signature"):
                field = shape.get_child((FIELD, get_text(member.child_by_field_name("name")).strip("'\"")))
                field.is_optional = any(child.type == "?" for child in member.children)
                parts.append((field, member.child_by_field_name("type")))
        case "generic_type" if kind and (arguments := node.child_by_field_name("type_arguments")):
            keys = (KEY, VALUE) if kind == "dict" else (ELEMENT,)
            parts = list(zip(map(shape.get_child, keys), arguments.named_children, strict=False))
        case _ if definition := definitions.get(name):
            parts = [(shape, definition.child_by_field_name("body") or definition.child_by_field_name("value"))]
    shape.vote(**({kind: _ANNOTATION_VOTES} if kind else {}))
    for child, annotation in parts:
        _apply_type(child, annotation, definitions, depth + 1)
