"""Generate test cases with a model, and filter them."""

import ast
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from latentcode.backends.base import GenerationBackend, GenerationRequest, Sampling
from latentcode.data.tasks import Task
from latentcode.generation.samples import generate_completions
from latentcode.grading.execution import CallBatch, collect_outputs
from latentcode.languages import get_entry_point, get_reference_solution
from latentcode.languages.code_blocks import find_python_blocks, strip_reasoning
from latentcode.languages.python.assertions import Example, find_assertions, is_literal
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import parse_source
from latentcode.sandbox.pool import Sandbox

ExamplesByTask = Mapping[Task, Sequence[Example]]
_PROMPT = (
    "Write 10 tests for this task, for ordinary and for edge cases. Do not solve it. Reply with one block, "
    "with one test a line, in the form `{form}`, using literal values only.\n\n{task}"
)
_MAX_TESTS_PER_COMPLETION = 50


@dataclass
class GeneratedTests:
    """The tests that passed the filters, and the number that were kept or that each filter dropped."""

    examples: dict[Task, list[Example]] = field(default_factory=dict)
    outcome_counts: Counter[str] = field(default_factory=Counter)


def generate_tests(
    originals: ExamplesByTask,
    describe_task: Callable[[Task], str],
    backend: GenerationBackend,
    sampling: Sampling,
    sandbox: Sandbox,
) -> GeneratedTests:
    """Return well-formed, distinct tests for each task that agree with its reference solution, if it has one.

    Args:
        originals: Each task's existing tests. They only define the valid argument types, and are not in the prompt.
        describe_task: Returns the text that the model sees for a task.
        backend: The model that generates the tests.
        sampling: Its sampling parameters.
        sandbox: Runs the reference solutions.
    """
    tasks, tests = list(originals), GeneratedTests()
    requests = [GenerationRequest(_format_prompt(get_callee(task), describe_task(task)), 0) for task in tasks]
    for task, completion in zip(tasks, generate_completions(requests, backend, sampling), strict=True):
        by_input: dict[str, Example] = {}
        for example in _parse_examples(completion.text, get_callee(task))[:_MAX_TESTS_PER_COMPLETION]:
            if example is None:
                tests.outcome_counts["bad syntax"] += 1
            elif not _is_well_formed(example, task, originals[task]):
                tests.outcome_counts["wrong format"] += 1
            elif by_input.setdefault(example.input, example) is not example:
                tests.outcome_counts["duplicate"] += 1
        tests.examples[task] = list(by_input.values())

    batches = [build_call_batch(t, code, tests.examples[t]) for t in tasks if (code := get_reference_solution(t))]
    for batch, outputs in zip(batches, collect_outputs(batches, sandbox), strict=True):
        pairs = zip(tests.examples[batch.task], outputs, strict=True)
        tests.examples[batch.task] = [example for example, output in pairs if is_expected_output(example, output)]
        tests.outcome_counts["fails the reference"] += len(outputs) - len(tests.examples[batch.task])
    tests.outcome_counts["kept"] = sum(map(len, tests.examples.values()))
    return tests


def get_callee(task: Task) -> str | None:
    """Return the expression that the tests of `task` call, or None if its program reads standard input."""
    if task.benchmark.is_contest:
        return f"Solution().{task.oracle.method_name}" if task.oracle.method_name else None
    return get_entry_point(task)


def build_call_batch(task: Task, code: str, examples: Sequence[Example], timeout: float = 2) -> CallBatch:
    """Return the calls of `code`, a program for `task`, on the inputs of `examples`, with `timeout` seconds each."""
    return CallBatch(task, code, get_callee(task) or "", list(map(_parse_arguments, examples)), timeout)


def is_expected_output(example: Example, output: str) -> bool:
    """Return whether `output`, the repr of a result, equals the expected value of `example`, within 1e-6 for floats."""
    if not is_literal(output):
        return False
    expected, actual = ast.literal_eval(example.expected), ast.literal_eval(output)
    both_floats = isinstance(expected, float) and isinstance(actual, float)
    return bool(expected == actual or (both_floats and math.isclose(expected, actual, abs_tol=1e-6)))


def _format_prompt(callee: str | None, description: str) -> str:
    form = f"assert {callee}(arguments) == expected" if callee else '{"input": "...", "output": "..."}'
    return _PROMPT.replace("{form}", form).replace("{task}", description)


@allow_deep_recursion
def _parse_examples(completion: str, callee: str | None) -> list[Example | None]:
    """Return the tests in `completion`, with None for each malformed one. No code is executed."""
    text, examples = strip_reasoning(completion), list[Example | None]()
    for block in find_python_blocks(text) or [text]:
        tree = parse_source(block) if callee else None  # a block that parses may contain multi-line assertions
        statements = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Assert)] if tree else []
        for line in statements or [line.strip().rstrip(",") for line in block.split("\n")]:
            if callee and line.startswith("assert"):
                assertions = find_assertions(parse_source(line) or ast.Module([], []))
                examples.append(next((example for _, name, example in assertions if name == callee), None))
            elif not callee and line.startswith("{"):
                match ast.literal_eval(line) if is_literal(line) else None:
                    case {"input": str(stdin), "output": str(stdout)}:
                        examples.append(Example(stdin, stdout))
                    case _:
                        examples.append(None)
    return examples


def _is_well_formed(example: Example, task: Task, originals: Sequence[Example]) -> bool:
    """Check the format of `example`. Without a reference solution, its argument types must occur in `originals`."""
    if not example.is_short or "```" in example.input + example.expected:
        return False
    if get_callee(task) is None:
        return bool(example.input.strip() and example.expected.strip())
    if not is_literal(f"[{example.input}]"):  # keyword arguments
        return False
    known_types = [_get_argument_types(original) for original in originals if is_literal(f"[{original.input}]")]
    return bool(get_reference_solution(task)) or not known_types or _get_argument_types(example) in known_types


def _parse_arguments(example: Example) -> list[Any]:
    return list(ast.literal_eval(f"[{example.input}]"))


def _get_argument_types(example: Example) -> list[type]:
    return [float if type(value) is int else type(value) for value in _parse_arguments(example)]
