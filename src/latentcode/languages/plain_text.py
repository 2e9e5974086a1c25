"""The `Language` of programs that have no grammar, and the base of those that have one."""

import textwrap

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.languages.base import MAX_PROGRAM_CHARACTERS, FailureReason, NormalizedCode, normalize_newlines
from latentcode.languages.names import get_fence_tag, get_name, get_title
from latentcode.languages.replies import select_blocks


class PlainTextLanguage:
    """Treats source in the language `alias` as text: there is no syntax check, and comments affect the score."""

    has_grammar = False

    def __init__(self, alias: str) -> None:
        self.name, self.title, self.fence_tag = get_name(alias), get_title(alias), get_fence_tag(alias)

    def extract_code(self, reply: str, task: Task) -> str:
        reply = normalize_newlines(reply)
        return reply if len(reply) > MAX_PROGRAM_CHARACTERS else self._find_program(reply, task)

    def extract_sample_code(self, sample: Sample) -> str:
        return self.extract_code(sample.text, sample.task)

    def get_starter_code(self, task: Task) -> str:
        return task.starter or ""

    def get_entry_point(self, task: Task) -> str | None:
        return task.entry_point

    def get_reference_solution(self, task: Task) -> str | None:
        return self.extract_code(task.canonical_solution, task) if task.canonical_solution else None

    def check_syntax(self, code: str) -> str | None:
        return None

    def normalize_code(self, code: str, entry_point: str | None = None) -> NormalizedCode:
        if len(code) > MAX_PROGRAM_CHARACTERS:
            return NormalizedCode("", FailureReason.TOO_LONG, f"over {MAX_PROGRAM_CHARACTERS:,} characters")
        if error := self.check_syntax(code):
            return NormalizedCode("", FailureReason.SYNTAX_ERROR, error)
        text = textwrap.dedent("\n".join(line for line, _ in self._format_lines(code, entry_point)))
        return NormalizedCode(text) if text else NormalizedCode("", FailureReason.EMPTY, "it holds no code")

    def map_source_lines(self, code: str, entry_point: str | None) -> dict[int, range]:
        line_map, number = {}, 1
        for text, source_lines in self._format_lines(code, entry_point):
            if text.strip(" \t{}();"):
                line_map[number] = source_lines
            number += text.count("\n") + 1
        return line_map or {1: range(1, 2)}

    def compute_features(self, code: str, task: Task) -> dict[str, bool]:
        return {}

    def _find_program(self, reply: str, task: Task) -> str:
        if "```" not in reply and not reply.lstrip().startswith("<think"):  # prose cannot be told from code
            return reply
        return max(select_blocks(reply, self.name), key=len)

    def _format_lines(self, code: str, entry_point: str | None) -> list[tuple[str, range]]:
        """Return each line of the canonical form, with its lines in `code`."""
        lines = enumerate(code.split("\n"), start=1)
        return [(line.rstrip(), range(number, number + 1)) for number, line in lines if line.strip()]
