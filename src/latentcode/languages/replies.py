"""Find the candidate code blocks in a reply, for a language other than Python."""

import re

from latentcode.languages.code_blocks import CodeBlock, find_code_blocks
from latentcode.languages.markers import parse_answer
from latentcode.languages.names import NEUTRAL_TAG, get_name

FENCE_LINE = re.compile(r"^[ \t>]*+(?:```|~~~)", re.MULTILINE)
_RELATED_LANGUAGES = {"javascript": "typescript", "typescript": "javascript", "c": "cpp", "cpp": "c"}
_PROSE = re.compile(
    r"(?:\*\*|#{2,} )?[A-Z][a-z',!]*+(?: [^\n;{}]*+)?(?<=[.:!?*])|#{2,} [^\n]*|(?:[-*]|\d+\.) [A-Z*`][^\n;{}]*"
)
# Generics and markup in code look like answer tags and special tokens, as in `Promise<Response>` and `Vec<S>`.
_TAG_IN_CODE = re.compile(r"<(?!/?think|[|\uff5c])|\[(?!/?THINK)")
_TAG_IN_TEXT = re.compile(r"(?<=[\w:])<(?=[A-Z])")
_ESCAPES = {"<": "\ufdd0", "[": "\ufdd1"}  # noncharacters


def find_blocks(reply: str) -> list[CodeBlock]:
    """Return the fenced blocks of `reply` that are outside its reasoning, or else its code without the prose."""
    lines, is_code = [], False
    for line in reply.split("\n"):
        is_code ^= line.count("```") % 2 == 1 or line.startswith("~~~")
        pattern = _TAG_IN_CODE if is_code and "```" not in line else _TAG_IN_TEXT
        lines.append(pattern.sub(lambda match: _ESCAPES[match[0]], line))
    answer = parse_answer("\n".join(lines))
    unescape = str.maketrans({escape: character for character, escape in _ESCAPES.items()})
    text = (answer.text if "```" in answer.text else answer.tagged_text or answer.text).translate(unescape)
    blocks = [block for block in find_code_blocks(text) if block.code.strip()] if re.search("```|~~~", text) else []
    # A reply to a prefilled prompt has only the closing fence.
    if len(FENCE_LINE.findall(text)) == 1 and (head := re.split(r"(?m)^```[ \t]*$", text)[0]) != text:
        blocks = (
            [CodeBlock("", code), *blocks] if (code := _remove_prose(head)).count("\n") > 1 or not blocks else blocks
        )
    return blocks or [CodeBlock("", _remove_prose(text))]


def select_blocks(reply: str, language: str) -> list[str]:
    """Return the code of the blocks in `reply` that are most likely to be in `language`, in order."""
    tiers: dict[int, list[str]] = {}
    for tag, code in find_blocks(reply):
        name = get_name(tag) if tag else ""
        is_other = bool(NEUTRAL_TAG.fullmatch(tag)) or name == "shell"
        tier = 0 if name == language else 1 if name in ("", _RELATED_LANGUAGES.get(language)) else 2 + is_other
        tiers.setdefault(tier, []).append(code)
    return tiers[min(tiers)]


def is_prose(line: str) -> bool:
    """Return whether `line` is an unindented sentence, heading or list item."""
    return bool(_PROSE.fullmatch(line.rstrip()))


def _remove_prose(text: str) -> str:
    """Return the lines from the first that is not prose up to the next paragraph of prose."""
    lines = text.split("\n")
    start = next((index for index, line in enumerate(lines) if line.strip() and not is_prose(line)), len(lines))
    is_comment = False
    for index in range(start, len(lines)):
        starts_paragraph = index > start and not lines[index - 1].strip()
        if starts_paragraph and is_prose(lines[index]) and not (is_comment or lines[index].startswith("#")):
            return "\n".join(lines[start:index])
        if "/*" in lines[index] or "*/" in lines[index]:
            is_comment = lines[index].rfind("/*") > lines[index].rfind("*/")
    return "\n".join(lines[start:])
