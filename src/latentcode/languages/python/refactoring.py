"""Refactorings that usually preserve behavior. Callers must confirm that with tests."""

import ast
import random

from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import Function, parse_source

_MIRRORED_OPERATORS: dict[type, type] = {
    ast.Lt: ast.Gt,
    ast.Gt: ast.Lt,
    ast.LtE: ast.GtE,
    ast.GtE: ast.LtE,
    ast.Eq: ast.Eq,
}
_VARIABLE_NAMES = ["acc", "current", "item", "value", "element", "temp", "outcome", "entry", "piece", "state", "part"]


@allow_deep_recursion
def refactor_code(source: str, seed: str) -> str | None:
    """Return `source` with each applicable rule applied with probability 0.5 under `seed`, or None if it is invalid."""
    if (tree := parse_source(source)) is None:
        return None
    rng = random.Random(seed)
    used_names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "arg", "name")}
    names = [*rng.sample(_VARIABLE_NAMES, len(_VARIABLE_NAMES)), *(f"v{index}" for index in range(999))]
    unused_names = [name for name in names if name not in used_names]
    for function in (node for node in tree.body if isinstance(node, Function)):
        _rename_locals(function, rng, unused_names)
        _RefactoringTransformer(rng, unused_names).visit(function)
    return ast.unparse(ast.fix_missing_locations(tree)) + "\n"


def _rename_locals(function: Function, rng: random.Random, unused_names: list[str]) -> None:
    nodes = list(ast.walk(function))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    reserved = {node.arg for node in nodes if isinstance(node, ast.arg)}
    reserved |= {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    assigned = sorted({node.id for node in names if isinstance(node.ctx, ast.Store)} - reserved)
    new_names = {name: unused_names.pop(0) for name in assigned[:100] if rng.random() < 0.5}
    for node in names:
        node.id = new_names.get(node.id, node.id)


class _RefactoringTransformer(ast.NodeTransformer):
    def __init__(self, rng: random.Random, unused_names: list[str]) -> None:
        self._rng, self._unused_names = rng, unused_names

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        return self._apply_rule(node) if self._rng.random() < 0.5 else node

    def _apply_rule(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        match node:
            case ast.AugAssign(target=ast.Name(id=name)):
                return _build_assignment(name, ast.BinOp(ast.Name(name), node.op, node.value))
            case ast.Compare(ops=[operator], comparators=[right]) if type(operator) in _MIRRORED_OPERATORS:
                return ast.Compare(right, [_MIRRORED_OPERATORS[type(operator)]()], [node.left])
            case ast.If(orelse=[_, *_]):
                return ast.If(ast.UnaryOp(ast.Not(), node.test), node.orelse, node.body)
            case ast.Return(value=ast.IfExp() as conditional):
                return [ast.If(conditional.test, [ast.Return(conditional.body)], []), ast.Return(conditional.orelse)]
            case ast.Return(value=ast.ListComp(generators=[loop]) as comprehension) if self._unused_names:
                name = self._unused_names.pop(0)
                body: ast.stmt = ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [comprehension.elt], []))
                for condition in reversed(loop.ifs):
                    body = ast.If(condition, [body], [])
                loop_statement = ast.For(loop.target, loop.iter, [body], [])
                return [_build_assignment(name, ast.List([])), loop_statement, ast.Return(ast.Name(name))]
            case ast.Return(value=ast.expr() as value) if self._unused_names and not isinstance(value, ast.Name):
                name = self._unused_names.pop(0)
                return [_build_assignment(name, value), ast.Return(ast.Name(name))]
        return node


def _build_assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)
