"""The language rules under which the named benchmarks published their verdicts, on newer interpreters."""

import ast
import os
import sys
import types
from typing import Any

_GRAMMAR_VERSION = (3, 12)
_BLOCK_FIELDS = ("body", "orelse", "finalbody", "handlers", "cases")


def restore_benchmark_defaults() -> None:
    """Lift the limit on the digits of an integer, and make `fork` the default start method."""
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    os.environ["LATENTCODE_FORK"] = "1"


def compile_benchmark_program(source: str, filename: str) -> types.CodeType:
    """Compile `source` with eager annotations. Raises SyntaxError for syntax that Python 3.14 or later added."""
    if sys.version_info >= (3, 14):
        try:
            tree = ast.parse(source, filename, feature_version=_GRAMMAR_VERSION)
            futures = (node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__")
            if not any(alias.name == "annotations" for node in futures for alias in node.names):
                _evaluate_annotations(tree, in_function=False)
            return compile(tree, filename, "exec", dont_inherit=True)
        except RecursionError:  # source text compiles to a greater depth than a tree does
            pass
    return compile(source, filename, "exec", dont_inherit=True)


def _evaluate_annotations(node: Any, in_function: bool) -> None:
    """Insert statements that evaluate the annotations under `node` where Python 3.13 evaluates them."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        in_function = not isinstance(node, ast.ClassDef)
    for field in _BLOCK_FIELDS:
        if not (block := getattr(node, field, None)):
            continue
        statements = []
        for child in block:
            _evaluate_annotations(child, in_function)
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef) and not getattr(child, "type_params", None):
                signature = child.args
                parameters = (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)
                annotations = [arg.annotation for arg in (*parameters, signature.vararg, signature.kwarg) if arg]
                statements += _build_evaluation([*annotations, child.returns], child)
            statements.append(child)
            if isinstance(child, ast.AnnAssign) and not in_function:
                statements += _build_evaluation([child.annotation], child)
        block[:] = statements


def _build_evaluation(annotations: list[ast.expr | None], location: ast.stmt) -> list[ast.stmt]:
    if not (expressions := [annotation for annotation in annotations if annotation]):
        return []
    return [ast.copy_location(ast.Expr(ast.copy_location(ast.Tuple(expressions, ast.Load()), location)), location)]
