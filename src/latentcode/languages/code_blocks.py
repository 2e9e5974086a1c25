"""Find the fenced code blocks in a chat reply. Fences inside string literals are detected by Python's quoting rules."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from latentcode.languages.markers import parse_answer
from latentcode.languages.python.lexing import mask_code_line, mask_literals
from latentcode.languages.python.unfenced import is_prose

_FENCE = re.compile(r"`{3,}|^[ \t>]*+~{3,}")
_INFO_STRING = re.compile(r"[ \t]*+\{?\.?([\w+#-]*+)[\w.:/}-]*+[ \t]*+")
_PYTHON = re.compile(r"(?:i?python|py)\d*|")
_CODE_START = re.compile(r"(?:async +def|def|class|import|from|return|for)\s|try:|\"{3}|@\w|[\w.]+\(|\w+(?:, ?\w+)* = ")
_QUOTE_PREFIX = re.compile(r" *(?:> ?)+")


class CodeBlock(NamedTuple):
    language: str  # lower case; "" if the fence names none
    code: str


def strip_reasoning(reply: str) -> str:
    """Return `reply` without reasoning, special tokens and answer tags."""
    return parse_answer(reply).text


def find_python_blocks(text: str) -> list[str]:
    """Return the code of each Python or unlabeled block in `text`, in order."""
    return [block.code for block in find_code_blocks(text) if _PYTHON.fullmatch(block.language)]


def ends_inside_string(code: str) -> bool:
    """Return whether `code` ends inside a string literal, where a fence would be part of the program."""
    open_quote = ""
    for line in code.split("\n"):
        open_quote = mask_literals(line, open_quote)[1]
    return bool(open_quote)


def find_code_blocks(text: str) -> Iterator[CodeBlock]:
    """Yield the fenced blocks of `text`.

    Unlike CommonMark, a fence may share its line with code or prose, and may be closed by one of another length.
    A block may be unclosed, and the first may lack its opening fence, which a prefilled prompt holds.
    """
    lines: list[str] = []
    language: str | None = None  # None outside a block
    open_quote, quote_prefix, outer_count, is_first_fence = "", "", 0, True
    for line in text.split("\n"):
        if quote_prefix:
            line = line.removeprefix(quote_prefix) if line.strip("> ") else ""
        masked_line, open_quote = mask_code_line(line, open_quote)
        fences = list(_FENCE.finditer(masked_line))
        if not fences:
            lines.append(line)
            continue
        for index, fence in enumerate(fences):
            before = line[fences[index - 1].end() if index else 0 : fence.start()]
            is_last = index == len(fences) - 1
            after = line[fence.end() : None if is_last else fences[index + 1].start()]
            label, code = _parse_info_string(after)
            opens_python = bool(label and _PYTHON.fullmatch(label))
            if language is not None or (is_first_fence and not opens_python and not label and _ends_in_code(lines)):
                yield CodeBlock(language or "", "\n".join([*lines, "" if index else before]).rstrip() + "\n")
                outer_count += opens_python and language in ("markdown", "md")
                language, lines, quote_prefix, is_first_fence = None, [], "", False
                if not opens_python:
                    continue
            elif outer_count and not label:
                outer_count -= 1
                continue
            if code or not (before.strip(" >") and is_prose(after)) or after.strip().lower() == label:
                language, lines, is_first_fence = label, [code] if code else [], False
                quote_prefix = prefix[0] if (prefix := _QUOTE_PREFIX.match(line)) else ""
                open_quote = mask_literals(code)[1]
    if language is not None:
        yield CodeBlock(language, "\n".join(lines).rstrip() + "\n")


def _parse_info_string(text: str) -> tuple[str, str]:
    """Return the language that `text`, which follows a fence on its line, names, and any code after it."""
    if _CODE_START.match(text.lstrip()):
        return "", text.strip()
    info = _INFO_STRING.match(text)
    label, rest = (info[1].lower(), text[info.end() :]) if info else ("", text)
    return label, rest if _CODE_START.match(rest) else ""


def _ends_in_code(lines: list[str]) -> bool:
    code_lines = [line for line in lines if line.strip() and not line.startswith("#")]
    has_code = any(_CODE_START.match(line.lstrip()) and not is_prose(line) for line in code_lines)
    return has_code and (code_lines[-1][0].isspace() or not is_prose(code_lines[-1]))
