"""Terminal output. Users' text is printed literally, never as markup or as control sequences."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentcode.cli.output_checks import check_output as check_output
from latentcode.cli.output_checks import list_sample_inputs as list_sample_inputs

if TYPE_CHECKING:
    from latentcode.data.sample_table import SampleTable
    from latentcode.reporting.document import Listing, Report

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters and lone surrogates as backslash escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_status(text: str) -> None:
    """Print `text` to standard error."""
    print(escape_control_characters(text), file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def emit_rows(rows: Sequence[Mapping[str, Any]], output: Path | None, as_json: bool) -> None:
    """Write `rows` to `output` if it is given, and to standard output if `as_json`."""
    from latentcode.data.io import write_rows
    from latentcode.data.verdict_guard import guard_verdicts

    if output:
        write_rows(output, guard_verdicts(output, rows))
    _report_rows(rows, len(rows), output, as_json)


def emit_table(table: SampleTable, output: Path | None, as_json: bool) -> None:
    """Like `emit_rows`, for the results in `table`."""
    if output:
        table.write_results(output)
    _report_rows(table.read_results(), table.row_count, output, as_json)


def _report_rows(rows: Iterable[Mapping[str, Any]], row_count: int, output: Path | None, as_json: bool) -> None:
    from latentcode.data.overwrite import find_descriptor

    if output:
        print_status(f"Wrote {format_count(row_count, 'row')} to {output}.")
    if as_json and not (output and find_descriptor(output) == 1):
        sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)


def publish_report(report: Report, directory: Path) -> None:
    """Write `report` to `directory`, and print its findings."""
    page = report.write_folder(directory)
    print(escape_control_characters("\n\n".join(report.findings)))
    print_status(f"\nThe report is {page}.")


def print_table(rows: Iterable[Mapping[str, Any]], title: str = "", max_rows: int = 40, row_count: int = 0) -> None:
    """Print `title` and the first `max_rows` of `rows`, without the columns that are empty in every row.

    `row_count` is the size of the whole table, if `rows` is only its start.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from latentcode.reporting.document import format_cell

    cells = [{name: escape_control_characters(format_cell(value)) for name, value in row.items()} for row in rows]
    columns = dict.fromkeys(name for row in cells for name in row)
    names = [name for name in columns if any(row.get(name) for row in cells)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in names:
        table.add_column(Text(name), overflow="fold")
    for row in cells[:max_rows]:
        table.add_row(*(Text(row.get(name, "")) for name in names))
    if title:
        print(escape_control_characters(title))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    if (omitted_count := max(len(cells), row_count) - max_rows) > 0:
        print(f"... and {omitted_count:,} more. Use -o FILE or --json for all of them.")


def print_listing(listing: Listing) -> None:
    """Print `listing`. A shaded line has a bar as well as a color, so the shading remains in a pipe."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    console.print(Text(escape_control_characters(f"\n{listing.title} ({listing.note})"), "bold"))
    for text, shade in listing.lines:
        if level := round(4 * shade):
            style = f"bright_white on rgb({60 + 35 * level},40,20)"
            console.print(Text.assemble(f"{'#' * level:>4} | ", (escape_control_characters(text), style)))
        else:
            print(f"     | {escape_control_characters(text).expandtabs()}")  # a hundred times faster than rich
