"""Rewrite JavaScript and TypeScript for the sandbox's Node.js harnesses. Line numbers are preserved."""

from collections.abc import Iterator

from tree_sitter import Node

from latentcode.languages.treesitter.grammars import GRAMMARS, get_text, parse_code, walk_tree

NODE_LANGUAGES = ("javascript", "typescript")
_DECLARATIONS = {"function_declaration", "generator_function_declaration", "class_declaration", "enum_declaration"}
_LOOPS = {"for_statement", "for_in_statement", "while_statement", "do_statement"}
_PROPERTY_MODIFIERS = {"accessibility_modifier", "override_modifier", "readonly"}

type _Edit = tuple[int, int, str]  # start byte, end byte, replacement


def prepare_source(code: str, language: str, is_instrumented: bool = False) -> bytes:
    """Return `code` as a file that Node.js runs, and that passes its top-level names to `__declareNames`.

    Enums and parameter properties, which type stripping rejects, are lowered. With `is_instrumented`, each block calls
    `__enterBlock` and each `throw` calls `__recordThrow`.
    """
    root = parse_code(GRAMMARS[language], code)
    edits: list[_Edit] = []
    for node in walk_tree(root):
        if node.type == "enum_declaration":
            edits.append((node.start_byte, node.end_byte, _lower_enum(node)))
        elif node.type == "method_definition":
            edits += _lower_parameter_properties(node)
        if is_instrumented:
            edits += _instrument_node(node, len(edits))
    source, parts, position = code.encode(errors="replace") + b"\n", [], 0
    for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
        if start >= position:
            parts += [source[position:start], text.encode()]
            position = end
    declaration = f";globalThis.__declareNames?.({{ {', '.join(_list_top_level_names(root))} }});\n"
    return b"".join([*parts, source[position:], declaration.encode()])


def _list_top_level_names(root: Node) -> Iterator[str]:
    for statement in root.named_children:
        node = statement.child_by_field_name("declaration") or statement
        is_variable = node.type in ("lexical_declaration", "variable_declaration")
        for declared in node.named_children if is_variable else [node] * (node.type in _DECLARATIONS):
            if (name := declared.child_by_field_name("name")) and name.type.endswith("identifier"):
                yield get_text(name)


def _instrument_node(node: Node, block_id: int) -> Iterator[_Edit]:
    body = node.child_by_field_name("body")
    if node.type == "statement_block":
        yield node.start_byte + 1, node.start_byte + 1, f"__enterBlock({block_id});"
    elif node.type in _LOOPS and body and body.type != "statement_block":
        yield body.start_byte, body.start_byte, f"if (__enterBlock({block_id})); else "
    elif node.type == "throw_statement" and node.named_children:
        value = node.named_children[0]
        yield value.start_byte, value.start_byte, " __recordThrow("
        yield value.end_byte, value.end_byte, ")"


def _lower_enum(node: Node) -> str:
    body = node.child_by_field_name("body")
    statements = []
    for member in (child for child in (body.named_children if body else []) if child.type != "comment"):
        name, value = member.child_by_field_name("name") or member, member.child_by_field_name("value")
        key = get_text(name) if name.type == "string" else f'"{get_text(name)}"'
        statements.append(f"__enum[{key}] = __value = {' '.join(get_text(value).split('\n')) or '__value + 1'};")
        statements.append(f'if (typeof __value === "number") __enum[__value] = {key};')
        statements += [f"const {get_text(name)} = __value;"] * (name.type != "string" and get_text(name)[0].isupper())
    function = f"(__enum, __value) => {{ {' '.join(statements)} return __enum; }}"
    padding = "\n" * get_text(node).count("\n")
    return f"const {get_text(node.child_by_field_name('name'))} = ({function})({{}}, -1);{padding}"


def _lower_parameter_properties(method: Node) -> Iterator[_Edit]:
    parameters, body = method.child_by_field_name("parameters"), method.child_by_field_name("body")
    if not (parameters and body):
        return
    super_calls = (child for child in body.named_children if get_text(child).startswith("super("))
    position = next((call.end_byte for call in super_calls), body.start_byte + 1)
    for parameter in parameters.named_children:
        if modifiers := [child for child in parameter.children if child.type in _PROPERTY_MODIFIERS]:
            name = get_text(parameter.child_by_field_name("pattern"))
            yield modifiers[0].start_byte, modifiers[-1].end_byte, ""
            yield position, position, f";this.{name} = {name};"
