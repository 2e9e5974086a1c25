"""Rank the rows of a table: a data frame, a `datasets` table, or a file of any size."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from latentcode.data.column_names import Columns
from latentcode.data.frames import read_frame_rows, replace_columns
from latentcode.data.io import PathLike, Row, check_output_extension, check_writable
from latentcode.data.output_columns import GRADE_COLUMNS, RANK_COLUMNS
from latentcode.data.overwrite import get_file_guard, guard_files
from latentcode.data.sample_table import SampleTable
from latentcode.data.samples import Sample, TaskSource
from latentcode.ranking.ranked import Ranked
from latentcode.ranking.ranker import Ranker
from latentcode.sandbox.pool import Sandbox
from latentcode.scorers.run_options import RunOptions


def rank_table[Table](
    table: Table,
    ranker: Ranker | None = None,
    *,
    tasks: TaskSource = None,
    columns: Columns | None = None,
    explain: bool = False,
    sandbox: Sandbox | None = None,
    run: bool | RunOptions = False,
) -> Table:
    """Return a copy of `table` with the columns `score`, `rank`, `probability` and `evidence` added.

    Every row, column, type and index is kept. If the table has its own column of such a name, the new one is
    `latentcode_NAME`. A row with a list of replies gets a list in each new column.

    Args:
        table: A pandas data frame, a `datasets` Dataset, a pyarrow Table or a list of dicts.
        ranker: By default, `Ranker.load()`.
        tasks: As in `load_samples`.
        columns: As in `load_samples`.
        explain: As in `Ranker.rank_samples`.
        sandbox: Run each row's tests in it, as in `Ranker.rank_samples`.
        run: As in `Ranker.rank_samples`.

    Raises:
        InputError: `table` has another type, or a row is invalid. Every row is checked before the model loads.
    """
    with create_sample_table(tasks, columns, runs_tests=sandbox is not None) as samples:
        samples.add_rows(read_frame_rows(table), "table")
        add_ranks(samples, partial((ranker or Ranker.load()).rank_samples, explain=explain, sandbox=sandbox, run=run))
        return replace_columns(table, samples.read_added_columns(), samples.removed_names)


def rank_file(
    path: PathLike,
    output: PathLike,
    ranker: Ranker | None = None,
    *,
    tasks: TaskSource = None,
    columns: Columns | None = None,
    explain: bool = False,
    sandbox: Sandbox | None = None,
    run: bool | RunOptions = False,
) -> int:
    """Rank the table in `path` in constant memory, write it to `output`, and return the number of rows.

    The extensions name the formats. The other parameters are those of `rank_table`.

    Raises:
        InputError: A row is invalid, or `output` cannot be written or is the same file as `path`.
    """
    check_writable(output)
    check_output_extension(output, allow_tables=True)
    with guard_files(), create_sample_table(tasks, columns, runs_tests=sandbox is not None) as samples:
        get_file_guard().add_output(output)
        samples.add_file(path)
        add_ranks(samples, partial((ranker or Ranker.load()).rank_samples, explain=explain, sandbox=sandbox, run=run))
        samples.write_results(output)
        return samples.row_count


def create_sample_table(tasks: TaskSource, columns: Columns | None, runs_tests: bool) -> SampleTable:
    """Return an empty table for `tasks` and `columns`, which also gets verdicts if the ranking `runs_tests`."""
    return SampleTable(RANK_COLUMNS | GRADE_COLUMNS if runs_tests else RANK_COLUMNS, tasks, columns)


def add_ranks(
    table: SampleTable,
    rank_samples: Callable[[list[Sample]], Sequence[Ranked]],
    on_results: Callable[[list[Ranked]], None] | None = None,
) -> None:
    """Store the results of `rank_samples` in `table`. `on_results` gets each batch's, indexed by the input."""

    def rank_batch(samples: list[Sample], indices: list[int]) -> list[Row]:
        results = rank_samples(samples)
        if on_results:
            on_results([replace(result, index=index) for result, index in zip(results, indices, strict=True)])
        return [result.to_fields() for result in results]

    table.process_batches(rank_batch)
