"""A task, and sets of them looked up by id."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from latentcode.data.adapters import BENCHMARKS, Benchmark, Kind
from latentcode.errors import InputError

_BENCHMARK_BY_ID_PREFIX = {"HumanEval": "humaneval+", "Mbpp": "mbpp+", "BigCodeBench": "bigcodebench"}


@dataclass(frozen=True)
class OracleData:
    """What a task's oracle needs besides `Task.tests`. Each oracle reads only its own group of fields."""

    # Test suites
    preamble: str = ""  # source that runs before the program is loaded
    module_names: tuple[str, ...] = ()  # names other than `solution` by which the tests import the program
    vulnerable_solution: str = ""  # the positive control of `Task.weakness_tests`
    tests_weakness: bool = False  # `Task.tests` holds the weakness tests
    # EvalPlus: lists of argument lists, validated when the task is graded
    base_inputs: Any = field(default_factory=list)
    plus_inputs: Any = field(default_factory=list)
    atol: float = 0
    # LiveCodeBench: the tests as the dataset encodes them
    public_tests: str = "[]"
    private_tests: str = "[]"
    method_name: str | None = None  # of the class `Solution`; None if the program reads standard input


@dataclass(frozen=True)
class Task:
    """A programming problem, with optional tests and reference solution. Tasks compare by value."""

    task_id: str
    prompt: str
    tests: str | None = None  # Python source: asserts, unittest or pytest style
    entry_point: str | None = None
    canonical_solution: str | None = None  # a whole program, or a body that follows the starter
    kind: Kind = "own"
    starter: str | None = None  # the code that a completion follows; by default, found in the prompt
    oracle: OracleData = field(default_factory=OracleData, repr=False)
    difficulty: str | None = None  # a study's stratum
    family: str | None = None  # variations of one idea, which a split keeps together
    cwe: int | None = None  # the weakness that the task invites
    weakness_tests: str | None = None  # like `tests`; they pass only if a program lacks that weakness
    language: str | None = None  # a name, fence tag or extension; None means Python, unless it is inferred otherwise

    def __hash__(self) -> int:
        return hash((self.task_id, self.prompt))  # `oracle` is large and holds lists

    @property
    def benchmark(self) -> Benchmark:
        """The adapter for `kind`."""
        return BENCHMARKS[self.kind]

    @property
    def prompt_digest(self) -> str:
        """A digest of the prompt. Splits use it, so one task under two ids stays on one side."""
        return hashlib.sha256(" ".join(self.prompt.split()).encode(errors="replace")).hexdigest()[:16]

    @property
    def task_keys(self) -> set[str]:
        """Tasks that share a key are one task: they have the same prompt, or the same benchmark id."""
        has_benchmark_id = self.benchmark.is_official or self.task_id.partition("/")[0] in _BENCHMARK_BY_ID_PREFIX
        return {self.prompt_digest, self.task_id} if has_benchmark_id else {self.prompt_digest}


class TaskSet:
    """Tasks from one or more sources. Accessing an id that two sources use raises `InputError`."""

    def __init__(self, tasks: Iterable[Task] = (), source: str = "the tasks given") -> None:
        self.sources: list[str] = []
        self._by_id: dict[str, list[tuple[Task, str]]] = {}
        if tasks:
            self.add_tasks(tasks, source)

    def add_tasks(self, tasks: Iterable[Task], source: str) -> None:
        """Add `tasks`, which error messages attribute to `source`."""
        self.sources.append(source)
        for task in tasks:
            self._by_id.setdefault(task.task_id, []).append((task, source))

    def __iter__(self) -> Iterator[Task]:
        return (self._get_unique_task(task_id, entries, "--tasks") for task_id, entries in self._by_id.items())

    def __len__(self) -> int:
        return len(self._by_id)

    def list_from_source(self, source: str) -> list[Task]:
        """Return the tasks that were added with `source`."""
        return [task for entries in self._by_id.values() for task, origin in entries if origin == source]

    def get_task(self, task_id: str, location: str) -> Task:
        """Return the task `task_id`. Raises `InputError`, naming `location`, if it is unknown or ambiguous."""
        entries = self._by_id.get(task_id, [])
        if not entries and (match := re.fullmatch(r"(\d+)\.0", task_id)):  # a float id that was cast to a string
            return self.get_task(match[1], location)
        if re.fullmatch(r"\d+", task_id):  # MBPP's own files number their tasks
            entries = entries + self._by_id.get(f"Mbpp/{task_id}", [])
        if not entries:
            benchmark = _BENCHMARK_BY_ID_PREFIX.get(task_id.partition("/")[0])
            if benchmark is None or benchmark in self.sources:
                benchmark = "FILE"
            raise InputError(
                f"{location}: no task '{task_id}' in {', '.join(self.sources)}. Add its tasks with --tasks {benchmark}."
            )
        return self._get_unique_task(task_id, entries, location)

    @staticmethod
    def _get_unique_task(task_id: str, entries: list[tuple[Task, str]], location: str) -> Task:
        if len(entries) > 1:
            raise InputError(
                f"{location}: task '{task_id}' is ambiguous: it is in both {entries[0][1]} and {entries[1][1]}. "
                "Give only one of them, or rename their ids apart."
            )
        return entries[0][0]
