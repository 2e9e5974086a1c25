"""The canonical form of a program, which makes a score independent of comments and formatting."""

import ast

from latentcode.languages.base import MAX_PROGRAM_CHARACTERS, FailureReason, NormalizedCode
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import (
    Definition,
    Function,
    Import,
    check_syntax,
    is_main_guard,
    is_no_op,
    is_stub,
    parse_source,
)

_Statement = ast.stmt | ast.ExceptHandler


@allow_deep_recursion
def normalize_code(program: str, entry_point: str | None = None) -> NormalizedCode:
    """Return `program` as `ast.unparse` prints it, without comments, docstrings, repeated imports or redefined stubs.

    If it defines `entry_point`, top-level prints and the main guard are removed too. The result has an `error` instead
    of `code` if `program` is too long, invalid or empty.
    """
    if len(program) > MAX_PROGRAM_CHARACTERS:
        return NormalizedCode("", FailureReason.TOO_LONG, f"over {MAX_PROGRAM_CHARACTERS:,} characters")
    if (tree := parse_source(program)) is None:
        return NormalizedCode("", FailureReason.SYNTAX_ERROR, check_syntax(program) or "nested too deeply")
    _normalize_tree(tree, entry_point)
    statements = [statement for statement in tree.body if not isinstance(statement, Import)]
    if all(map(_is_bare_expression, statements)):  # `N/A` compiles
        return NormalizedCode("", FailureReason.EMPTY, "it holds no code")
    has_stub_entry = any(is_stub(node) and getattr(node, "name", "") == entry_point for node in statements)
    if has_stub_entry or all(map(is_stub, statements)):
        return NormalizedCode("", FailureReason.EMPTY, "the function has no body")
    return NormalizedCode(ast.unparse(tree))


@allow_deep_recursion
def map_source_lines(program: str, entry_point: str | None) -> dict[int, range]:
    """Map each line of `normalize_code(program, entry_point)` that starts a statement to its lines in `program`."""
    if (tree := parse_source(program)) is None:
        return {}
    _normalize_tree(tree, entry_point)
    new_tree = parse_source(ast.unparse(tree)) or tree
    old, new = ([node for node in ast.walk(root) if isinstance(node, _Statement)] for root in (tree, new_tree))
    line_map = {}
    for before, after in sorted(zip(old, new, strict=True), key=lambda pair: pair[1].lineno):
        is_compound = after.end_lineno != after.lineno  # it maps to its header line only
        line_map[after.lineno] = range(before.lineno, (before.lineno if is_compound else before.end_lineno or 0) + 1)
    return line_map


def _normalize_tree(tree: ast.Module, entry_point: str | None) -> None:
    """Remove from `tree`, in place, the statements that the canonical form omits."""
    pending: list[ast.AST] = [tree]
    while pending:  # visit statements only, which are a small part of the tree
        node = pending.pop()
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            if block := getattr(node, field, None):
                pending += (remaining := [statement for statement in block if not is_no_op(statement)])
                setattr(node, field, remaining or ([] if node is tree else [ast.copy_location(ast.Pass(), block[0])]))

    last_definitions = {statement.name: statement for statement in tree.body if isinstance(statement, Definition)}
    imported: set[str] = set()
    body: list[ast.stmt] = []
    for statement in tree.body:
        if isinstance(statement, Import):
            if ast.dump(statement) in imported:
                continue
            imported.add(ast.dump(statement))
        is_redefined = is_stub(statement) and last_definitions[getattr(statement, "name", "")] is not statement
        if not is_redefined and not (entry_point in last_definitions and _is_demo_statement(statement)):
            body.append(statement)
    tree.body = body


@allow_deep_recursion
def returns_constant(code: str, entry_point: str | None) -> bool:
    """Return whether the function `entry_point` in `code` returns at most one constant, or `code` does not parse."""
    tree = parse_source(code)
    functions = [node for node in (tree.body if tree else []) if isinstance(node, Function)]
    targets = [function for function in functions if entry_point in (function.name, None)]
    if not targets or (entry_point is None and tree and tree.body[-1] is not targets[-1]):  # a script
        return tree is None
    results = [node.value for node in ast.walk(targets[-1]) if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom)]
    has_variable = any(isinstance(node, ast.Name) for result in results if result for node in ast.walk(result))
    return not has_variable and len({ast.dump(result) for result in results if result}) <= 1


def _is_bare_expression(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and not any(isinstance(node, ast.Call) for node in ast.walk(statement))


def _is_demo_statement(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Name(id="print"))):
            return True
    return is_main_guard(statement)
