"""Parse Python source and query its syntax tree."""

import ast
import builtins
import re
import threading
import warnings
from collections.abc import Iterator
from functools import lru_cache

from latentcode.languages.base import MAX_PROGRAM_CHARACTERS

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
_TypeParameter = ast.TypeVar | ast.ParamSpec | ast.TypeVarTuple
PARSER_LOCK = threading.RLock()  # the warning filters are process-wide
_LONG_INTEGER = re.compile(r"0[xXoObB]\w{500}")


class _HexInteger(int):
    """An integer literal whose decimal form may exceed `sys.get_int_max_str_digits()`."""

    def __repr__(self) -> str:
        return hex(self)


@lru_cache(16)  # scoring parses the same program several times
def check_syntax(source: str) -> str | None:
    """Return the error that compiling `source` raises, or None if it compiles. The code is not executed."""
    if len(source) > MAX_PROGRAM_CHARACTERS:
        return f"longer than {MAX_PROGRAM_CHARACTERS:,} characters"
    try:
        with PARSER_LOCK, warnings.catch_warnings(action="ignore"):
            compile(source, "<program>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}" if error.lineno else error.msg
    except (ValueError, RecursionError, MemoryError, OverflowError) as error:
        return str(error) or "nested too deeply"
    return None


def parse_source(source: str) -> ast.Module | None:
    """Return a new syntax tree for `source`, or None if it does not compile."""
    if check_syntax(source):
        return None
    try:
        with PARSER_LOCK, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (RecursionError, MemoryError):
        return None
    for node in ast.walk(tree) if _LONG_INTEGER.search(source) else ():
        if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value.bit_length() > 2000:
            node.value = _HexInteger(node.value)
    return tree


def is_no_op(statement: ast.stmt) -> bool:
    """Return whether `statement` is `pass`, `...`, a docstring or another bare constant."""
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Pass)


def is_main_guard(statement: ast.stmt) -> bool:
    """Return whether `statement` is `if __name__ == ...:` with no `else`."""
    match statement:
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()]), orelse=[]):
            return True
    return False


def is_stub(statement: ast.stmt) -> bool:
    """Return whether `statement` is an unimplemented function, or a class that has only such methods."""
    if isinstance(statement, ast.ClassDef):
        members = [member for member in statement.body if not is_no_op(member)]
        return bool(members) and all(map(is_stub, members))
    return isinstance(statement, Function) and all(is_no_op(node) or _is_unimplemented(node) for node in statement.body)


def _is_unimplemented(statement: ast.stmt) -> bool:
    names = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
    return isinstance(statement, ast.Raise) and "NotImplementedError" in names


def find_bound_names(node: ast.AST) -> set[str]:
    """Return the names that `node`, a statement or a module, binds in its own scope."""
    names, pending = set[str](), [node]
    while pending:
        node = pending.pop()
        if isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        else:
            pending += ast.iter_child_nodes(node)
    return names


def find_free_names(tree: ast.AST) -> set[str]:
    """Return the names, other than built-ins, that `tree` uses and never binds."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return used - set(_find_all_bindings(tree)) - set(dir(builtins))


def _find_all_bindings(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, Definition | ast.alias | ast.Name):
            yield from find_bound_names(node)
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar | _TypeParameter) and node.name:
            yield node.name
        elif isinstance(node, ast.MatchMapping) and node.rest:
            yield node.rest
