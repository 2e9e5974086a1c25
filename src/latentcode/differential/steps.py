"""The form in which an input crosses into the sandbox: statements whose effects are observed one at a time."""

import ast
from typing import NamedTuple

from latentcode.languages.python.syntax import parse_source


class Step(NamedTuple):
    source: str  # the statement, as it is shown to the user
    kind: str = "exec"  # "call", "eval", "exec", or "script" to run the program with `code` as standard input
    code: str = ""  # for a call, the function's expression; for "eval", the expression
    arguments: str = ""  # of a call, which are evaluated first so that a change to them is seen
    target: str = ""  # the variable that gets the result
    expected: str | None = None  # in an example: an expression, "!" and an exception's name, or printed text

    @property
    def is_error_expected(self) -> bool:
        return bool(self.expected and self.expected[0] == "!" and self.expected[1:].isidentifier())


type Input = tuple[Step, ...]


def make_step(statement: ast.stmt, expected: str | None = None) -> Step:
    """Return the step that runs `statement`."""
    source = ast.unparse(statement)
    match statement:
        case ast.Expr(value):
            target = ""
        case ast.Assign([ast.Name(target)], value):
            pass
        case _:
            return Step(source, "exec", source, expected=expected)
    if isinstance(value, ast.Await):  # the observer awaits any coroutine that a step returns
        value = value.value
    if isinstance(value, ast.Call):
        arguments = ", ".join(map(ast.unparse, [*value.args, *value.keywords]))
        return Step(source, "call", ast.unparse(value.func), arguments, target, expected)
    return Step(source, "eval", ast.unparse(value), "", target, expected)


def make_input(source: str) -> Input:
    """Return the steps of `source`, or none if it is not valid Python."""
    module = parse_source(source)
    return tuple(map(make_step, module.body)) if module else ()


def make_script_input(stdin: str, expected: str | None = None) -> Input:
    """Return the input that runs a program as a script on `stdin`."""
    return (Step(f"run_script({stdin!r})", "script", stdin, expected=expected),)


def format_input(steps: Input) -> str:
    """Return the source of `steps`, one statement a line."""
    return "\n".join(step.source for step in steps)
