"""Input-output examples, and their extraction from assertions in test code."""

import ast
from dataclasses import dataclass

from latentcode.languages.python.recursion import allow_deep_recursion

MAX_EXAMPLE_CHARS = 400  # a longer example in a prompt would mostly measure the effect of prompt length
_TRUTHY, _FALSY = ast.Constant(True), ast.Constant(False)


@dataclass(frozen=True)
class Example:
    """One test case."""

    input: str  # a call's arguments as source code, or standard input
    expected: str  # a literal as source code, or standard output

    @property
    def is_short(self) -> bool:
        """Whether `expected` is nonempty and both fields total at most `MAX_EXAMPLE_CHARS`."""
        return 0 < len(self.expected) <= MAX_EXAMPLE_CHARS - len(self.input)


def is_literal(source: str | ast.expr) -> bool:
    """Return whether `ast.literal_eval` accepts `source`."""
    try:
        ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return False
    return True


@allow_deep_recursion
def find_assertions(tree: ast.AST) -> list[tuple[ast.stmt, str, Example]]:
    """Return (statement, callee, example) for each assertion in `tree` that compares a call on literals with a literal.

    The result is in source order. Assertions inside `with` or `try` are skipped, because they may expect an exception.
    """
    guards = (node for node in ast.walk(tree) if isinstance(node, ast.With | ast.Try))
    skipped = {descendant for node in guards for descendant in ast.walk(node)}
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.Assert | ast.Expr) and node not in skipped)
    matches = [
        (statement, call, expected)
        for statement in sorted(statements, key=lambda node: node.lineno)
        for call, expected in _get_operand_pairs(statement)
        if isinstance(call, ast.Call)
        and all(map(is_literal, [expected, *call.args, *(keyword.value for keyword in call.keywords)]))
    ]
    # A bare `assert f(x)` implies a result of True only if the other assertions show that `f` returns booleans.
    is_predicate = {ast.unparse(expected) for _, _, expected in matches} == {"True", "False"}
    assertions: list[tuple[ast.stmt, str, Example]] = []
    for statement, call, expected in matches:
        if is_predicate or expected not in (_TRUTHY, _FALSY):
            example = Example(", ".join(map(ast.unparse, (*call.args, *call.keywords))), ast.unparse(expected))
            assertions.append((statement, ast.unparse(call.func).removeprefix("solution."), example))
    return assertions


def _get_operand_pairs(statement: ast.stmt) -> list[tuple[ast.expr, ast.expr]]:
    """Return the possible (actual, expected) operands of an `assert` statement or a unittest assertion."""
    match statement:
        case ast.Assert(ast.Compare(left, [ast.Eq() | ast.Is()], [right])) | ast.Expr(
            ast.Call(ast.Attribute(attr="assertEqual" | "assertIs"), [left, right, *_])
        ):
            return [(left, right), (right, left)]
        case ast.Assert(ast.UnaryOp(ast.Not(), call)) | ast.Expr(
            ast.Call(ast.Attribute(attr="assertFalse"), [call, *_])
        ):
            return [(call, _FALSY)]
        case ast.Assert(call) | ast.Expr(ast.Call(ast.Attribute(attr="assertTrue"), [call, *_])):
            return [(call, _TRUTHY)]
    return []
