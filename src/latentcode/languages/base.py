"""The `Language` protocol, and the records and limits that all languages share."""

from enum import StrEnum
from typing import NamedTuple, Protocol

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task

MAX_PROGRAM_CHARACTERS = 2**20


class FailureReason(StrEnum):
    """Why a program has no canonical form, and therefore no score."""

    EMPTY = "empty"
    SYNTAX_ERROR = "does not parse"
    TOO_LONG = "too long"


class NormalizedCode(NamedTuple):
    """The canonical form of a program. Exactly one of `code` and `failure` is set."""

    code: str = ""
    failure: FailureReason | None = None
    detail: str = ""

    @property
    def error(self) -> str | None:
        """The message for `failure` and its `detail`, or None if there is no failure."""
        return f"{self.failure}: {self.detail}" if self.failure else None


class Language(Protocol):
    """Source analysis for one programming language. No method executes code or raises an error for invalid code."""

    name: str
    title: str  # as prompts and messages write it
    has_grammar: bool  # False if source is treated as plain text
    fence_tag: str  # the info string of a Markdown code block

    def extract_code(self, reply: str, task: Task, /) -> str:
        """Return the program in a model's `reply` to `task`, or "" if there is none."""

    def extract_sample_code(self, sample: Sample, /) -> str:
        """Return the program in `sample`, whose text is a function body, a program or a reply, or "" if it has none."""

    def get_starter_code(self, task: Task, /) -> str:
        """Return the code of `task` that ends in the signature to complete, or "" if there is none."""

    def get_entry_point(self, task: Task, /) -> str | None:
        """Return the name of the function that `task` requests, or None if it names none."""

    def get_reference_solution(self, task: Task, /) -> str | None:
        """Return the reference solution of `task` as a complete program, or None if it has none."""

    def check_syntax(self, code: str, /) -> str | None:
        """Return the syntax error in `code`, or None if it is valid."""

    def normalize_code(self, code: str, entry_point: str | None = None, /) -> NormalizedCode:
        """Return `code` in canonical form, without comments and, if it defines `entry_point`, without demo code."""

    def map_source_lines(self, code: str, entry_point: str | None, /) -> dict[int, range]:
        """Map each line of `normalize_code(code, entry_point)` that starts a statement to its lines in `code`."""

    def compute_features(self, code: str, task: Task, /) -> dict[str, bool]:
        """Return the static checks of `code` as a solution to `task`, or {} if it does not parse.

        True indicates a defect. The keys are `undefined_name`, `no_entry_point` and `no_result`, which means that the
        task asks for a return value and the function returns at most one constant.
        """


def normalize_newlines(text: str) -> str:
    """Return `text` with LF line endings and without a byte order mark."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
