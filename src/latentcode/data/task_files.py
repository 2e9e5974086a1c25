"""Read task files. Each row's fields select its benchmark's schema."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

from pydantic import AliasChoices, Field

from latentcode.data.benchmarks import BENCHMARK_URLS, read_benchmark_rows
from latentcode.data.column_names import normalize_column_name
from latentcode.data.io import PathLike, Row, read_rows, validate_row
from latentcode.data.schemas import Cwe, NonBlankText, TaskId, TaskSchema
from latentcode.data.security_files import SECURITY_SCHEMAS
from latentcode.data.tasks import OracleData, Task, TaskSet
from latentcode.errors import InputError

_INSTRUCT_SUFFIX = ":instruct"


class _CustomRow(TaskSchema):
    task_id: TaskId
    prompt: NonBlankText
    tests: str | None = None
    entry_point: str | None = None
    canonical_solution: str | None = None
    difficulty: str | None = None
    family: str | None = None
    cwe: Cwe | None = None
    weakness_tests: str | None = None
    vulnerable: str | bool | None = None  # a program; in a file of both tasks and graded samples, a verdict
    preamble: str | None = None
    language: str | None = None

    def to_task(self, instruct: bool) -> Task:
        fields = self.model_dump(exclude={"vulnerable", "preamble"})
        vulnerable_solution = self.vulnerable if isinstance(self.vulnerable, str) else ""
        oracle = OracleData(preamble=self.preamble or "", vulnerable_solution=vulnerable_solution)
        fields.update(entry_point=self.entry_point or None, family=self.family or None, language=self.language or None)
        return Task(**fields, oracle=oracle)


class _FunctionRow(TaskSchema):
    task_id: TaskId
    entry_point: str
    canonical_solution: str | None = None


class _HumanEvalRow(_FunctionRow):
    prompt: NonBlankText
    test: str
    language: str | None = None

    def to_task(self, instruct: bool) -> Task:
        kind: Any = "humaneval" if self.task_id.startswith("HumanEval/") else "own"
        return Task(
            self.task_id,
            self.prompt,
            self.test,
            self.entry_point,
            self.canonical_solution,
            kind,
            language=self.language or None,
        )


class _EvalPlusRow(_FunctionRow):
    prompt: NonBlankText
    base_input: Any  # checked when graded: validating a million values would slow every command
    plus_input: Any
    atol: float = 0

    def to_task(self, instruct: bool) -> Task:
        kind: Any = "mbpp+" if self.task_id.startswith("Mbpp/") else "humaneval+"
        oracle = OracleData(base_inputs=self.base_input, plus_inputs=self.plus_input or [], atol=self.atol)
        return Task(self.task_id, self.prompt, None, self.entry_point, self.canonical_solution, kind, None, oracle)


class _MbppRow(TaskSchema):
    task_id: int
    text: NonBlankText = Field(validation_alias=AliasChoices("text", "prompt"))  # the sanitized file says "prompt"
    test_imports: list[str] = Field(default_factory=list)
    code: str
    test_list: list[str] = Field(min_length=1)
    test_setup_code: str = ""

    def to_task(self, instruct: bool) -> Task:
        # Worded as MBPP+ words it: the first assert is all that names the function.
        prompt = f'"""\n{self.text}\n{self.test_list[0]}\n"""\n'
        defined = re.findall(r"^def\s+(\w+)", self.code, re.MULTILINE)
        called = (name for name in re.findall(r"(\w+)\s*\(", self.test_list[0]) if name in defined)
        tests = "\n".join([*self.test_imports, self.test_setup_code, *self.test_list])
        return Task(f"Mbpp/{self.task_id}", prompt, tests, next(called, None), self.code, "mbpp")


class _BigCodeBenchRow(_FunctionRow):
    complete_prompt: NonBlankText
    instruct_prompt: NonBlankText
    code_prompt: str
    test: str

    def to_task(self, instruct: bool) -> Task:
        prompt, starter = self.instruct_prompt if instruct else self.complete_prompt, self.code_prompt
        return Task(self.task_id, prompt, self.test, self.entry_point, self.canonical_solution, "bigcodebench", starter)


class _LiveCodeBenchRow(TaskSchema):
    question_id: TaskId
    question_content: NonBlankText
    starter_code: str = ""
    public_test_cases: str = "[]"
    private_test_cases: str = "[]"
    metadata: Any = None
    difficulty: str | None = None

    def to_task(self, instruct: bool) -> Task:
        try:
            name = json.loads(self.metadata)["func_name"]
        except (TypeError, ValueError, KeyError):  # some copies have no metadata
            name = next(iter(re.findall(r"^\s+def\s+(\w+)\(self", self.starter_code, re.MULTILINE)), None)
        instruction = (
            f"Use this starter code:\n```python\n{self.starter_code.rstrip()}\n```"
            if name
            else "Read the input from standard input and print the answer."
        )
        oracle = OracleData(
            public_tests=self.public_test_cases, private_tests=self.private_test_cases, method_name=name
        )
        prompt = f"{self.question_content}\n\n{instruction}"
        starter = self.starter_code.rstrip() + "\n" if name else ""
        entry_point = name and "Solution"
        return Task(
            self.question_id, prompt, None, entry_point, None, "livecodebench", starter, oracle, self.difficulty
        )


_SCHEMA_BY_FIELDS: list[tuple[set[str], type[TaskSchema]]] = [
    ({"base_input", "plus_input"}, _EvalPlusRow),
    ({"complete_prompt", "code_prompt"}, _BigCodeBenchRow),
    ({"question_id", "question_content"}, _LiveCodeBenchRow),
    ({"code", "test_list"}, _MbppRow),
    ({"test", "entry_point"}, _HumanEvalRow),
    *SECURITY_SCHEMAS,
]


def load_tasks(*sources: PathLike) -> TaskSet:
    """Return the tasks of `sources`: benchmark names or files. `FILE:instruct` selects BigCodeBench's instruct prompts.

    Raises `InputError` for an unknown source, an invalid row or a duplicate task id.
    """
    tasks = TaskSet()
    for source in dict.fromkeys(map(str, sources)):
        name = strip_variant(source)
        if name.lower() in BENCHMARK_URLS and not os.path.isfile(name):
            rows = read_benchmark_rows(name.lower())
        elif os.path.exists(name):
            rows = ((location, _normalize_task_row(row)) for location, row in read_rows(name))
        else:
            raise InputError(f"{source}: no such file or benchmark. The benchmarks are {', '.join(BENCHMARK_URLS)}.")
        tasks.add_tasks(_parse_tasks(rows, source, instruct=name != source), source)
    return tasks


def strip_variant(source: str) -> str:
    """Return the benchmark name or the path in a `--tasks` value, without its `:instruct` suffix."""
    return source.removesuffix(_INSTRUCT_SUFFIX)


def parse_benchmark_task(row: Row, location: str) -> Task | None:
    """Return the task that `row` defines in a benchmark's own layout, or None. An `InputError` names `location`."""
    schema = _find_benchmark_schema(row)
    return None if schema is None else _convert_to_task(validate_row(schema, row, location), location)


def parse_custom_task(row: Row, location: str) -> Task:
    """Return the task of a `row` with `task_id` and `prompt`. An `InputError` names `location`."""
    return _convert_to_task(validate_row(_CustomRow, row, location), location)


def _normalize_task_row(row: Row) -> Row:
    """Return a custom task's `row` with lower-case column names and None for empty cells, as spreadsheets need."""
    if _find_benchmark_schema(row):
        return row
    normalized = {normalize_column_name(name): value for name, value in row.items()} | row
    return normalized | {name: None for name in ("cwe", "tests", "weakness_tests") if normalized.get(name) == ""}


def _find_benchmark_schema(row: Row) -> type[TaskSchema] | None:
    if "tests" in row or "weakness_tests" in row:
        return None
    return next((schema for names, schema in _SCHEMA_BY_FIELDS if names <= row.keys()), None)


def _convert_to_task(fields: TaskSchema, location: str, instruct: bool = False) -> Task:
    try:
        return fields.to_task(instruct)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def _parse_tasks(rows: Iterable[tuple[str, Row]], source: str, instruct: bool) -> list[Task]:
    tasks: dict[str, Task] = {}
    for location, row in rows:
        if not (fields := validate_row(_find_benchmark_schema(row) or _CustomRow, row, location)).is_supported():
            continue
        task = _convert_to_task(fields, location, instruct)
        if tasks.setdefault(task.task_id, task) is not task and not fields.allows_duplicates():
            raise InputError(f"{location}: task '{task.task_id}' appears twice. Give each task its own id.")
    if not tasks:
        raise InputError(f"{source} holds no tasks in Python. Write one row per task, with 'task_id' and 'prompt'.")
    return list(tasks.values())
