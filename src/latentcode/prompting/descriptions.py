"""A task's description without examples, and its signature without the description."""

import ast
import re

from latentcode.data.tasks import Task
from latentcode.languages import get_entry_point, get_reference_solution, get_starter_code
from latentcode.languages.prompts import OPENING_FENCE, format_task
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import Definition, Function, is_no_op, parse_source
from latentcode.prompting.example_removal import remove_examples

_STDIN_INSTRUCTION = "Read the input from standard input and print the answer."
_SAMPLE_SECTION = re.compile(r"^\s*(Sample Input|Example) ?\d*:?\s*$.*?(?=^\s*(Constraints|Note):|\Z)", re.M | re.S)
_CODE_BLOCK = re.compile(r"(```.*?```)", re.S)
_TRIPLE_QUOTES = re.compile(r'("""|\'\'\')')


def format_description(task: Task) -> str:
    """Return the description of `task` without its examples. The result always contains the signature."""
    if task.benchmark.is_contest:
        statement = task.prompt[: task.prompt.rfind("Use this starter code:" if task.starter else _STDIN_INSTRUCTION)]
        return f"{_SAMPLE_SECTION.sub('', statement).strip()}\n\n{format_signature(task)}"
    name, text = get_entry_point(task) or "", format_task(task)
    block = next((block for block in _CODE_BLOCK.findall(text) if f"def {name}(" in block), None)
    if block is None:
        prose = text.strip().removeprefix('"""').removesuffix('"""')
        return f"{remove_examples(prose, name).strip()}\n\n{format_signature(task)}"
    before, _, after = text.partition(block)
    fence, _, code = block.removesuffix("```").partition("\n")
    # Docstrings are processed separately from the code, so that their quotes are never removed.
    code = "".join(remove_examples(segment, name) for segment in _TRIPLE_QUOTES.split(code))
    return f"{remove_examples(before, name)}{fence}\n{code}```{remove_examples(after, name)}".strip()


@allow_deep_recursion
def format_signature(task: Task) -> str:
    """Return the instruction that gives the signature of `task`, or that says to read standard input."""
    if task.benchmark.is_contest:
        return _format_instruction(task.starter) if task.starter else _STDIN_INSTRUCTION
    name, starter = get_entry_point(task) or "", get_starter_code(task)
    if starter.strip() and (tree := parse_source(starter) or parse_source(starter + "    pass")):
        for node in ast.walk(tree):
            if isinstance(node, Definition | ast.Module):
                node.body = [child for child in node.body if not is_no_op(child)] or [ast.Expr(ast.Constant(...))]
        return _format_instruction(ast.unparse(tree))
    parameter_lists = re.findall(rf"\b{re.escape(name)}\(([^()\n]+)\)", task.prompt)
    sources = [get_reference_solution(task) or "", *(f"def {name}({text}): ..." for text in parameter_lists)]
    nodes = (node for source in sources for node in reversed(getattr(parse_source(source), "body", ())))
    parameters = (ast.unparse(node.args) for node in nodes if isinstance(node, Function) and node.name == name)
    return _format_instruction(f"def {name}({next(parameters, '*args, **kwargs')}):")


def _format_instruction(signature: str) -> str:
    return f"Use this signature:\n{OPENING_FENCE}{signature.strip()}\n```"
