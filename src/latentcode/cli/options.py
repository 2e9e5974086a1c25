"""Options that several commands share."""

import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from latentcode.errors import InputError
from latentcode.settings import DEFAULT_MODEL

if TYPE_CHECKING:
    from latentcode.data.tasks import Task
    from latentcode.sandbox.pool import Sandbox

_TASKS = (
    "A benchmark (humaneval, humaneval+, mbpp, mbpp+, bigcodebench, livecodebench, synthetic, security) "
    "or a file. May repeat."
)
Tasks = Annotated[list[str], Option(metavar="NAME|FILE", help=_TASKS, show_default=False)]
OptionalTasks = Annotated[list[str] | None, Option(metavar="NAME|FILE", help=_TASKS)]
Spec = Annotated[Path | None, Option(metavar="FILE", help="The task, in words or as a function to complete.")]
Tests = Annotated[
    Path | None,
    Option(metavar="FILE", help="With one task: run these tests first; other evidence orders programs that tie."),
]
Model = Annotated[str | None, Option(metavar="NAME|DIRECTORY", help=f"A model. Default: {DEFAULT_MODEL}.")]
ProbeFile = Annotated[
    Path | None, Option(metavar="NAME|FILE", help="large (the default), small, or a probe made by `fit`.")
]
ProbeModel = Annotated[
    str | None, Option(metavar="NAME|DIRECTORY", help="A copy of the probe's model. Default: the one it names.")
]
Endpoint = Annotated[
    str | None, Option(metavar="URL", help="An OpenAI-compatible server. Its key is read from LATENTCODE_API_KEY.")
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda, cuda:N, mps, or split for all GPUs. Default: the fastest.")
]
Dtype = Annotated[
    str | None, Option(metavar="NAME", help="float32, bfloat16, float16, int8 or fastest. Default: by device and job.")
]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write the rows here, as JSON Lines.")]
TableOutput = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Write the rows here: .jsonl, .csv, .tsv or .parquet.")
]
Column = Annotated[
    list[str] | None,
    Option(metavar="FIELD=NAME", help="The column that holds a field, as in solution=my_answer. May repeat."),
]
ReportDirectory = Annotated[Path, Option("--output", "-o", metavar="DIRECTORY", help="Where to write the report.")]
AsJson = Annotated[bool, Option("--json", help="Print the rows as JSON Lines, and nothing else.")]
Python = Annotated[str | None, Option(metavar="PATH", help="The interpreter or environment to run tests in.")]
AllowRead = Annotated[list[Path] | None, Option(metavar="DIRECTORY", help="Tests may read this. May repeat.")]
Language = Annotated[
    str | None, Option(metavar="NAME", help="The programs' language. Default: from extensions, fences or the task.")
]
BuildCommand = Annotated[str | None, Option(metavar="COMMAND", help="Compiles {file} in the sandbox.")]
RunCommand = Annotated[str | None, Option(metavar="COMMAND", help="Runs a program that reads standard input.")]


def parse_columns(assignments: Sequence[str] | None) -> dict[str, str]:
    """Return the column name by field from the values of `--column`. Raises `InputError` for a malformed one."""
    from latentcode.data.column_names import validate_columns

    if malformed := [assignment for assignment in assignments or () if "=" not in assignment]:
        raise InputError(f"--column must be FIELD=NAME, as in --column solution={malformed[0]}.")
    return validate_columns(dict(assignment.split("=", 1) for assignment in assignments or ()))


def load_spec_task(spec: Path, tests: Path | None = None, programs: Sequence[Path] = ()) -> Task:
    """Return the task in the file `spec`, with any `tests` of `programs`. Raises `InputError` for an empty file."""
    from latentcode.data.io import read_text
    from latentcode.data.tasks import Task

    if not (prompt := read_text(spec)).strip():
        raise InputError(f"{spec} is empty. Describe the task in it.")
    return Task(spec.stem, prompt, **(load_test_fields(tests, programs) if tests else {}))


def load_test_fields(tests: Path, programs: Sequence[Path]) -> dict[str, Any]:
    """Return the `Task` fields for the file `tests`. Raises `InputError` if it is empty.

    If the tests import one of `programs`, by any suffix of its path, the import resolves to the candidate.
    """
    from latentcode.data.io import read_text
    from latentcode.data.tasks import OracleData

    if not (source := read_text(tests)).strip():
        raise InputError(f"{tests} is empty. Write the tests in it.")
    imported = set(re.findall(r"\b(?:from|import)\s+(\w+)", source))
    if len(programs) > 1:  # a candidate that happens to be random.py must not replace that module for all
        imported -= sys.stdlib_module_names
    else:  # the tests may import it dynamically
        imported |= {path.stem for path in programs}
    paths = [path.absolute().with_suffix("").parts for path in programs]
    names = {".".join(parts[start:]) for parts in paths for start in range(len(parts)) if parts[start] in imported}
    return {"tests": source, "oracle": OracleData(module_names=tuple(sorted(names)))}


def open_sandbox(
    is_needed: object,
    python: str | None,
    allow_read: list[Path] | None,
    build_command: str | None = None,
    run_command: str | None = None,
) -> AbstractContextManager[Sandbox | None]:
    """Return a context manager for a `Sandbox` with these settings if `is_needed`, and else for None."""
    if not is_needed:
        return nullcontext()
    from latentcode.sandbox.pool import Sandbox

    return Sandbox(python, allow_read or (), build_command=build_command, run_command=run_command)
