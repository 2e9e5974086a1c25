"""A table of samples of any size, processed task by task in constant memory.

The rows are validated and copied to a temporary SQLite database before any work starts. They are read back grouped by
task, wherever in the input a task's rows were, and are written with their results in input order.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from latentcode.data.column_names import Columns
from latentcode.data.input_file import InputFile, get_extension
from latentcode.data.io import PathLike, Row, write_table
from latentcode.data.output_columns import PREFIX, OutputColumns
from latentcode.data.samples import Sample, SampleParser, TaskSource, get_file_author, read_flat_rows, share_tests
from latentcode.data.temporary_database import open_temporary_database, translate_database_errors
from latentcode.data.verdict_guard import guard_verdicts

if TYPE_CHECKING:
    from latentcode.data.parquet import ArrowSource

log = logging.getLogger(__name__)
_BATCH_SIZE = 10_000  # samples; a batch ends only between tasks
_MAX_BATCH_CHARACTERS = 2**26
_TASK_FIELDS = ("language", "plain_text")  # one value for all the samples of a row
_SCHEMA = """
CREATE TABLE rows (id INTEGER PRIMARY KEY, task TEXT, first_sample INTEGER, data TEXT);
CREATE TABLE results (id INTEGER PRIMARY KEY, data TEXT);
"""


class SampleTable:
    """A context manager for the rows to which a command adds `output_columns`.

    `tasks` and `columns` are as in `load_samples`. Methods that add rows raise `InputError` for an invalid one.
    """

    def __init__(self, output_columns: OutputColumns, tasks: TaskSource = None, columns: Columns | None = None) -> None:
        self._columns, self.sample_count, self.row_count = columns, 0, 0
        self._changed_names: dict[str, None] = {}  # of the columns that were added, replaced or removed
        self._output_columns, self._parser = output_columns, SampleParser(tasks, columns)
        self._conflicts: set[str] = set()
        self._files: list[InputFile] = []
        self._stack = ExitStack()
        self._database = self._stack.enter_context(open_temporary_database(_SCHEMA))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add_file(self, file: PathLike | InputFile) -> None:
        """Add the rows of `file`, which stays open until the table is closed."""
        self._files.append(file := self._stack.enter_context(file if isinstance(file, InputFile) else InputFile(file)))
        self.add_rows(read_flat_rows(file, self._columns), file.name, get_file_author(file.path))

    def add_rows(self, rows: Iterable[tuple[str, Row]], source: str, author: str = "") -> None:
        """Add the (location, row) pairs in `rows`. `source` names them in errors, and `author` is the default one."""

        def encode_rows() -> Iterator[tuple[str, int, str]]:
            for row, samples in self._parser.parse_rows(rows, source, author):
                self._conflicts |= self._output_columns.find_conflicts(row)
                yield ascii(samples[0].task.task_id if samples else ""), self.sample_count, json.dumps([row, author])
                self.sample_count += len(samples)
                self.row_count += 1

        with translate_database_errors():
            self._database.executemany("INSERT INTO rows (task, first_sample, data) VALUES (?, ?, ?)", encode_rows())

    def count_tasks(self) -> int:
        """Return the number of distinct task ids."""
        with translate_database_errors():
            return self._database.execute("SELECT count(DISTINCT task) FROM rows WHERE task != ?", ["''"]).fetchone()[0]

    def process_batches(self, process: Callable[[list[Sample], list[int]], Sequence[Row]]) -> None:
        """Call `process(samples, their indices in the input)` on batches of whole tasks, and store what it returns.

        It returns the fields to add for each sample. A row with a list of replies gets a list in each field.
        """
        for name in sorted(self._conflicts):
            log.warning("The input has its own '%s' column, which is kept. Ours is '%s%s'.", name, PREFIX, name)
        processed_count = 0
        with translate_database_errors():
            for batch in self._read_batches():
                samples = share_tests([sample for _, _, row_samples, _ in batch for sample in row_samples])
                indices = [first + offset for _, first, row_samples, _ in batch for offset in range(len(row_samples))]
                fields = iter(process(samples, indices) if samples else ())
                results = [
                    (row_id, self._encode_fields(list(islice(fields, len(row_samples))), is_list))
                    for row_id, _, row_samples, is_list in batch
                ]
                self._database.executemany("INSERT INTO results VALUES (?, ?)", results)
                processed_count += len(samples)
                if len(samples) < self.sample_count:
                    log.info("%s of %s programs are done.", f"{processed_count:,}", f"{self.sample_count:,}")

    def _read_batches(self) -> Iterator[list[tuple[int, int, list[Sample], bool]]]:
        self._database.execute("CREATE INDEX IF NOT EXISTS rows_by_task ON rows (task)")
        batch, sample_count, character_count, remaining_count = [], 0, 0, self.sample_count
        for (task,) in self._database.execute("SELECT task FROM rows GROUP BY task ORDER BY min(id)"):
            query = "SELECT id, first_sample, data FROM rows WHERE task = ? ORDER BY id"
            for row_id, first_sample, data in self._database.execute(query, [task]):
                row, author = json.loads(data)
                samples, is_list = self._parser.parse_row(row, f"row {row_id}", author)
                batch.append((row_id, first_sample, samples, is_list))
                sample_count, character_count = sample_count + len(samples), character_count + len(data)
            # A short remainder joins the last batch: a check of a whole batch should not rest on a few samples.
            is_full = _BATCH_SIZE <= sample_count <= remaining_count - _BATCH_SIZE // 10
            if is_full or character_count >= _MAX_BATCH_CHARACTERS:
                yield batch
                batch, sample_count, character_count, remaining_count = [], 0, 0, remaining_count - sample_count
        if batch:
            yield batch

    def _encode_fields(self, fields: list[Row], is_list: bool) -> str:
        names = dict.fromkeys(name for sample_fields in fields for name in sample_fields)
        self._changed_names |= dict.fromkeys(self._output_columns.merge_fields({}, names, self._conflicts))
        if not is_list:
            return json.dumps(fields[0])
        lists = {name: [sample_fields.get(name) for sample_fields in fields] for name in names}
        return json.dumps(lists | {name: lists[name][0] for name in _TASK_FIELDS if name in lists})

    @property
    def removed_names(self) -> set[str]:
        """The columns of an earlier run that a row loses if this run has no value for them."""
        return set(self._output_columns.optional_names) - self._conflicts

    def read_results(self) -> Iterator[Row]:
        """Yield each row with its added fields, in input order."""
        with translate_database_errors():
            for data, fields in self._database.execute(
                "SELECT rows.data, results.data FROM rows JOIN results USING (id) ORDER BY id"
            ):
                yield self._output_columns.merge_fields(json.loads(data)[0], json.loads(fields), self._conflicts)

    def read_added_columns(self) -> dict[str, list[Any]]:
        """Return the values of each column that was added or replaced, in input order."""
        columns: dict[str, list[Any]] = {name: [] for name in self._changed_names}
        for row in self.read_results():
            for name, values in columns.items():
                values.append(row.get(name))
        return columns

    def write_results(self, path: PathLike) -> None:
        """Write the rows of `read_results` to `path`. Raises `InputError` if that would erase a verdict in it."""
        source = self._get_arrow_source() if get_extension(path) == ".parquet" else None
        write_table(path, guard_verdicts(path, self.read_results(), self._columns), source)

    def _get_arrow_source(self) -> "ArrowSource | None":
        """Return the unchanged columns with their types, if every row is from a Parquet file."""
        if not self._files or any(file.format != "parquet" for file in self._files):
            return None
        from latentcode.data.parquet import combine_files

        streams = [file.stream for file in self._files]
        return combine_files(streams, {*self._changed_names, *self.removed_names}, self.row_count)
