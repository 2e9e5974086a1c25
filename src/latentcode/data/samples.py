"""Candidate programs: the rows of tables, and the result files of the official harnesses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from latentcode.data.cells import decode_list
from latentcode.data.column_names import Columns, normalize_column_name
from latentcode.data.input_file import MAX_ROWS_BYTES, InputFile
from latentcode.data.io import PathLike, Row
from latentcode.data.output_columns import GRADE_COLUMNS, PREFIX, RANK_COLUMNS
from latentcode.data.overwrite import get_file_guard
from latentcode.data.row_parser import RowParser
from latentcode.data.tasks import Task, TaskSet
from latentcode.errors import InputError

TaskSource = TaskSet | Task | None  # tasks to look up by id, one task for all rows, or None if rows hold their own
_OUTPUT_NAMES = [prefix + name for name in (RANK_COLUMNS | GRADE_COLUMNS).names for prefix in ("", PREFIX)]


@dataclass(frozen=True, eq=False)
class Sample:
    """One candidate program for `task`. `row` is output only: code reads the typed fields."""

    task: Task
    text: str  # a whole program, a body or a chat reply
    passed: bool | None = None
    author: str = ""  # the model that wrote it
    is_completion: bool = False  # a `completion`, which follows the task's starter code
    row: Mapping[str, Any] = field(default_factory=dict, repr=False)  # as read; outputs keep every field
    stop_reason: str | None = None  # why generation ended, such as "cut off"; the row's `stopped`
    sample_index: int = 0  # among the samples generated for the task; the row's `sample`
    has_findings: bool = False  # an audit reported a weakness; the row's `findings`

    def to_row(self, **added: Any) -> Row:
        """Return the sample's row, with the fields in `added` added or replaced."""
        return {**(self.row or {"task_id": self.task.task_id, "solution": self.text}), **added}


class SampleRow(NamedTuple):
    """One program of a samples file, read without its task."""

    task_id: str
    text: str | None  # None if the row has no column of programs
    passed: bool | None
    vulnerable: bool | None


class SampleParser:
    """Turns rows into samples. `tasks`, `columns` and `require_prompt` are as in `load_samples`."""

    def __init__(self, tasks: TaskSource = None, columns: Columns | None = None, require_prompt: bool = True) -> None:
        self._tasks, self._require_prompt = tasks, require_prompt
        # Beside a prompt, `solution` is often the reference. Beside only a task id, it is the sample.
        self._row_parser = RowParser(columns, prefer_solution=isinstance(tasks, TaskSet) or not require_prompt)

    def parse_rows(
        self, rows: Iterable[tuple[str, Row]], source: str, author: str
    ) -> Iterator[tuple[Row, list[Sample]]]:
        """Yield each of the (location, row) pairs' rows with its samples, whose default author is `author`.

        Raises `InputError` for an invalid row, and at the end if `source` holds no samples or mostly references.
        """
        sample_count, reference_count, is_contradicted = 0, 0, False
        for location, row in rows:
            samples, _ = self.parse_row(row, location, author)
            sample_count += len(samples)
            for sample in filter(_is_reference_solution, samples):
                reference_count += 1
                # Grading the references themselves is a fair use. Failed verdicts or a second column are not that.
                has_other_program = not sample.is_completion and row.get("completion") not in (None, "", sample.text)
                is_contradicted |= sample.passed is False or has_other_program
            yield row, samples
        if not sample_count:
            raise _build_empty_error(source)
        if reference_count > max(sample_count / 2, 4) and is_contradicted:
            raise InputError(
                f"{source}: {reference_count} of {sample_count} programs are the task's reference, so the model's "
                "answers seem to be in another field. Name it with --column solution=NAME."
            )

    def parse_row(self, row: Row, location: str, author: str) -> tuple[list[Sample], bool]:
        """Return the samples of `row`, and whether it holds a list of them. An `InputError` names `location`."""
        parser = self._row_parser
        replies, task = parser.parse_replies(row, location), self._get_task(row, location)
        verdicts = parser.parse_verdicts(row, location, len(replies.texts) if replies.is_list else None)
        samples = []
        for index, (text, passed) in enumerate(zip(replies.texts, verdicts, strict=True)):
            sample_row = row
            if replies.is_list:
                names = [
                    *_OUTPUT_NAMES,
                    *parser.get_columns(row, "passed", location),
                    *parser.get_columns(row, "model", location),
                ]
                sample_row = row | _select_items(row, names, index, len(verdicts)) | {replies.column: text}
            model, stop_reason = parser.get_value(sample_row, "model", location), row.get("stopped")
            sample = Sample(
                task,
                text.removeprefix(task.benchmark.build_calibration_stub(task.starter)),  # published programs have it
                passed,
                author=model.strip() if isinstance(model, str) else author,
                is_completion=replies.is_completion,
                row=sample_row,
                stop_reason=stop_reason if isinstance(stop_reason, str) and stop_reason else None,
                sample_index=row["sample"] if isinstance(row.get("sample"), int) else index,
                has_findings=isinstance(findings := row.get(PREFIX + "findings", row.get("findings")), list)
                and bool(findings),
            )
            samples.append(sample)
        return samples, replies.is_list

    def _get_task(self, row: Row, location: str) -> Task:
        parser = self._row_parser
        if isinstance(self._tasks, Task):
            return self._tasks
        if self._tasks is None and self._require_prompt:
            return parser.parse_task(row, location)
        if self._tasks is None:
            prompt, language = parser.parse_prompt(row, location), parser.get_value(row, "language", location, str)
            return Task(parser.parse_task_key(row, location), prompt, language=language)
        if (task_id := parser.parse_task_id(row, location)) is None:
            raise InputError(f"{location}: no 'task_id' field. Add it, or omit --tasks if each row has its prompt.")
        return self._tasks.get_task(task_id, location)


def load_samples(
    path: PathLike, tasks: TaskSource = None, *, columns: Columns | None = None, require_prompt: bool = True
) -> list[Sample]:
    """Return the samples in `path`, in order. A row with a list of replies gives a sample for each.

    Args:
        path: A table, or a harness's result file.
        tasks: The tasks that the rows' ids name, or one task for all rows. By default each row holds its prompt.
        columns: The column of each field that lacks a usual name, as in `{"solution": "my_answer"}`.
        require_prompt: If False, and without `tasks`, a row needs only a program.

    Raises:
        InputError: A row is invalid, or its task id is unknown or ambiguous. The message names the line.
    """
    samples = []
    with InputFile(path, MAX_ROWS_BYTES) as file:
        parser = SampleParser(tasks, columns, require_prompt)
        for row, row_samples in parser.parse_rows(read_flat_rows(file, columns), file.name, get_file_author(path)):
            samples += row_samples
            if not row_samples or row_samples[0].row is not row:  # the samples' rows are not the file's
                get_file_guard().add_input(path, allow_update=False)
    return share_tests(samples)


def read_sample_rows(path: PathLike, columns: Columns | None = None) -> Iterator[tuple[str, Row, SampleRow]]:
    """Yield (location, row, fields) for each sample in `path`. Raises `InputError` if it has none."""
    parser, location = RowParser(columns), None
    with InputFile(path) as file:
        for location, row in read_flat_rows(file, columns):
            if not parser.parse_task_key(row, location):
                raise InputError(f"{location}: no 'task_id' field. Add it.")
            yield from ((location, row, fields) for fields in parse_sample_rows(parser, row, location))
    if location is None:
        raise _build_empty_error(file.name)


def parse_sample_rows(parser: RowParser, row: Row, location: str) -> list[SampleRow]:
    """Return the fields of each program in `row`, as `parser` reads them. An `InputError` names `location`."""
    replies = parser.parse_replies(row, location) if parser.get_columns(row, "solution", location) else None
    list_length = len(replies.texts) if replies and replies.is_list else None
    task_id, sample_rows = parser.parse_task_key(row, location), []
    for index, passed in enumerate(parser.parse_verdicts(row, location, list_length)):
        vulnerable = (row | _select_items(row, ["vulnerable"], index, list_length)).get("vulnerable")
        text = replies.texts[index] if replies else None
        sample_rows.append(SampleRow(task_id, text, passed, vulnerable if isinstance(vulnerable, bool) else None))
    return sample_rows


def read_flat_rows(file: InputFile, columns: Columns | None) -> Iterator[tuple[str, Row]]:
    """Yield (location, row) for each row of `file`, whose header may name `columns`, with harness results flattened."""
    for location, row in file.read_rows([normalize_column_name(name) for name in (columns or {}).values() if name]):
        yield from _flatten_results(row, location, file)


def get_file_author(path: PathLike) -> str:
    """Return the author of the samples in `path` that have no `model`: the file's name."""
    name = Path(path).name.partition(".json")[0].removesuffix(".gz")
    return name.removesuffix(".csv").removesuffix(".tsv").removesuffix(".parquet").removesuffix("_eval_results")


def share_tests(samples: list[Sample]) -> list[Sample]:
    """Return `samples` with each task that lacks tests replaced by its only other version that has them.

    A table may give a task's tests on one of its rows, and the task's samples must still be ranked together.
    """
    tested: dict[tuple[str, str, str | None], set[Task]] = defaultdict(set)
    for task in (sample.task for sample in samples if sample.task.tests):
        tested[task.task_id, task.prompt, task.language].add(task)

    def get_tested_sample(sample: Sample) -> Sample:
        task = sample.task
        versions = () if task.tests else tested.get((task.task_id, task.prompt, task.language), ())
        return replace(sample, task=next(iter(versions))) if len(versions) == 1 else sample

    return list(map(get_tested_sample, samples))


def _select_items(row: Row, names: Iterable[str], index: int, length: int | None) -> Row:
    """Return item `index` of each column in `names` that holds a list of `length`."""
    values = {name: decode_list(row[name]) for name in names if name in row}
    return {name: value[index] for name, value in values.items() if isinstance(value, list) and len(value) == length}


def _build_empty_error(source: str) -> InputError:
    return InputError(f"{source} holds no samples. Write one row each, with 'solution' and 'prompt' or 'task_id'.")


def _flatten_results(row: Row, location: str, file: InputFile) -> Iterator[tuple[str, Row]]:
    if isinstance(row.get("eval"), dict) and "task_id" not in row:  # EvalPlus and BigCodeBench
        get_file_guard().add_input(file.path, allow_update=False)  # flattening drops the outer fields
        for task_id, results in row["eval"].items():
            if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
                raise InputError(f"{file.name}, task {task_id}: expected a list of results. Grade the samples anew.")
            yield from ((f"{file.name}, task {task_id}", {"task_id": task_id, **result}) for result in results)
    elif isinstance(row.get("code_list"), list) and "question_id" in row:  # LiveCodeBench
        get_file_guard().add_input(file.path, allow_update=False)
        verdicts = row.get("graded_list") or [None] * len(row["code_list"])
        if not isinstance(verdicts, list) or len(verdicts) != len(row["code_list"]):
            raise InputError(f"{location}: 'graded_list' and 'code_list' differ in length. Correct them.")
        for code, passed in zip(row["code_list"], verdicts, strict=True):
            yield location, {"task_id": row["question_id"], "solution": code, "passed": passed}
    else:
        yield location, row


def _is_reference_solution(sample: Sample) -> bool:
    """Some published files keep the human reference in `solution`, and the model's answer elsewhere."""
    reference = "".join((sample.task.canonical_solution or "").split())
    return bool(reference) and "".join(sample.text.split()).endswith(reference)
