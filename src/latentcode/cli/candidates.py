"""The inputs of `rank`: program files, directories, tables and standard input, and the task that they share."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from latentcode.cli import options
from latentcode.cli.output import format_count, print_status
from latentcode.errors import InputError

if TYPE_CHECKING:
    from latentcode.data.input_file import InputFile
    from latentcode.data.tasks import Task

_SUPPORT_FILE_PATTERNS = ("test_*.py", "*_test.py", "conftest.py", "__init__.py", "readme*", "license*")
_SKIPPED_DIRECTORIES = ("__pycache__", "node_modules")


class Candidates(NamedTuple):
    """The inputs of one command. Only one of the two lists has items."""

    programs: list[tuple[Path, str]]  # each with its text
    tables: list[Path | InputFile]


def expand_paths(paths: Sequence[Path] | None, has_task: bool, *excluded: Path | None) -> list[Path]:
    """Return `paths` with each directory replaced by its candidates other than `excluded`, or standard input if none.

    Those are programs if `has_task`, and tables otherwise. Raises `InputError` if there are none.
    """
    if not paths and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Name the candidates: programs with --task TEXT or --spec FILE, or a table.")
    excluded_paths = {path.resolve() for path in excluded if path}
    return [
        file
        for path in paths or [Path("-")]
        for file in (_list_directory(path, has_task, excluded_paths) if path.is_dir() else [path])
    ]


def _list_directory(directory: Path, has_task: bool, excluded_paths: set[Path]) -> list[Path]:
    from latentcode.data.input_file import has_rows_extension
    from latentcode.languages.names import get_name, is_known_language

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}. Make it readable, or name the candidates' files.")

    files = []
    for parent, children, names in directory.walk(on_error=raise_input_error):
        children[:] = [name for name in children if _is_searched(parent / name)]
        files += [parent / name for name in names if name[0] != "." and (parent / name).is_file()]
    files = sorted(file for file in files if file.resolve() not in excluded_paths)
    tables = list(filter(has_rows_extension, files))
    others = [file for file in files if not has_rows_extension(file) and not _is_support_file(file)]
    sources = [file for file in others if file.suffix and is_known_language(get_name(file.suffix[1:].lower()))]
    if not (selected := (sources or others or tables) if has_task else tables):
        fix = "Name the task with --task TEXT or --spec FILE" if others else "Name another directory"
        raise InputError(f"{directory} holds no {'candidates' if has_task else 'tables'}. {fix}.")
    if skipped := sorted(set(files) - set(selected)):
        print_status(f"Skipped {format_count(len(skipped), 'file')} in {directory}, such as {skipped[0].name}.")
    return selected


def _is_searched(directory: Path) -> bool:
    is_environment = os.path.exists(directory / "pyvenv.cfg")
    return not (directory.name[0] == "." or directory.name in _SKIPPED_DIRECTORIES or is_environment)


def _is_support_file(file: Path) -> bool:
    return any(file.match(pattern, case_sensitive=False) for pattern in _SUPPORT_FILE_PATTERNS)


def open_candidates(paths: Sequence[Path], has_task: bool, stack: ExitStack) -> Candidates:
    """Return `paths` as tables or, if `has_task`, possibly as programs. `stack` closes standard input's copy.

    Raises `InputError` if both kinds are present, or if programs have no task.
    """
    from latentcode.data.input_file import STANDARD_INPUT, InputFile, has_rows_extension
    from latentcode.data.io import read_text
    from latentcode.languages.names import get_name, is_known_language

    if list(map(str, paths)).count(STANDARD_INPUT) > 1:
        raise InputError("Standard input can be read only once. Give - once.")
    candidates = Candidates([], [])
    for path in paths:
        if str(path) == STANDARD_INPUT or (path.exists() and not path.is_file()):  # a pipe has no extension
            file = stack.enter_context(InputFile(path))
            if has_task and not file.has_rows():
                candidates.programs.append((path, file.read_text()))
            else:
                candidates.tables.append(file)
        elif has_task and not has_rows_extension(path):
            candidates.programs.append((path, read_text(path)))
        elif path.suffix and is_known_language(get_name(path.suffix[1:].lower())):
            raise InputError(f"{path}: this is a program. Give its task with --task TEXT or --spec FILE.")
        else:
            candidates.tables.append(path)
    if candidates.programs and candidates.tables:
        raise InputError(f"{candidates.programs[0][0]} is a program, and another input is a table. Rank them apart.")
    return candidates


def load_shared_task(text: str | None, spec: Path | None, tests: Path | None, programs: Sequence[Path]) -> Task | None:
    """Return the task that `--task` or `--spec` gives to all `programs`, with any `tests`, or None if neither does."""
    from latentcode.data.tasks import Task

    if spec:
        return options.load_spec_task(spec, tests, programs)
    if text is None:
        return None
    if not text.strip():
        raise InputError("--task is empty. Describe the task in it.")
    if " " not in text and os.path.isfile(text):
        raise InputError(f"--task takes the task's text, and {text} is a file. Use --spec {text}, or --tasks {text}.")
    return Task("task", text, **(options.load_test_fields(tests, programs) if tests else {}))
