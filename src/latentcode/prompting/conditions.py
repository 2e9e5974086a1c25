"""The experimental conditions and their prompts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from latentcode.data.tasks import Task
from latentcode.generation.test_cases import ExamplesByTask, get_callee
from latentcode.languages.prompts import GENERATION_PROMPT, OPENING_FENCE
from latentcode.languages.python.assertions import Example
from latentcode.prompting.descriptions import format_description, format_signature
from latentcode.stats.splits import shuffle_keys

DESCRIPTION, TESTS, SHUFFLED = "description only", "with tests", "shuffled outputs"
IRRELEVANT, ASSERTIONS, NAMES = "irrelevant tests", "assertions only", "test names only"
CONDITION_NAMES = (DESCRIPTION, TESTS, SHUFFLED, IRRELEVANT, ASSERTIONS, NAMES)
MAIN = "original3"  # the selection that runs all six conditions; the others run TESTS, SHUFFLED and IRRELEVANT


class Condition(NamedTuple):
    """A test selection, such as high3, and one of `CONDITION_NAMES`."""

    selection: str
    name: str

    def __str__(self) -> str:
        return self.name if self.selection == MAIN else f"{self.name}, {self.selection}"

    def to_row(self) -> dict[str, str]:
        """Return the columns that identify this condition."""
        return {"selection": self.selection, "condition": self.name}


BASELINE = Condition(MAIN, DESCRIPTION)


@dataclass(frozen=True)
class Prompt:
    """The prompt for one task in one condition."""

    task: Task
    condition: Condition
    test_count: int  # tests shown or named
    text: str


def build_prompts(selections: Mapping[str, ExamplesByTask], seed: int = 0) -> list[Prompt]:
    """Return the prompts for `selections`, the tests by selection name. `seed` chooses the irrelevant tests.

    A task's prompts are sorted by text, so that consecutive prompts share the longest prefixes in the KV cache.
    """
    irrelevant = {name: _assign_irrelevant_examples(examples, seed) for name, examples in selections.items()}
    prompts = []
    for task in selections[MAIN]:
        task_prompts = [
            prompt
            for name, examples in selections.items()
            if examples.get(task)
            for prompt in _build_task_prompts(task, name, examples[task], irrelevant[name].get(task, ()))
        ]
        prompts += sorted(task_prompts, key=lambda prompt: prompt.text)
    return prompts


def shuffle_outputs(examples: Sequence[Example]) -> list[Example]:
    """Return `examples` with their outputs permuted so that as few as possible stay correct.

    The outputs are sorted, then rotated by the size of the largest group of equal outputs.
    """
    order = sorted(range(len(examples)), key=lambda index: examples[index].expected)
    offset = max(Counter(example.expected for example in examples).values())
    source = dict(zip(order, order[offset:] + order[:offset], strict=True))
    return [Example(example.input, examples[source[index]].expected) for index, example in enumerate(examples)]


def _build_task_prompts(
    task: Task, selection: str, examples: Sequence[Example], irrelevant: Sequence[Example]
) -> Iterator[Prompt]:
    description, callee = format_description(task), get_callee(task)

    def build_prompt(name: str, statement: str, tests: str, test_count: int = len(examples)) -> Prompt:
        fence = OPENING_FENCE if callee else "```\n"
        text = f"{statement}\n\nIt must pass these tests:\n{fence}{tests}\n```" if tests else statement
        return Prompt(task, Condition(selection, name), test_count, GENERATION_PROMPT.replace("{task}", text))

    yield build_prompt(TESTS, description, _format_examples(examples, callee))
    yield build_prompt(SHUFFLED, description, _format_examples(shuffle_outputs(examples), callee))
    if irrelevant:
        yield build_prompt(IRRELEVANT, description, _format_examples(irrelevant, callee), len(irrelevant))
    if selection == MAIN:
        yield build_prompt(DESCRIPTION, description, "", 0)
        yield build_prompt(ASSERTIONS, format_signature(task), _format_examples(examples, callee))
        name = (callee or "program").rpartition(".")[2]
        yield build_prompt(NAMES, description, "\n".join(f"test_{name}_{n}" for n in range(1, len(examples) + 1)))


def _format_examples(examples: Sequence[Example], callee: str | None) -> str:
    if callee is None:
        return "\n\n".join(f"Input:\n{test.input.rstrip()}\nOutput:\n{test.expected.rstrip()}" for test in examples)
    return "\n".join(f"assert {callee}({test.input}) == {test.expected}" for test in examples)


def _assign_irrelevant_examples(examples: ExamplesByTask, seed: int) -> ExamplesByTask:
    """Give each task tests on other inputs from the next task, in a seeded cycle, with the same calling convention."""
    tasks_by_id = {task.task_id: task for task in examples}
    cycle = [tasks_by_id[task_id] for task_id in shuffle_keys(list(tasks_by_id), seed)]
    irrelevant = {}
    for index, task in enumerate(cycle):
        inputs, best = {example.input for example in examples[task]}, list[Example]()
        for offset in range(1, len(cycle)):
            other = cycle[(index + offset) % len(cycle)]
            if (get_callee(other) is None) == (get_callee(task) is None) and other.prompt_digest != task.prompt_digest:
                best = max(best, [example for example in examples[other] if example.input not in inputs], key=len)
            if len(best) >= len(inputs):
                break
        irrelevant[task] = best[: len(inputs)]
    return irrelevant
