"""A task's original tests: those that a prompt may show, and the task without them."""

import ast
import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from latentcode.data.tasks import Task
from latentcode.generation.test_cases import get_callee
from latentcode.grading.execution import CallBatch, collect_outputs
from latentcode.grading.livecodebench import decode_tests
from latentcode.grading.mbpp_inputs import restore_types
from latentcode.languages import get_entry_point, get_reference_solution
from latentcode.languages.base import normalize_newlines
from latentcode.languages.python.assertions import MAX_EXAMPLE_CHARS, Example, find_assertions, is_literal
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import parse_source
from latentcode.sandbox.pool import Sandbox

_MAX_REFERENCE_CALLS = 10


def infer_entry_point(task: Task) -> Task:
    """Return `task` with a missing entry point set to the function, not method, that its tests call most often."""
    if task.benchmark.is_contest or get_entry_point(task):
        return task
    names = Counter(name for _, name, _ in find_assertions(_parse_tests(task)) if name.isidentifier())
    return replace(task, entry_point=names.most_common(1)[0][0]) if names else task


def extract_examples(tasks: Sequence[Task], sandbox: Sandbox) -> dict[Task, list[Example]]:
    """Return the short tests of each of `tasks`, in order and one per input. At least one test always stays hidden.

    EvalPlus has no expected outputs, so its reference solutions are run in `sandbox`.
    """
    batches = [
        CallBatch(task, reference, task.entry_point or "", _get_short_inputs(task))
        for task in tasks
        if task.benchmark.is_evalplus and (reference := get_reference_solution(task))
    ]
    computed = {
        batch.task: [
            Example(_format_arguments(arguments), output)
            for arguments, output in zip(batch.inputs, outputs, strict=True)
            if is_literal(output)
        ]
        for batch, outputs in zip(batches, collect_outputs(batches, sandbox), strict=True)
    }
    result = {}
    for task in tasks:
        examples, has_more = (computed[task], bool(task.oracle.plus_inputs)) if task in computed else _read_tests(task)
        distinct = {example.input: example for example in examples}.values()
        short = [example for example in distinct if example.is_short]
        result[task] = short if has_more or len(short) < len(distinct) else short[:-1]
    return result


@allow_deep_recursion
def remove_tests(task: Task, inputs: Collection[str]) -> Task:
    """Return a copy of `task` without the tests whose `Example.input` is in `inputs`."""
    oracle = task.oracle
    if task.benchmark.is_evalplus:
        base, plus = (_remove_calls(task, calls, inputs) for calls in (oracle.base_inputs, oracle.plus_inputs))
        return replace(task, oracle=replace(oracle, base_inputs=base, plus_inputs=plus))
    if task.benchmark.is_contest:
        public = [test for test in decode_tests(oracle.public_tests) if _convert_test(task, test).input not in inputs]
        return replace(task, oracle=replace(oracle, public_tests=json.dumps(public)))
    tree = _parse_tests(task)
    for statement, example in _find_entry_point_assertions(task, tree):
        if example.input in inputs:  # replaced, not deleted, because its block may contain nothing else
            statement.__class__ = ast.Pass
    return replace(task, tests=ast.unparse(tree))


def _remove_calls(task: Task, calls: Sequence[Any], inputs: Collection[str]) -> list[Any]:
    pairs = zip(calls, _restore_inputs(task, calls), strict=True)
    return [call for call, arguments in pairs if _format_arguments(arguments) not in inputs]


def _format_arguments(arguments: Sequence[Any]) -> str:
    return ", ".join(map(repr, arguments))


def _restore_inputs(task: Task, calls: Sequence[Any]) -> list[list[Any]]:
    return restore_types(task.task_id, [list(call) for call in calls])


def _get_short_inputs(task: Task) -> list[list[Any]]:
    try:
        inputs = _restore_inputs(task, task.oracle.base_inputs)
    except TypeError, ValueError:  # the grader reports malformed inputs
        return []
    short_inputs = [args for args in inputs if len(repr(args)) <= MAX_EXAMPLE_CHARS and is_literal(repr(args))]
    return short_inputs[:_MAX_REFERENCE_CALLS]


def _read_tests(task: Task) -> tuple[list[Example], bool]:
    """Return the examples written in `task`, and whether it is known to have other tests."""
    if not task.benchmark.is_contest:
        return [example for _, example in _find_entry_point_assertions(task, _parse_tests(task))], False
    try:
        examples = [_convert_test(task, test) for test in decode_tests(task.oracle.public_tests)]
    except ValueError, KeyError, TypeError:
        return [], False
    return examples, task.oracle.private_tests.strip() not in ("", "[]")


def _convert_test(task: Task, test: dict[str, str]) -> Example:
    if get_callee(task) is None:
        return Example(test["input"], test["output"])
    arguments = [json.loads(line) for line in test["input"].strip().split("\n")]
    return Example(_format_arguments(arguments), repr(json.loads(test["output"])))


def _parse_tests(task: Task) -> ast.Module:
    return parse_source(normalize_newlines(task.tests or "")) or ast.Module([], [])


def _find_entry_point_assertions(task: Task, tree: ast.Module) -> list[tuple[ast.stmt, Example]]:
    names = (get_entry_point(task), "candidate")  # HumanEval's tests call the entry point `candidate`
    return [(statement, example) for statement, name, example in find_assertions(tree) if name in names]
