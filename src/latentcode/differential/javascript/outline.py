"""An approximate Python syntax tree of a JavaScript program, from which its interface is inferred. It never runs."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

from tree_sitter import Node

from latentcode.languages.treesitter.grammars import GRAMMARS, get_text, parse_code

_FUNCTIONS = {"function_declaration", "generator_function_declaration", "method_definition"}
_FUNCTION_VALUES = {"arrow_function", "function_expression", "generator_function"}
_WRAPPERS = {"parenthesized_expression", "as_expression", "non_null_expression", "satisfies_expression"}
_WRAPPERS |= {"await_expression", "spread_element", "template_substitution"}
_ITERATING_METHODS = set("map filter forEach some every find findIndex findLast flatMap reduce sort toSorted".split())  # noqa: SIM905
_METHOD_NAMES = {
    "toLowerCase": "lower", "toUpperCase": "upper", "trim": "strip", "trimStart": "lstrip", "trimEnd": "rstrip",
    "startsWith": "startswith", "endsWith": "endswith", "replaceAll": "replace", "indexOf": "index", "push": "append",
    "lastIndexOf": "index", "unshift": "append", "shift": "pop", "splice": "insert", "getTime": "timestamp",
    **dict.fromkeys(("charAt", "charCodeAt", "substring", "padStart", "padEnd", "localeCompare", "normalize"), "lower"),
    **dict.fromkeys(("getFullYear", "getMonth", "getDate", "getDay", "getUTCDay", "toISOString"), "timestamp"),
}  # fmt: skip
_OPERATORS: dict[str, type[ast.operator]] = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "**": ast.Pow}
_OPERATORS |= dict.fromkeys(("%", "<<", ">>", ">>>", "^", "&", "|"), ast.Mod)


def outline_programs(programs: Sequence[str], language: str) -> list[ast.Module]:
    """Return, for each of `programs`, a module with its definitions, which use their values much as it does."""
    return [_outline_program(program, language) for program in programs]


def _outline_program(code: str, language: str) -> ast.Module:
    with suppress(RecursionError):
        body = _Outliner().convert_statements(parse_code(GRAMMARS[language], code))
        return ast.fix_missing_locations(ast.Module(body))
    return ast.Module([])


def list_parameter_nodes(function: Node) -> list[Node]:
    """Return the parameters of `function`, which may be an arrow function without parentheses."""
    parameters = function.child_by_field_name("parameters")
    nodes = parameters.named_children if parameters else [function.child_by_field_name("parameter")]
    return [node for node in nodes if node and node.type != "comment"]


def get_parameter_name(parameter: Node, index: int) -> str:
    """Return the name of `parameter`. One that is destructured is named after its `index`."""
    pattern = _get_pattern(parameter)
    return get_text(pattern).lstrip(".") if pattern.type in ("identifier", "rest_pattern") else f"argument{index}"


def _get_pattern(parameter: Node) -> Node:
    return parameter.child_by_field_name("pattern") or parameter.child_by_field_name("left") or parameter


def _build_call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name), list(arguments))


class _Outliner:
    """The analysis is flow-insensitive, so control flow is flattened, and callbacks are hoisted into statements."""

    def __init__(self) -> None:
        self._statements: list[ast.stmt] = []

    def convert_statements(self, node: Node | None) -> list[ast.stmt]:
        outer, self._statements = self._statements, []
        if node and node.type in ("program", "statement_block", "class_body"):
            for child in node.named_children:
                self._add_statement(child)
        elif node:  # the expression of an arrow function, or a loop's single statement
            self._add_statement(node) if node.type.endswith("statement") else self._add_return(node)
        inner, self._statements = self._statements, outer
        return inner or [ast.Pass()]

    def _add_statement(self, node: Node) -> None:
        field = node.child_by_field_name
        name, value = field("name") or field("property"), field("value")
        if node.type in _FUNCTIONS:
            self._add_function(get_text(name), node)
        elif value and name and value.type in _FUNCTION_VALUES:
            self._add_function(get_text(name), value)
        elif node.type == "class_declaration":
            self._statements.append(ast.ClassDef(get_text(name), body=self.convert_statements(field("body"))))
        elif node.type == "variable_declarator" and name and value:
            self._bind_pattern(name, self._convert_node(value))
        elif node.type == "return_statement" and node.named_children:
            self._add_return(node.named_children[0])
        elif node.type == "for_in_statement" and (left := field("left")):
            iterable = self._convert_node(field("right"))
            is_keys = get_text(field("operator")) == "in"
            self._add_loop([left], ast.Call(ast.Attribute(iterable, "keys")) if is_keys else iterable, field("body"))
        elif re.search(r"statement|declaration|clause|block|switch_", node.type):
            for child in node.named_children:
                self._add_statement(child)
        else:
            self._statements.append(ast.Expr(self._convert_node(node)))

    def _add_return(self, value: Node) -> None:
        if value.type in _FUNCTION_VALUES:
            self._add_function("closure", value)
        self._statements.append(
            ast.Return(ast.Name("closure") if value.type in _FUNCTION_VALUES else self._convert_node(value))
        )

    def _add_function(self, name: str, node: Node) -> None:
        arguments, prologue = ast.arguments(), _Outliner()
        for index, parameter in enumerate(list_parameter_nodes(node)):
            pattern, argument = _get_pattern(parameter), ast.arg(get_parameter_name(parameter, index))
            if pattern.type == "rest_pattern":
                arguments.vararg = argument
                continue
            arguments.args.append(argument)
            default = parameter.child_by_field_name("value") or parameter.child_by_field_name("right")
            if default or arguments.defaults or parameter.type == "optional_parameter":
                arguments.defaults.append(self._convert_node(default))
            if pattern.type != "identifier":
                prologue._bind_pattern(pattern, ast.Name(argument.arg))
        keywords = {
            get_text(child)
            for child in node.children
            if child.type in ("get", "set", "static", "accessibility_modifier")
        }
        is_private = name.startswith("#") or bool(keywords & {"private", "protected", "static", "set"})
        name = "__init__" if name == "constructor" else "_" * is_private + name.lstrip("#")
        body = prologue._statements + self.convert_statements(node.child_by_field_name("body"))
        self._statements.append(ast.FunctionDef(name, arguments, body, [ast.Name("property")] * ("get" in keywords)))

    def _add_loop(self, patterns: list[Node], iterable: ast.expr, body: Node | None) -> None:
        prologue = _Outliner()
        for pattern in patterns:
            prologue._bind_pattern(pattern, ast.Name("_element"))
        # A callback's `return` is not the enclosing function's.
        statements = [
            ast.Expr(statement.value) if isinstance(statement, ast.Return) and statement.value else statement
            for statement in self.convert_statements(body)
        ]
        self._statements.append(ast.For(ast.Name("_element"), iterable, prologue._statements + statements))

    def _bind_pattern(self, pattern: Node, value: ast.expr) -> None:
        if pattern.type == "object_pattern":
            for child in pattern.named_children:
                key = child.child_by_field_name("key") or _get_pattern(child)
                item = ast.Subscript(value, ast.Constant(get_text(key)))
                self._bind_pattern(child.child_by_field_name("value") or key, item)
        elif pattern.type == "array_pattern":
            names = [ast.Name(get_parameter_name(child, index)) for index, child in enumerate(pattern.named_children)]
            self._statements.append(ast.Assign([ast.Tuple(list(names))], value))
        else:
            self._statements.append(ast.Assign([self._convert_node(pattern)], value))

    def _convert_node(self, node: Node | None) -> ast.expr:
        if node is None:
            return ast.Constant(None)
        field, text, children = node.child_by_field_name, get_text(node), node.named_children
        match node.type:
            case "identifier" | "shorthand_property_identifier" | "shorthand_property_identifier_pattern" | "this":
                return ast.Name("self" if node.type == "this" else text)
            case "number" | "string" | "true" | "false" | "null" | "undefined":
                with suppress(ValueError, SyntaxError):
                    return ast.Constant(ast.literal_eval(text if node.type in ("number", "string") else text.title()))
                return ast.Constant(None)
            case "array" if len(children) == 1 and children[0].type == "spread_element":
                return _build_call("list", self._convert_node(children[0]))
            case "array":
                return ast.List(list(map(self._convert_node, children)))
            case "object" if not children:
                return ast.Dict()
            case "member_expression":
                receiver, name = self._convert_node(field("object")), get_text(field("property")).replace("#", "_")
                if get_text(field("object")) == "this":
                    return ast.Attribute(receiver, name, ast.Load())
                return (
                    _build_call("len", receiver)
                    if name in ("length", "size")
                    else ast.Subscript(receiver, ast.Constant(name))
                )
            case "subscript_expression":
                return ast.Subscript(self._convert_node(field("object")), self._convert_node(field("index")))
            case "call_expression" | "new_expression":
                return self._convert_call(node)
            case "assignment_expression" if target := field("left"):
                self._bind_pattern(target, value := self._convert_node(field("right")))
                return value
            case "binary_expression" | "augmented_assignment_expression":
                left, right, operator = (
                    self._convert_node(field("left")),
                    self._convert_node(field("right")),
                    get_text(field("operator")),
                )
                if operator in ("<", ">", "<=", ">=", "==", "===", "!=", "!=="):
                    return ast.Compare(left, [ast.Eq()], [right])
                arithmetic = _OPERATORS.get(operator.removesuffix("="))
                return ast.BinOp(left, arithmetic(), right) if arithmetic else ast.BoolOp(ast.Or(), [left, right])
            case kind if kind in _WRAPPERS and children:
                return self._convert_node(children[0])
            case kind if kind in _FUNCTION_VALUES:
                self._add_function("_callback", node)
                return ast.Constant(None)
        return _build_call("_unknown", *map(self._convert_node, children))

    def _convert_call(self, node: Node) -> ast.expr:
        callee = node.child_by_field_name("function") or node.child_by_field_name("constructor") or node
        nodes = arguments.named_children if (arguments := node.child_by_field_name("arguments")) else []
        if callee.type != "member_expression":
            name = {"Set": "set", "Map": "dict", "parseInt": "int", "parseFloat": "float"}.get(get_text(callee))
            return _build_call(name or get_text(callee), *map(self._convert_node, nodes))
        owner, method = get_text(callee.child_by_field_name("object")), get_text(callee.child_by_field_name("property"))
        receiver = self._convert_node(callee.child_by_field_name("object"))
        if method in _ITERATING_METHODS and nodes and nodes[0].type in _FUNCTION_VALUES:
            patterns = list(map(_get_pattern, list_parameter_nodes(nodes[0])))
            elements = patterns[1:2] if method == "reduce" else patterns[: 2 if "sort" in method.lower() else 1]
            self._statements.append(ast.Expr(ast.Call(ast.Attribute(receiver, "reverse"))))  # only an array has these
            self._add_loop(elements, receiver, nodes[0].child_by_field_name("body"))
            return receiver if method in ("filter", "sort", "toSorted") else _build_call("_unknown")
        values = list(map(self._convert_node, nodes))
        match method, values:
            case "keys" | "values" | "entries", [mapping] if owner == "Object":
                return ast.Call(ast.Attribute(mapping, method.replace("entries", "items")))
            case "from", [iterable, *_]:
                return _build_call("list", iterable)
            case _ if owner == "Math":
                return _build_call(method, *values)
            case "slice" | "concat" | "toSorted" | "toReversed", _:
                return ast.Subscript(receiver, ast.Slice(*values[:2] if method == "slice" else ()))
            case "includes" | "has", [item, *_]:
                return ast.Compare(item, [ast.In()], [receiver])
            case "join" | "flat", _:
                return ast.Call(ast.Attribute(receiver, "reverse"))
            case "test" | "exec", [text] if owner.startswith("/"):
                return ast.Call(ast.Attribute(ast.Name("re"), "search"), [_convert_regex(owner), text])
            case "match" | "matchAll" | "replace" | "split", [_, *_] if nodes[0].type == "regex":
                return ast.Call(
                    ast.Attribute(ast.Name("re"), "findall"), [_convert_regex(get_text(nodes[0])), receiver]
                )
        return ast.Call(ast.Attribute(receiver, _METHOD_NAMES.get(method, method)), values)


def _convert_regex(literal: str) -> ast.Constant:
    return ast.Constant(literal[1 : literal.rfind("/")])
