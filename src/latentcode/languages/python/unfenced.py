"""Separate Python code from prose in a reply that has no fences."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from latentcode.languages.python.lexing import count_adjacent_operands, mask_literals
from latentcode.languages.python.syntax import check_syntax

_CLAUSE = re.compile(r"(?:else|finally)\s*:|(?:elif|except)\b.*:|[)\]}]")
_DEFINITION = re.compile(r"(?:async +)?def +\w+ *[(\[]|class +\w+ *[(:\[]")
_STATEMENT = re.compile(
    r"(?:(?:async +)?(?:def|for|with)|class|import|from|while|if|try|assert|print)\b|match .*:$|@\w|"
    r"[\w.]+(?:, ?\w+)* *[-+*/]?=|[\w.]+[(\[]"
)
_MARKUP = re.compile(r"[-*+•] |\d+[.)] |\*\*|[>|<$`~\\]|[-=*_]{3}|\[/?[A-Z ]+\]")
# `Thanks` and `Complexity: O(n)` compile, but they are not code.
_LABEL = re.compile(r"[A-Z][a-z]+(?:, \w+)*(?::[^=]*| \(.*\):?| (?:is|in|and|or|not) [^=]*)?|python3?|N/A")
_PUNCTUATION = re.compile(r"[.!?:]$|`|[^\w\x00-\x7f]")
_CALL_RESULT = re.compile(r"\w+\(.*\) (?:->|=>|→|returns|gives|outputs) ")
_SENTENCE_END = re.compile(r"(?<!\d)[.!?]$")
_INLINE_DEFINITION = re.compile(
    r"(?:[:.!] +|`)((?:(?:async )?def \w+[(\[]|class \w+[(:\[])[^`]*|(?<=: )(?:import|from) [^`]*)"
)


class Chunk(NamedTuple):
    text: str  # a top-level statement with its body, or a line of prose with the indented lines below it
    is_prose: bool


def is_prose(line: str) -> bool:
    """Return whether `line`, which is outside any statement, is natural language or markup.

    A line that is merely invalid Python is not prose, so that its syntax error is reported.
    """
    line = line.strip()
    masked_line, open_quote = mask_literals(line)
    code = masked_line.partition("#")[0].rstrip()
    if _LABEL.fullmatch(code) or _MARKUP.match(code):
        return True
    pair_count = count_adjacent_operands(code)
    if _STATEMENT.match(code):
        is_sentence = pair_count > 1 or bool(_SENTENCE_END.search(code)) or "`" in code
        is_sentence |= bool(_CALL_RESULT.match(code))
        is_sentence &= not (_DEFINITION.match(code) and code.endswith((":", ",", "(")))
    else:
        is_sentence = pair_count > 1 or bool(pair_count and code[0].isupper())
        is_sentence |= not open_quote and bool(_PUNCTUATION.search(code)) and not _CLAUSE.match(code)
    return is_sentence and bool(check_syntax(line)) and bool(check_syntax(line + "\n case _: pass"))


def split_chunks(text: str) -> list[Chunk]:
    """Split `text` at each unindented line that starts a statement or is prose. The chunks concatenate to `text`."""
    chunks: list[tuple[list[str], bool]] = [([], False)]
    open_quote, bracket_depth, is_continued, is_decorated = "", 0, False, False
    for line in re.findall(r".*\n|.+", text):
        is_nested = (
            open_quote or is_continued or (bracket_depth > 0 and not line.startswith(("def ", "async def ", "```")))
        )
        is_comment = line[0] == "#" and not chunks[-1][1]
        if not (is_nested or line[0].isspace() or is_comment):
            line_is_prose = is_prose(line)
            if line_is_prose or chunks[-1][1] or not (is_decorated or _CLAUSE.match(line)):
                chunks.append(([], line_is_prose))
            bracket_depth, is_decorated = 0, line[0] == "@"
        chunks[-1][0].append(line)
        if not chunks[-1][1]:
            masked_line, open_quote = mask_literals(line.rstrip("\n"), open_quote)
            bracket_depth += sum(map(masked_line.count, "([{")) - sum(map(masked_line.count, ")]}"))
            is_continued = masked_line.endswith("\\")
    return [Chunk("".join(lines), chunk_is_prose) for lines, chunk_is_prose in chunks if lines]


def find_unfenced_blocks(text: str) -> list[str]:
    """Return each run of code between the prose in `text`, in order. Indented runs keep their indentation."""
    chunks = [part for chunk in split_chunks(text) for part in _split_prose(chunk)]
    runs = ("".join(chunk.text for chunk in run) for prose, run in groupby(chunks, lambda c: c.is_prose) if not prose)
    return [run.rstrip().lstrip("\n") + "\n" for run in runs if run.strip()]


def remove_indent(block: str) -> str:
    """Remove the first line's indentation from each line of `block` that has it, unlike lines inside a docstring."""
    first_line = next((line for line in block.split("\n") if line.strip() and line.lstrip()[0] != "#"), "")
    indent = first_line[: len(first_line) - len(first_line.lstrip())]
    return "\n".join(line.removeprefix(indent) for line in block.split("\n")) if indent else block


def _split_prose(chunk: Chunk) -> Iterator[Chunk]:
    """Recover the code that starts inside a line of prose, or is indented below it."""
    if not chunk.is_prose:
        is_sentence = chunk.text[0].isspace() and is_prose(chunk.text.lstrip().partition("\n")[0])
        yield from split_chunks(chunk.text.lstrip()) if is_sentence else [chunk]
        return
    line, _, indented_text = chunk.text.partition("\n")
    yield Chunk(line + "\n", True)
    if (inline := _INLINE_DEFINITION.search(line)) and not check_syntax(code := f"{inline[1]}\n{indented_text}"):
        yield Chunk(code, False)
    elif indented_text.strip():
        parts = split_chunks(remove_indent(indented_text))
        yield from parts if any(part.is_prose for part in parts) else [Chunk(indented_text, False)]
        yield Chunk("", True)
