"""An open input: a file, a gzipped file, a pipe or standard input. It can be read any number of times."""

import gzip
import json
import os
import re
import sys
import tempfile
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from importlib.util import decode_source
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import IO, Any, Self

from latentcode.data.column_names import KNOWN_NAMES, normalize_column_name
from latentcode.data.delimited import find_header, parse_delimited_rows
from latentcode.data.json_rows import parse_json_rows
from latentcode.data.overwrite import get_file_guard
from latentcode.errors import InputError

STANDARD_INPUT = "-"
MAX_TEXT_BYTES = 2**20
MAX_ROWS_BYTES = 2 * 2**30  # held in memory at once; LiveCodeBench's largest file is 1.3 GB
TABLE_EXTENSIONS = {".csv", ".tsv", ".parquet"}
_FORMAT_BY_EXTENSION = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    ".parquet": "parquet",
}
_CODE = re.compile(r"^\W*(?:import|from|use|select)\s|^\s*(?:#|//|/\*|--)|\w\(|[={]", re.IGNORECASE)  # not a header
_ERROR_BY_EXTENSION = {
    ".py": "this is a program, not a file of rows. Name a table; `rank` takes programs with --task or --spec.",
    **dict.fromkeys((".tar", ".tgz", ".zip"), "this is an archive. Unpack it first."),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "this is a workbook. Save its sheet as CSV in UTF-8."),
}


def get_extension(path: str | os.PathLike[str]) -> str:
    """Return the extension of `path` in lower case, ignoring a final .gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def has_rows_extension(path: str | os.PathLike[str]) -> bool:
    """Return whether the extension of `path` names a format of rows."""
    return get_extension(path) in _FORMAT_BY_EXTENSION


class InputFile:
    """A context manager that opens `path`, or standard input for "-". Its methods raise `InputError`.

    A file larger than `max_bytes` once decompressed is refused before it is held in memory. With None, any size is
    streamed.
    """

    def __init__(self, path: str | os.PathLike[str], max_bytes: int | None = None) -> None:
        self.path, self._max_bytes = path, max_bytes
        self.name = "standard input" if str(path) == STANDARD_INPUT else str(path)
        get_file_guard().add_input("/dev/stdin" if str(path) == STANDARD_INPUT else path)
        with ExitStack() as stack, self._translate_errors():
            self.stream = self._open_stream(stack)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _open_stream(self, stack: ExitStack) -> IO[bytes]:
        is_standard_input = str(self.path) == STANDARD_INPUT
        stream: Any = sys.stdin.buffer if is_standard_input else stack.enter_context(open(self.path, "rb"))  # noqa: SIM115
        if is_standard_input or not os.path.isfile(self.path):  # a pipe cannot be read twice
            (spool := stack.enter_context(tempfile.TemporaryFile())).writelines(self._read_chunks(stream))  # noqa: SIM115
            (stream := spool).seek(0)
        self._check_size(os.fstat(stream.fileno()).st_size, self._max_bytes)
        if Path(self.path).suffix.lower() == ".gz" or (is_standard_input and stream.peek(2)[:2] == b"\x1f\x8b"):
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb"))
            if self._max_bytes:  # measured before it is kept, so that a small file cannot fill the memory
                deque(self._read_chunks(stream), maxlen=0)
        return stream

    def _read_chunks(self, stream: IO[bytes]) -> Iterator[bytes]:
        size = 0
        while chunk := stream.read(2**20):
            self._check_size(size := size + len(chunk), self._max_bytes)
            yield chunk

    def _check_size(self, size: int, limit: int | None) -> None:
        if limit and size > limit:
            raise InputError(f"{self.name} is larger than the limit of {limit // 2**20:,} MiB. Split or shorten it.")

    def _read_start(self, size: int) -> bytes:
        with self._translate_errors():
            self.stream.seek(0)
            return self.stream.read(size)

    @cached_property
    def format(self) -> str | None:
        """The format of the rows: "json", "delimited" or "parquet". Without a known extension, the content decides."""
        if known_format := _FORMAT_BY_EXTENSION.get(get_extension(self.path)):
            return known_format
        if (start := self._read_start(2**16)).startswith(b"PAR1"):
            return "parquet"
        text = start.decode(json.detect_encoding(start), errors="replace")
        if text.lstrip()[:1] in ("{", "["):
            return "json"
        first_line = next(iter(text.splitlines()), "")
        return (
            "delimited" if find_header([first_line], KNOWN_NAMES).known_count and not _CODE.search(first_line) else None
        )

    def has_rows(self) -> bool:
        """Return whether the content starts with a row that has a column of a usual name, as no program does."""
        try:
            _, row = next(self.read_rows()) if self.format else ("", {})
        except (InputError, StopIteration):
            return False
        return any(normalize_column_name(name) in KNOWN_NAMES for name in row)

    def read_text(self) -> str:
        """Return the whole text, of at most `MAX_TEXT_BYTES`."""
        self._check_size(len(data := self._read_start(MAX_TEXT_BYTES + 1)), MAX_TEXT_BYTES)
        try:
            is_source = ".py" in Path(self.path).suffixes
            text = decode_source(data) if is_source else TextIOWrapper(BytesIO(data), json.detect_encoding(data)).read()
        except (SyntaxError, UnicodeError, LookupError) as error:
            raise InputError(f"{self.name}: this is not UTF-8 text ({error}). Save it as UTF-8.") from None
        if "\0" in text:
            raise InputError(f"{self.name}: this holds null bytes, so it is binary or UTF-16. Save it as UTF-8.")
        return text

    def read_rows(self, column_names: Collection[str] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield (location, row) for each row. Normalized `column_names` help to find the header below a title."""
        if message := _ERROR_BY_EXTENSION.get(get_extension(self.path)):
            raise InputError(f"{self.name}: {message}")
        with self._translate_errors():
            if self.format == "parquet":
                yield from self._read_parquet_rows()
            elif self.format == "delimited" or (self.format is None and str(self.path) == STANDARD_INPUT):
                yield from parse_delimited_rows(partial(self._read_lines, ""), self.name, {*KNOWN_NAMES, *column_names})
            else:
                yield from parse_json_rows(self._read_lines("\n"), self.name, self._require_fits_memory)

    def _require_fits_memory(self) -> None:
        position = self.stream.tell()
        self._check_size(self.stream.seek(0, os.SEEK_END), MAX_ROWS_BYTES)
        self.stream.seek(position)

    def _read_lines(self, newline: str) -> Iterator[str]:
        encoding, line_number = json.detect_encoding(self._read_start(4)), 1
        self.stream.seek(0)
        # With surrogateescape, an invalid byte is found on its own line, not when its block is decoded.
        text_file = TextIOWrapper(self.stream, encoding, errors="surrogateescape", newline=newline)
        try:
            while line := text_file.readline(MAX_ROWS_BYTES + 1):
                self._check_size(len(line if line.isascii() else line.encode()), MAX_ROWS_BYTES)
                yield line
                line_number += 1
        except UnicodeError:
            message = f"{self.name}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8."
            raise InputError(message) from None
        finally:
            if not self.stream.closed:
                text_file.detach()  # or it would close the stream

    def _read_parquet_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        import pyarrow

        from latentcode.data.parquet import get_decoded_size, read_parquet_rows

        try:
            self._check_size(get_decoded_size(self.stream), self._max_bytes)
            for number, row in enumerate(read_parquet_rows(self.stream, self.name), start=1):
                yield f"{self.name}, row {number}", row
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{self.name} is not a whole Parquet file ({error}). Fetch it again.") from None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.name} is not a whole gzip file ({error}). Fetch or compress it again.") from None
        except IsADirectoryError:
            raise InputError(f"{self.name} is a directory. Name a file in it.") from None
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}. Check the path.") from None
