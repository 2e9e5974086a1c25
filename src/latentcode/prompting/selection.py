"""Rules that select the tests for a prompt."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher

from latentcode.data.tasks import Task
from latentcode.generation.test_cases import ExamplesByTask, build_call_batch, is_expected_output
from latentcode.grading.execution import collect_outputs
from latentcode.grading.mutants import sample_mutations
from latentcode.languages import get_reference_solution
from latentcode.languages.python.assertions import Example
from latentcode.sandbox.pool import Sandbox
from latentcode.stats.splits import shuffle_keys

SELECTION_PATTERN = r"^(original|high|low|random|diverse|mutants)[1-5]$"
KillMatrix = Mapping[Example, set[int]]  # the indices of the mutants that each test kills

_VALUE = re.compile(r"-?\d+\.?\d*|[^\W\d]+")
# Zero, a negative number, an empty container and a nested container.
_EDGE_CASES = (r"(?<![\w.])0(?![\w.])", r"-\d", r"\[\]|\(\)|\{\}|''", r"[\[({]\s*[\[({]")
_TRIVIAL_OUTPUTS = {"None", "False", "0", "''", "[]", "()", "{}"}
_MAX_MUTANTS, _MUTANT_TIMEOUT_SECONDS = 40, 0.2


def compute_quality(example: Example) -> float:
    """Return a heuristic score for `example` that rewards distinct values, edge cases and a nontrivial output."""
    edge_case_count = sum(bool(re.search(pattern, example.input)) for pattern in _EDGE_CASES)
    variety = math.log2(1 + len(set(_VALUE.findall(example.input))))
    return variety + edge_case_count / 2 + (example.expected.strip() not in _TRIVIAL_OUTPUTS)


def select_examples(selection: str, examples: Sequence[Example], kills: KillMatrix, seed: int = 0) -> list[Example]:
    """Greedily select from `examples` by `selection`, a rule and a maximum count such as high3.

    The `mutants` rule uses `kills`, and the `random` rule uses `seed`.
    """
    rule, max_count = selection[:-1], int(selection[-1])
    random_ranks = {text: rank for rank, text in enumerate(shuffle_keys([test.input for test in examples], seed))}
    selected: list[Example] = []

    def compute_novelty(example: Example) -> float:
        return min((_compute_distance(example, other) for other in selected), default=0)

    def count_new_kills(example: Example) -> int:
        return len(kills.get(example, set()).difference(*(kills.get(other, ()) for other in selected)))

    sort_keys: dict[str, Callable[[Example], tuple[float, ...]]] = {
        "original": lambda example: (),
        "high": lambda example: (compute_quality(example),),
        "low": lambda example: (-compute_quality(example),),
        "random": lambda example: (random_ranks[example.input],),
        "diverse": lambda example: (compute_novelty(example), compute_quality(example)),
        "mutants": lambda example: (count_new_kills(example), len(kills.get(example, ())), compute_quality(example)),
    }
    for _ in range(min(max_count, len(examples))):
        selected.append(max((example for example in examples if example not in selected), key=sort_keys[rule]))
    return selected


def compute_kill_matrices(examples: ExamplesByTask, sandbox: Sandbox) -> Mapping[Task, KillMatrix]:
    """Run `examples` on mutants in `sandbox`, and return the kills for each task with a reference solution.

    An error or a timeout counts as a kill.
    """
    batches = [
        build_call_batch(task, mutation.code, examples[task], _MUTANT_TIMEOUT_SECONDS)
        for task, mutations in sample_mutations(filter(examples.get, examples), _MAX_MUTANTS).items()
        for mutation in mutations
    ]
    kills: dict[Task, dict[Example, set[int]]] = {task: {} for task in examples if get_reference_solution(task)}
    for index, (batch, outputs) in enumerate(zip(batches, collect_outputs(batches, sandbox), strict=True)):
        for example, output in zip(examples[batch.task], outputs, strict=True):
            if not is_expected_output(example, output):
                kills[batch.task].setdefault(example, set()).add(index)
    return kills


def _compute_distance(first: Example, second: Example) -> float:
    return 1 - SequenceMatcher(None, first.input, second.input).ratio() + (first.expected != second.expected)
