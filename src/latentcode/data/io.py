"""Read and write files. Errors name the file and line, and outputs are replaced atomically."""

import gzip
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from latentcode.data.delimited import write_delimited_rows
from latentcode.data.input_file import MAX_ROWS_BYTES, MAX_TEXT_BYTES, TABLE_EXTENSIONS, InputFile, get_extension
from latentcode.data.overwrite import find_descriptor, get_file_guard, is_redirect_target
from latentcode.errors import ArgumentTypeError, InputError, LatentcodeError

if TYPE_CHECKING:
    from latentcode.data.parquet import ArrowSource

PathLike = str | os.PathLike[str]
Row = dict[str, Any]

_PROTECTED_EXTENSIONS = {
    *(".py", ".pyw", ".ipynb", ".md", ".toml", ".traj", ".patch", ".diff", ".xlsx", ".xls", ".ods"),
    *TABLE_EXTENSIONS,
}


def read_text(path: PathLike) -> str:
    """Return the text of `path`, with any BOM and line endings. A Python file may declare another encoding.

    Raises `InputError` if the file is unreadable, is not text or exceeds `MAX_TEXT_BYTES`.
    """
    with InputFile(path, MAX_TEXT_BYTES) as file:
        return file.read_text()


def read_rows(path: PathLike) -> Iterator[tuple[str, Row]]:
    """Yield (location, row) for each row of a JSON Lines, JSON, CSV or TSV file (plain or gzipped) or a Parquet file.

    Raises `InputError` if `path` is unreadable, is malformed or exceeds `MAX_ROWS_BYTES`.
    """
    with InputFile(path, MAX_ROWS_BYTES) as file:
        yield from file.read_rows()


def validate_row[Model: BaseModel](model: type[Model], row: Mapping[str, Any], location: str) -> Model:
    """Return `row` as a `model`. Raises `InputError`, naming `location` and the first invalid field."""
    try:
        return model.model_validate(row)
    except ValidationError as error:
        cause = error.errors()[0]
        name = ".".join(map(str, cause["loc"]))
        if cause["type"] == "missing":
            raise InputError(f"{location}: no '{name}' field. Add it.") from None
        if cause["type"] == "extra_forbidden":
            raise InputError(f"{location}: '{name}' is unknown. Use: {', '.join(model.model_fields)}.") from None
        if isinstance(cause["input"], str) and not cause["input"].strip():
            raise InputError(f"{location}: '{name}' is blank. Fill it in.") from None
        raise InputError(f"{location}: '{name}' is unusable ({cause['msg']}). Correct it.") from None


def write_rows(path: PathLike, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write `rows` to `path` in the format that its extension names: .csv, .tsv, .parquet, or else JSON Lines.

    A name that ends in .gz is gzipped. `rows` may be an iterator of any length. Raises `InputError`, with `path`
    unchanged, if a row is not a mapping or holds a value that has no JSON form.
    """
    write_table(path, rows)


def write_table(path: PathLike, rows: Iterable[Mapping[str, Any]], source: "ArrowSource | None" = None) -> None:
    """Like `write_rows`. In a Parquet file, the columns that `source` has are copied from it, with their types."""
    check_output_extension(path, allow_tables=True)
    extension, lines = get_extension(path), map(_encode_row, rows, count())
    with replace_atomically(path) as temporary_path, ExitStack() as stack:
        file: Any = stack.enter_context(temporary_path.open("wb"))
        if Path(path).suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0))
        if extension not in TABLE_EXTENSIONS:
            file.writelines(lines)
            return
        # The header or the schema depends on every row, so the rows are read twice.
        (spool := stack.enter_context(tempfile.TemporaryFile())).writelines(lines)

        def read_spool() -> Iterator[Row]:
            spool.seek(0)
            return map(json.loads, spool)

        if extension == ".parquet":
            from latentcode.data.parquet import write_parquet_rows

            write_parquet_rows(file, read_spool, source)
        else:
            write_delimited_rows(file, read_spool, "\t" if extension == ".tsv" else ",")


def _encode_row(row: Mapping[str, Any], index: int) -> bytes:
    if not isinstance(row, Mapping):
        raise ArgumentTypeError(f"rows[{index}] must be a dict, such as Sample.to_row(), got {type(row).__name__}.")
    try:
        return (json.dumps(dict(row)) + "\n").encode()
    except TypeError as error:
        raise ArgumentTypeError(f"rows[{index}] has no JSON form ({error}). Convert that value to a string.") from None


def write_bytes(path: PathLike, data: bytes) -> None:
    """Replace `path` with `data` atomically."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` only if the block succeeds.

    A file descriptor, a FIFO or a device is never replaced or truncated: the finished file is copied into it.
    """
    get_file_guard().check_write(path)
    descriptor = find_descriptor(path)
    if descriptor is not None or (Path(path).exists() and not Path(path).is_file()):
        check_writable(path)
        with tempfile.TemporaryDirectory() as directory:
            (temporary_path := Path(directory, "draft")).touch()
            yield temporary_path
            # Reopening /dev/stdout would lose its offset and its append mode, so the descriptor is duplicated.
            destination = path if descriptor is None else os.dup(descriptor)
            with open(destination, "wb") as stream, temporary_path.open("rb") as source:
                shutil.copyfileobj(source, stream)
        return
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{secrets.token_hex(6)}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file)
        temporary_path.replace(target)
    except OSError as error:
        raise LatentcodeError(f"{path} could not be written ({error.strerror}). It is unchanged.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@contextmanager
def create_directory_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary directory that becomes `path` if the block succeeds. `path` must be absent or empty."""
    target = Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{path} already exists. Name a new or empty directory.")
    check_writable(temporary_path := target.with_name(f".{secrets.token_hex(6)}.part"))
    try:
        temporary_path.mkdir(parents=True)
        yield temporary_path
        temporary_path.replace(target)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def check_writable(path: PathLike) -> None:
    """Raise `InputError` if `path` cannot be written. Call it before the work that produces the output."""
    target = Path(path).absolute()
    if target.is_dir():
        raise InputError(f"{path} is a directory. Name a file to write.")
    if (descriptor := find_descriptor(path)) is not None:
        try:
            os.write(descriptor, b"")
        except OSError as error:
            raise InputError(f"{path} cannot be written ({error.strerror}). Name another output file.") from None
        return
    if is_redirect_target(target):
        raise InputError(f"{path} is also the target of a shell redirection, and would be lost. Use -o /dev/stdout.")
    is_writable = not target.exists() or os.access(target, os.W_OK)
    if target.is_file() or not target.exists():  # the temporary file is created in the directory of the resolved path
        directory = next(parent for parent in target.resolve().parents if parent.exists())
        is_writable = is_writable and directory.is_dir() and os.access(directory, os.W_OK)
    if not is_writable:
        raise InputError(f"{path} cannot be written. Name another output file.")


def check_output_extension(path: PathLike, allow_tables: bool = False) -> None:
    """Raise `InputError` if `path` has the extension of a format that is not written: it may be the user's file.

    With `allow_tables`, `path` may name CSV, TSV or Parquet.
    """
    resolved = path if find_descriptor(path) is not None else os.path.realpath(path)
    allowed = TABLE_EXTENSIONS & {get_extension(path)} if allow_tables else set()
    for name in (path, resolved):
        if (extension := get_extension(name)) in _PROTECTED_EXTENSIONS - allowed:
            hint = " To save a program that is printed, redirect it with >." * (extension == ".py")
            raise InputError(f"{name} would not be a {extension} file. Choose another ending: .jsonl for rows.{hint}")
