"""Translate a task's JavaScript examples to Python for the example finder, and the search's inputs to JavaScript."""

import ast
import json
import math
import re
from collections.abc import Collection
from contextlib import suppress

from latentcode.differential.steps import Input, Step

_STRING = r"""(?<![\w'"])(?:'(?:\\.|[^'\\\n])*+'|"(?:\\.|[^"\\\n])*+")"""
_REPLACEMENTS = {"//": "#", "===": "==", "!==": "!=", "undefined": "None", "Infinity": "1e999", "NaN": "float('nan')"}
_EXAMPLE_TOKEN = re.compile(
    rf"{_STRING}|(?<=[{{,])(?P<space>\s*)(?P<key>[A-Za-z_]\w*)(?=:\s*(?:[-\d'\"\[{{]|true|false|null))"
    r"|(?P<replaced>(?<!:)//|[=!]==|\b(?:undefined|Infinity|NaN)\b)|(?P<throws>\bthrow(?=s?\b))"
    r"|(?P<removed>\b(?:const|let|var) (?=\w+ =)|\bnew (?=[A-Z])|;(?=[ \t]*(?://|$))|^[ \t]*\*(?: @example)?(?= ))",
    re.MULTILINE,
)
_ASSERTION = re.compile(r"assert\.(?:strict\.)?(?:deep)?(?:[sS]trict)?[eE]qual\((.*)\)[ \t]*$", re.MULTILINE)
_EXPECTATION = re.compile(r"expect\((.*)\)\.to(?:Be|Equal|StrictEqual)\((.*)\)[ \t]*$", re.MULTILINE)
_LOG = re.compile(r"console\.(log|assert)\(([^#\n]*)\)(?=[ \t]*(?:#|$))", re.MULTILINE)
_NAMES = {
    "make_callback": "makeCallback", "make_async_callback": "makeAsyncCallback", "read_clock": "readClock",
    "advance_clock": "advanceClock", "bool": "Boolean", "list": "Array.from", "Decimal": "Number", "float": "Number",
    "ValueError": "Error", "KeyError": "Error", "set": "new Set", "Set": "new Set", "Map": "new Map",
    "Date": "new Date",
}  # fmt: skip
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
    ast.Eq: "===",
    ast.NotEq: "!==",
}
_OPERATORS |= {ast.Lt: "<", ast.Gt: ">", ast.LtE: "<=", ast.GtE: ">=", ast.Is: "==="}


def translate_examples(text: str) -> str:
    """Return `text` with the syntax of its JavaScript examples replaced by Python's."""

    def replace_token(token: re.Match[str]) -> str:
        if token["key"]:
            return f"{token['space']}'{token['key']}'"
        return "" if token["removed"] else "raise" if token["throws"] else _REPLACEMENTS.get(token[0], token[0])

    def replace_assertion(match: re.Match[str]) -> str:
        with suppress(SyntaxError, ValueError):
            if isinstance(arguments := ast.parse(match[1], mode="eval").body, ast.Tuple) and len(arguments.elts) > 1:
                return "assert " + " == ".join(map(ast.unparse, arguments.elts[:2]))
        return match[0]

    text = _ASSERTION.sub(replace_assertion, _EXAMPLE_TOKEN.sub(replace_token, text))
    text = _LOG.sub(lambda match: "assert " * (match[1] == "assert") + match[2], text)
    return _EXPECTATION.sub(r"assert \1 == \2", text)


def translate_input(steps: Input, class_names: Collection[str]) -> Input:
    """Return `steps` in JavaScript, or no steps if one has no equivalent. `class_names` are called with `new`."""
    try:
        return tuple(_Printer(class_names).print_step(step) for step in steps)
    except ValueError, SyntaxError, RecursionError:
        return ()


class _Printer:
    def __init__(self, class_names: Collection[str]) -> None:
        self._names = _NAMES | {name: f"new {name}" for name in class_names}

    def print_step(self, step: Step) -> Step:
        expected = step.expected
        if expected is not None and not step.is_error_expected:
            with suppress(ValueError, SyntaxError):  # otherwise it is printed text
                expected = self._format_node(ast.parse(expected, mode="eval").body)
        call = ast.parse(f"{step.code}({step.arguments})" if step.kind == "call" else step.code, mode="eval").body
        source = self._format_node(call)
        if isinstance(call, ast.Call) and source.endswith(f"({(arguments := self._print_arguments(call))})"):
            step = step._replace(kind="call", code=source.removesuffix(f"({arguments})"), arguments=arguments)
        else:
            step = step._replace(kind="eval", code=source)
        return step._replace(source=f"{step.target} = {source}" if step.target else source, expected=expected)

    def _print_arguments(self, call: ast.Call) -> str:
        # An optional argument that follows an omitted one is a keyword, which JavaScript lacks.
        keywords = [keyword.value for keyword in call.keywords if keyword.arg == "in_turn"]
        return ", ".join(map(self._format_node, [*call.args, *keywords]))

    def _format_node(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(str() as text):
                return repr(text) if text.isprintable() else json.dumps(text)
            case ast.Constant(None | int() | float() as value):
                return json.dumps(
                    int(value) if isinstance(value, float) and math.isfinite(value) and value % 1 == 0 else value
                )
            case ast.List(items) | ast.Tuple(items):
                return f"[{', '.join(map(self._format_node, items))}]"
            case ast.Set(items):
                return f"new Set({self._format_node(ast.List(items))})"
            case ast.Dict(keys, values):
                return f"{{{', '.join(map(self._print_property, keys, values, strict=True))}}}"
            case ast.Name(name):
                return self._names.get(name, name)
            case ast.Attribute(receiver, name):
                return f"{self._format_node(receiver)}.{name}"
            case ast.Subscript(container, index):
                return f"{self._format_node(container)}[{self._format_node(index)}]"
            case ast.UnaryOp(ast.USub() | ast.Not() as operator, operand):
                return ("-" if isinstance(operator, ast.USub) else "!") + self._format_node(operand)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]) if (
                type(operator) in _OPERATORS
            ):
                return f"({self._format_node(left)} {_OPERATORS[type(operator)]} {self._format_node(right)})"
            case ast.Call(ast.Name("iter" | "write_file" | "Path" | "make_queue"), [content]):
                return self._format_node(content)
            case ast.Call(ast.Name("SimpleNamespace"), [], [fields]):
                return self._format_node(fields.value)
            case ast.Call(ast.Name("date" | "datetime"), [year, ast.Constant(int() as month), *rest]):
                return f"new Date({', '.join(map(self._format_node, [year, ast.Constant(month - 1), *rest[:4]]))})"
            case ast.Call(ast.Name("float"), [ast.Constant(str() as text)]):
                return json.dumps(float(text))
            case ast.Call(function):
                return f"{self._format_node(function)}({self._print_arguments(node)})"
        raise ValueError(f"{type(node).__name__} has no JavaScript equivalent")

    def _print_property(self, key: ast.expr | None, value: ast.expr) -> str:
        if key is None:
            return f"...{self._format_node(value)}"
        text = self._format_node(key)
        name = (
            text[1:-1]
            if re.fullmatch(r"'[A-Za-z_]\w*'", text)
            else text
            if text[0] in "'\"" or text.isdigit()
            else f"[{text}]"
        )
        return f"{name}: {self._format_node(value)}"
