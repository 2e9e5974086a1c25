"""The implementation of `Language` for every entry of `GRAMMARS`."""

import re
from functools import lru_cache

from tree_sitter import Node

from latentcode.data.tasks import Task
from latentcode.languages.base import FailureReason, NormalizedCode, normalize_newlines
from latentcode.languages.plain_text import PlainTextLanguage
from latentcode.languages.replies import FENCE_LINE, is_prose, select_blocks
from latentcode.languages.treesitter import syntax
from latentcode.languages.treesitter.formatting import format_code
from latentcode.languages.treesitter.grammars import GRAMMARS, Grammar, get_text, parse_code
from latentcode.languages.treesitter.syntax import count_open_braces, find_definitions, split_lexemes

_REQUESTS_RESULT = re.compile(r"\breturn|>>>", re.IGNORECASE)
_STUB_BODY = re.compile(
    r"\{( (todo|unimplemented) ! \( [^()]*\)( ;)?| (throw|panic) [^;]*(?i:implemented|todo)[^;]*;?)? \}"
)
_CONSTANT_BODY = re.compile(r"\{ (return )?(- )?(\d+|true|false|null|nil|undefined|None|\"\"|\[ \]|\{ \})( ;)? \}")
_USAGE_BLOCK = re.compile(r"\s*(?:\$ |chmod |\./|bash |sh |sudo |(?i:create table|insert into)\b)")
_MAX_BLOCKS = 50


class TreeSitterLanguage(PlainTextLanguage):
    """Analyzes source with the grammar `name`, a key of `GRAMMARS`."""

    has_grammar = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.grammar = GRAMMARS[name]

    def get_starter_code(self, task: Task) -> str:
        return _find_starter(self.grammar, task.prompt) if task.starter is None else task.starter

    def get_entry_point(self, task: Task) -> str | None:
        if task.entry_point or not (starter := self.get_starter_code(task)):
            return task.entry_point
        return next(reversed(self._get_definitions(_close_braces(self.grammar, starter))), None)

    def check_syntax(self, code: str) -> str | None:
        return syntax.check_syntax(self.grammar, code)

    def normalize_code(self, code: str, entry_point: str | None = None) -> NormalizedCode:
        if (result := super().normalize_code(code, entry_point)).failure or self.grammar.style != "braces":
            return result
        if not re.search(r"[(={]|\breturn\b", result.code):  # `Sorry` and `N/A` are expressions
            return NormalizedCode("", FailureReason.EMPTY, "it holds no code")
        bodies = self._list_bodies(code, entry_point)
        is_stub = bool(bodies) and all(map(_STUB_BODY.fullmatch, bodies))
        if is_stub and (entry_point or result.code.count("(") <= len(bodies) + 1):  # no statement calls anything
            return NormalizedCode("", FailureReason.EMPTY, "the function has no body")
        return result

    def compute_features(self, code: str, task: Task) -> dict[str, bool]:
        if self.check_syntax(code):
            return {}
        entry_point = self.get_entry_point(task)
        bodies = self._list_bodies(code, entry_point)
        is_constant = bool(bodies) and all(map(_CONSTANT_BODY.fullmatch, bodies))
        return {
            # An unconfirmed syntax error is the same kind of evidence: the program probably cannot run.
            "undefined_name": self.grammar.is_reliable and parse_code(self.grammar, code).has_error,
            "no_entry_point": entry_point is not None and entry_point not in code,
            "no_result": is_constant and bool(_REQUESTS_RESULT.search(task.prompt)),
        }

    def _format_lines(self, code: str, entry_point: str | None) -> list[tuple[str, range]]:
        has_demo = entry_point in self._get_definitions(code) and str(entry_point).lower() != "main"

        def is_omitted(node: Node, parent: Node) -> bool:
            if node.type == "empty_statement":
                return parent.child_by_field_name("body") != node and parent.child_by_field_name("consequence") != node
            return (
                has_demo
                and (parent == root or "method" in node.type)
                and bool(re.match(self.grammar.demo, get_text(node)))
            )

        root = parse_code(self.grammar, code)
        return list(format_code(self.grammar, code, is_omitted))

    def _get_definitions(self, code: str) -> dict[str, Node]:
        return dict(find_definitions(parse_code(self.grammar, code)))

    def _list_bodies(self, code: str, entry_point: str | None) -> list[str]:
        """Return the space-separated tokens of the body of `entry_point`, or of every definition if it is None."""
        nodes = (node for name, node in self._get_definitions(code).items() if entry_point in (name, None))
        bodies = ((node.child_by_field_name("value") or node).child_by_field_name("body") for node in nodes)
        return [" ".join(text for text, _ in split_lexemes(self.grammar, get_text(body))) for body in bodies]

    def _find_program(self, reply: str, task: Task) -> str:
        starter, entry_point = self.get_starter_code(task), self.get_entry_point(task)
        # Any text is valid shell, and a fence is valid JavaScript: an empty template literal and the start of another.
        has_markup = (
            "```" in reply if self.grammar.style == "shell" else FENCE_LINE.match(reply) or reply.endswith("```")
        )
        is_program = not (has_markup or is_prose(reply.lstrip().partition("\n")[0]) or reply.lstrip()[:1] == "<")
        if is_program and not parse_code(self.grammar, reply).has_error:
            blocks = [reply]
        else:
            blocks = select_blocks(reply, self.name)[-_MAX_BLOCKS:]
        program = self._select_program(blocks, entry_point)
        if not (starter and program.strip()):
            return self._add_definitions(program, blocks)
        defined = self._get_definitions(_close_braces(self.grammar, program))
        is_body = count_open_braces(self.grammar, program) < 0 or not defined or program.lstrip("\n")[0].isspace()
        if is_body and entry_point not in defined:
            is_cut_off = count_open_braces(self.grammar, program) > 0
            return starter + program if is_cut_off else _close_braces(self.grammar, starter + program)
        return self._add_definitions(program, [*blocks, _close_braces(self.grammar, starter)])

    def _select_program(self, blocks: list[str], entry_point: str | None) -> str:
        """Return the last valid version of `entry_point` or, without one, of the longest block with definitions."""
        if len(blocks) == 1:
            return blocks[0]
        names = {block: self._get_definitions(block).keys() - {"main", "Main"} for block in blocks}
        longest = max(blocks, key=lambda block: (bool(names[block]), not _USAGE_BLOCK.match(block), len(block)))
        required = {entry_point} if any(entry_point in own for own in names.values()) else names[longest]
        versions = [block for block in blocks if required and required <= names[block]] or [longest]
        return max(reversed(versions), key=lambda block: not self.normalize_code(block, entry_point).failure)

    def _add_definitions(self, program: str, sources: list[str]) -> str:
        """Return `program` with the top-level definitions of `sources` that it uses and lacks."""
        for source in sources:
            own = self._get_definitions(program)
            if source is program or not own or self.grammar.style != "braces":
                continue
            used = set(re.findall(r"\w+", program)) - own.keys()
            helpers = [
                get_text(statement)
                for statement in parse_code(self.grammar, source).named_children
                if (names := dict(find_definitions(statement)).keys()) & used and not names & own.keys()
            ]
            first = next(node for node in parse_code(self.grammar, program).children if any(find_definitions(node)))
            lines = program.split("\n")
            program = "\n".join([*lines[: first.start_point.row], *helpers, *lines[first.start_point.row :]])
        return program


def _close_braces(grammar: Grammar, code: str) -> str:
    count = count_open_braces(grammar, code)
    return code.rstrip() + "\n}" * count + "\n" if count > 0 else code


@lru_cache(4096)
def _find_starter(grammar: Grammar, prompt: str) -> str:
    prompt = normalize_newlines(prompt)
    code = (select_blocks(prompt, grammar.name)[-1] if FENCE_LINE.search(prompt) else prompt).rstrip() + "\n"
    lexemes = split_lexemes(grammar, code)
    if not lexemes or lexemes[-1].text != "{":
        return ""
    lines = code.split("\n")
    return lines[lexemes[-1].line - 1] + "\n" if is_prose(lines[lexemes[0].line - 1]) else code
