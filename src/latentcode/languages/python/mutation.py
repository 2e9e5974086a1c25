"""The 20 mutation operators. Each replaces one byte range of the source and preserves all other bytes."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby, pairwise

import astroid
from astroid import nodes
from astroid.builder import AstroidBuilder
from astroid.nodes import NodeNG

from latentcode.languages.python.inferred_types import infer_type, is_constructor
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import parse_source

_ARITHMETIC = {"+": "- *", "-": "+ *", "*": "+ //", "/": "* //", "//": "* %", "%": "// *", "**": "*"}
_BITWISE = {"&": "|", "|": "&", "^": "&", "<<": ">>", ">>": "<<"}
_RELATIONAL = {
    "<": ["<=", ">"],
    "<=": ["<", ">="],
    ">": [">=", "<"],
    ">=": [">", "<="],
    "==": ["!="],
    "!=": ["=="],
    "in": ["not in"],
    "not in": ["in"],
    "is": ["is not"],
    "is not": ["is"],
}
_DEFAULT_CONSTANTS = {"number": "0", "bool": "True", "str": "''"}
_DELIMITED_TOKEN = re.compile(rb"[ (\[]\w+[\s)\],:]")  # a single token between delimiters, which needs no parentheses
_DELETABLE = (nodes.Assign, nodes.AugAssign, nodes.Expr, nodes.Break, nodes.Continue, nodes.Raise, nodes.Delete)


@dataclass(frozen=True)
class Mutation:
    code: str
    operator: str
    line: int


@dataclass(frozen=True)
class _Edit:
    operator: str
    start: int  # a byte offset, like the parser's columns
    stop: int
    text: str
    is_expression: bool = False


@allow_deep_recursion
def generate_mutations(source: str, function: str | None = None) -> list[Mutation]:
    """Return each distinct mutant of `source` that compiles, with one edit in `function` (default: any function)."""
    if parse_source(source) is None:
        return []
    editor, mutations = _Editor(source), []
    module = AstroidBuilder(astroid.MANAGER).string_build(source)
    for outer_function, functions in groupby(_find_functions(module, function), _find_outermost_function):
        # Only the enclosing function is parsed again, so the cost of an edit does not grow with the file.
        span = editor.get_line_span(outer_function)
        seen_dumps = {editor.dump_edited_tree(_Edit("", span.start, span.start, ""), span), None}
        body_nodes = chain.from_iterable(map(_walk_body, functions))
        for edit in chain.from_iterable(map(editor.generate_edits, body_nodes)):
            edit, tree_dump = editor.parenthesize_edit(edit, span)
            if tree_dump not in seen_dumps:
                seen_dumps.add(tree_dump)
                line = editor.source.count(b"\n", 0, edit.start) + 1
                mutations.append(Mutation(editor.apply_edit(edit), edit.operator, line))
    return mutations


def _find_functions(module: nodes.Module, name: str | None) -> Iterator[nodes.FunctionDef]:
    functions = module.nodes_of_class(nodes.FunctionDef)
    return (node for node in functions if name in (None, node.name, node.parent.frame().name))


def _find_outermost_function(function: nodes.FunctionDef) -> nodes.FunctionDef:
    return [function, *(node for node in function.node_ancestors() if isinstance(node, nodes.FunctionDef))][-1]


def _walk_body(function: nodes.FunctionDef) -> Iterator[NodeNG]:
    for statement in function.body:
        yield from statement.nodes_of_class(NodeNG, skip_klass=(nodes.JoinedStr, nodes.Arguments))


class _Editor:
    def __init__(self, source: str) -> None:
        self.source = source.encode()
        self._line_starts = [0, *accumulate(map(len, self.source.splitlines(keepends=True)))]

    def get_line_span(self, function: nodes.FunctionDef) -> slice:
        return slice(self._line_starts[function.position.lineno - 1], self._line_starts[function.end_lineno])

    def apply_edit(self, edit: _Edit, span: slice = slice(None)) -> str:
        return (self.source[span.start : edit.start] + edit.text.encode() + self.source[edit.stop : span.stop]).decode()

    def dump_edited_tree(self, edit: _Edit, span: slice) -> str | None:
        """Return the `ast.dump` of the function in `span` after `edit`, or None if it does not compile."""
        code = self.apply_edit(edit, span)
        return ast.dump(tree) if (tree := parse_source(f"if 1:\n{code}" if code[0] in " \t" else code)) else None

    def parenthesize_edit(self, edit: _Edit, span: slice) -> tuple[_Edit, str | None]:
        """Return `edit`, parenthesized if operator precedence requires it, and the dump of the edited function."""
        plain_dump = self.dump_edited_tree(edit, span)
        context = self.source[edit.start - 1 : edit.start] + edit.text.encode() + self.source[edit.stop : edit.stop + 1]
        if not edit.is_expression or _DELIMITED_TOKEN.fullmatch(context):
            return edit, plain_dump
        wrapped = replace(edit, text=f"({edit.text})")
        return (edit, plain_dump) if (dump := self.dump_edited_tree(wrapped, span)) == plain_dump else (wrapped, dump)

    def generate_edits(self, node: NodeNG) -> Iterator[_Edit]:
        match node:
            case nodes.BinOp():
                yield from self._mutate_operation(node, node.left, node.right, node.op, "")
            case nodes.AugAssign():
                yield from self._mutate_operation(node, node.target, node.value, node.op[:-1], "=")
            case nodes.Compare():
                for (_, left), (symbol, right) in pairwise([("", node.left), *node.ops]):
                    for replacement in _RELATIONAL[symbol]:
                        yield from self._replace_operator("ROR", left, right, symbol, replacement)
            case nodes.BoolOp():
                replacement = "or" if node.op == "and" else "and"
                yield from self._replace_operator("COR", node.values[0], node.values[1], node.op, replacement)
                for dropped in node.values:
                    operands = [value for value in node.values if value is not dropped]
                    is_chain = len(operands) > 1
                    formats = ["({})" if is_chain and isinstance(term, nodes.BoolOp) else "{}" for term in operands]
                    texts = map(str.format, formats, map(self._get_text, operands))
                    yield self._replace_node("COD", node, f" {node.op} ".join(texts))
            case nodes.UnaryOp():
                yield self._replace_node("UOD", node, self._get_text(node.operand))
            case nodes.Const() if not isinstance(node.parent, nodes.Expr):
                yield from self._mutate_constant(node)
            case nodes.Name():
                yield from self._mutate_variable(node)
            case nodes.Call() if is_constructor(node) and isinstance(node.parent, nodes.Assign):
                yield self._replace_node("CRN", node, "None")
            case nodes.Return(value=NodeNG() as value):
                yield self._replace_node("RVM", value, "None")
                if infer_type(value) in ("bool", None):
                    yield self._replace_node("TR", value, "True")
                    yield self._replace_node("FR", value, "False")
            case nodes.If() | nodes.IfExp() | nodes.While():
                is_atomic = not isinstance(node.test, nodes.BoolOp | nodes.IfExp | nodes.NamedExpr)
                condition = self._get_text(node.test)
                yield self._replace_node("UOI", node.test, f"not {condition}" if is_atomic else f"not ({condition})")
                if not isinstance(node, nodes.While):  # `while True` would only time out
                    yield self._replace_node("RC", node.test, "True")
        if isinstance(node, _DELETABLE):
            yield self._delete_statement(node)

    def _mutate_operation(self, node: NodeNG, left: NodeNG, right: NodeNG, symbol: str, suffix: str) -> Iterator[_Edit]:
        if symbol in _BITWISE:
            yield from self._replace_operator("BOR", left, right, symbol + suffix, _BITWISE[symbol] + suffix)
        elif symbol in _ARITHMETIC:
            # Subtracting strings or lists is a TypeError, not a plausible fault.
            if not {infer_type(left), infer_type(right)} & {"str", "collection"}:
                for replacement in _ARITHMETIC[symbol].split():
                    yield from self._replace_operator("AOR", left, right, symbol + suffix, replacement + suffix)
            for operand in () if suffix else (left, right):
                if infer_type(operand) in (infer_type(node), None):
                    yield self._replace_node("AOD", node, self._get_text(operand))

    def _mutate_constant(self, node: nodes.Const) -> Iterator[_Edit]:
        value = node.value
        if isinstance(value, bool):
            replacements: list[object] = [not value]
        elif isinstance(value, int | float):
            replacements = [value + 1, value - 1]
        else:
            replacements = [value[:-1] or value + "x"] if isinstance(value, str) else []
        quote = self._get_text(node)[:1]
        for constant in replacements:
            text = hex(constant) if isinstance(constant, int) and constant.bit_length() > 2000 else repr(constant)
            text = text.replace("'", quote) if quote == '"' and text.count("'") == 2 else text
            yield self._replace_node("CR", node, text)
        for name in self._find_same_type_variables(node)[:1] if replacements else ():
            yield self._replace_node("CVR", node, name)

    def _mutate_variable(self, node: nodes.Name) -> Iterator[_Edit]:
        if not isinstance(node.lookup(node.name)[0], nodes.FunctionDef | nodes.ComprehensionScope):
            return
        category = infer_type(node)
        for name in self._find_same_type_variables(node)[:1]:
            yield self._replace_node("VVR", node, name)
        if category in _DEFAULT_CONSTANTS and not isinstance(node.parent, nodes.Attribute | nodes.Subscript):
            yield self._replace_node("VCR", node, _DEFAULT_CONSTANTS[category])
        if category == "number":
            yield self._replace_node("AOI", node, f"{node.name} + 1")
            yield self._replace_node("NEG", node, f"-{node.name}")

    def _find_same_type_variables(self, node: NodeNG) -> list[str]:
        """Return the variables that have the type of `node` and are assigned before it, most recent first."""
        category, line = infer_type(node), node.statement().lineno
        bindings = [binding for bindings in node.frame().locals.values() for binding in bindings[:1]]
        assignments = [name for name in bindings if isinstance(name, nodes.AssignName) and name.lineno < line]
        assignments.sort(key=lambda binding: -binding.lineno)
        others = (binding for binding in assignments if binding.name != getattr(node, "name", None))
        return [other.name for other in others if category not in (None, "other") and infer_type(other) == category]

    def _delete_statement(self, node: NodeNG) -> _Edit:
        start, stop = self._get_span(node)
        line_start, line_end = self._line_starts[node.lineno - 1], self._line_starts[node.end_lineno]
        is_alone = not self.source[line_start:start].strip() and self.source[stop:line_end].strip()[:1] in (b"", b"#")
        if is_alone and len(node.parent.child_sequence(node)) > 1:
            return _Edit("SD", line_start, line_end, "")
        return _Edit("SD", start, stop, "pass")

    def _replace_operator(self, operator: str, left: NodeNG, right: NodeNG, old: str, new: str) -> Iterator[_Edit]:
        pattern = re.compile(rb"#.*|(" + re.escape(old).replace("\\ ", r"\s+").encode() + rb")")
        matches = pattern.finditer(self.source, self._get_span(left)[1], self._get_span(right)[0])
        yield from [_Edit(operator, *match.span(), new) for match in matches if match[1]][:1]

    def _replace_node(self, operator: str, node: NodeNG, text: str) -> _Edit:
        return _Edit(operator, *self._get_span(node), text, is_expression=True)

    def _get_span(self, node: NodeNG) -> tuple[int, int]:
        starts = self._line_starts
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    def _get_text(self, node: NodeNG) -> str:
        return self.source[slice(*self._get_span(node))].decode()
