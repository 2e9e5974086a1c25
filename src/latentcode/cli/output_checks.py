"""Checks that an output loses no data. Commands run them before their work, wherever the answer is known by then."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from latentcode.errors import InputError

_CHECKPOINT_PATTERNS = ("model*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt")


@dataclass(frozen=True)
class UpdatableInput:
    """An input that the output may replace, because the command keeps all its rows and fields."""

    path: Path


def check_output(output: Path | None, *inputs: str | Path | UpdatableInput | None, allow_tables: bool = False) -> None:
    """Reserve `output` for the running command, and raise `InputError` if it cannot be written or would lose data.

    `inputs` are paths or `--tasks` values. Any other file that the command reads through `data.io` is checked when
    it is opened. If `output` names standard output, the command's tables and summaries go to standard error.
    With `allow_tables`, it may be CSV, TSV or Parquet.
    """
    from latentcode.data.io import check_output_extension, check_writable
    from latentcode.data.overwrite import find_descriptor, get_file_guard
    from latentcode.data.task_files import strip_variant

    if output is None:
        return
    check_writable(output)
    guard, in_place = get_file_guard(), False
    for source in filter(None, inputs):
        if isinstance(source, UpdatableInput):
            in_place = output.is_file() and source.path.is_file() and output.samefile(source.path)
        else:
            guard.add_input(strip_variant(source) if isinstance(source, str) else source)
    descriptor = find_descriptor(output)
    guard.add_output(output, in_place=in_place and descriptor is None)
    check_output_extension(output, allow_tables)
    if descriptor == 1:
        sys.stdout = sys.stderr  # `cli.main` restores it


def check_new_file(output: Path | None) -> None:
    """Reserve `output` for source code. Raise `InputError` if it exists, because the user may have edited it."""
    from latentcode.data.io import check_writable
    from latentcode.data.overwrite import get_file_guard

    if output is not None:
        check_writable(output)
        if output.is_file():
            raise InputError(f"{output} exists, and would be lost. Remove it, or name another file.")
        get_file_guard().add_output(output, in_place=False)


def check_stdout_free(output: Path | None, as_json: bool) -> None:
    """Raise `InputError` if `output`, which is not a file of rows, would share standard output with `--json`."""
    from latentcode.data.overwrite import find_descriptor

    if as_json and output and find_descriptor(output) == 1:
        raise InputError(f"{output} and --json both write to standard output. Name a file, or omit --json.")


def check_report_directory(output_directory: Path) -> None:
    """Like `check_output`, for the files of a report. Those of an earlier report may be replaced."""
    from latentcode.reporting.document import check_report_files

    check_output(output_directory / "report.html")
    check_output(output_directory / "settings.json")
    check_report_files(output_directory, ["report.html", "settings.json"])


def list_model_files(model: str | None) -> list[Path]:
    """Return the checkpoint files of `model` as inputs for `check_output`, if it is a local directory."""
    if not (model and os.path.isdir(model)):
        return []
    return [path for pattern in _CHECKPOINT_PATTERNS for path in Path(model).glob(pattern)]


def list_sample_inputs(*samples: Path) -> list[Path | UpdatableInput]:
    """Return `samples` as inputs for `check_output`. A single JSON Lines file may be updated in place."""
    return [UpdatableInput(samples[0])] if len(samples) == 1 and ".jsonl" in samples[0].suffixes else list(samples)
