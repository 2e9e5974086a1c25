"""Inputs from a model's tests. Only the calls are kept, because its expected values are often wrong."""

import ast
from collections.abc import Iterator, Sequence

from latentcode.differential.steps import Input, make_step
from latentcode.languages.code_blocks import find_python_blocks, strip_reasoning
from latentcode.languages.python.syntax import parse_source

_PROMPT = (
    "Here is a programming task.\n\n{task}\n\nIt is already solved in solution.py, so do not solve it. Write pytest "
    "tests for it, for ordinary and for edge cases. Build every argument inside its test. Reply with one block that "
    "starts like this:\n\n```python\nfrom solution import {name}\n\ndef test_ordinary_case():\n```"
)
_FIXTURES = {"tmp_path": "tmp_path = Path('.')"}
_MAX_INPUTS, _MAX_STEPS, _MAX_DROPPED_LINES = 30, 40, 40


def build_input_prompt(task_text: str, entry_point: str) -> str:
    """Return the request for tests of `entry_point`."""
    return _PROMPT.replace("{name}", entry_point).replace("{task}", task_text)


def parse_model_inputs(reply: str, entry_point: str) -> list[Input]:
    """Return an input for each test function in `reply`, and one for its top-level asserts. No code is run."""
    text, inputs = strip_reasoning(reply), []
    for block in find_python_blocks(text) or [text]:
        lines = block.splitlines()
        prefixes = ("\n".join(lines[: len(lines) - dropped]) for dropped in range(min(len(lines), _MAX_DROPPED_LINES)))
        module = next(filter(None, map(parse_source, prefixes)), ast.Module([]))  # a reply may be cut off
        tests = [
            node
            for node in ast.walk(module)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")
        ]
        setup = [node for node in module.body if _is_setup(node, entry_point)]
        bodies: list[list[ast.stmt]] = [[node for node in module.body if isinstance(node, ast.Assert)]]
        for test in tests:
            fixtures = [_FIXTURES.get(parameter.arg, "") for parameter in test.args.args]
            bodies.append([*ast.parse("\n".join(fixtures)).body, *test.body])
        for body in filter(None, bodies):
            inputs += _split_independent_steps(setup, list(_remove_expectations(body))[:_MAX_STEPS])
    used = (steps for steps in inputs if any(entry_point in step.source for step in steps))
    return list(dict.fromkeys(used))[:_MAX_INPUTS]


def _is_setup(node: ast.stmt, entry_point: str) -> bool:
    """Whether a top-level statement supports the tests. The model's own solution must not replace the candidate's."""
    match node:
        case ast.Import() | ast.ImportFrom():
            return not {"solution", "pytest", entry_point} & set(ast.unparse(node).replace(",", " ").split())
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name != entry_point and not node.name.lower().startswith("test") and not node.decorator_list
    return isinstance(node, ast.Assign)


def _remove_expectations(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        match statement:
            case ast.Assert(ast.Compare(left, [ast.In() | ast.NotIn()], [right])):
                yield ast.Expr(right if isinstance(left, ast.Constant) else left)
            case ast.Assert(ast.Compare(value) | ast.UnaryOp(_, value) | value):
                yield ast.Expr(value)
            case ast.Expr(ast.Call(ast.Attribute(attr=method), [value, *_])) if method.startswith("assert"):
                yield ast.Expr(value)
            case ast.With([ast.withitem(ast.Call(ast.Attribute(attr="raises" | "assertRaises")))], inner):
                yield from _remove_expectations(inner)
            case ast.Expr(ast.Constant()):
                pass
            case _ if not any(isinstance(node, ast.Assert) for node in ast.walk(statement)):
                yield statement


def _split_independent_steps(setup: list[ast.stmt], body: list[ast.stmt]) -> list[Input]:
    """Expressions that share no variable are separate inputs, so that one invalid call does not hide the rest."""
    groups = [[node] for node in body] if all(isinstance(node, ast.Expr) for node in body) else [body]
    return [tuple(map(make_step, [*setup, *group])) for group in groups]
