"""Remove a reply's reasoning and special tokens, and find the text inside its answer tags."""

import html
import re
from collections.abc import Iterator
from typing import NamedTuple

from latentcode.languages.python.lexing import mask_code_line
from latentcode.languages.python.syntax import check_syntax
from latentcode.languages.python.unfenced import is_prose

_REASONING_TAG = r"(?:\w{1,12}:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?|reflection|scratch_?pad|analysis)"
_ANSWER_TAG = r"(?:(?:final_)?(?:answer|solution)|(?:python_)?code|python|program|response|output|result|pre)"
_BRACKET_TAG = r"(?-i:PYTHON|CODE|ANSWER|SOLUTION|SOL|ANS)"
_ASSISTANT = r"(?:<\|start\|>assistant)?"
_PATTERNS = {
    "reasoning_start": rf"<{_REASONING_TAG}>|(?<![\w\])])\[{_REASONING_TAG}\]|◁think▷"
    r"|<\|(?:begin_of_thought|start_thinking|think)\|>"
    rf"|{_ASSISTANT}<\|channel\|?>(?:analysis|thought)|^Thinking\.\.\.$",
    "reasoning_end": rf"</{_REASONING_TAG}>|\[/{_REASONING_TAG}\]|◁/think▷|<\|(?:end_of_thought|end_thinking)\|>"
    rf"|{_ASSISTANT}<\|channel\|>final(?:<\|message\|>)?|<channel\|>|assistantfinal"
    r"|^\.\.\.done thinking\.$|\[BEGIN FINAL RESPONSE\]",
    "answer_start": rf"<{_ANSWER_TAG}(?: [^<>]{{0,80}})?>|(?<![\w\])])(?<![=,(] )\[(?:{_BRACKET_TAG}|(?-i:BEGIN))\]"
    r"|<\|(?:begin_of_(?:solution|box)|start_response)\|>|<!\[CDATA\[",
    "answer_end": rf"(?:\]\]>)?</{_ANSWER_TAG}>|\[/{_BRACKET_TAG}\]|^\[(?:DONE|END)\]|\[END FINAL RESPONSE\]|^\]\]>"
    r"|<\|(?:end_of_(?:solution|box)|end_response)\|>",
    "prompt_start": r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|start\|>)(?:user|system)"
    r"|(?-i:\[INST\])|<[|\uff5c](?:user|system)[|\uff5c]>",
    "prompt_end": r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|start\|>)(?:assistant|model)|\[/INST\]"
    r"|<[|\uff5c]assistant[|\uff5c]>",
    "turn_end": r"<[|\uff5c](?:im_end|endoftext|eot(?:_id)?|eom_id|end[\w▁]{0,30}|return|file_sep\w{0,9})"
    r"[|\uff5c]>(?!<\|start\|>)"
    r"|</s>|<(?:eos|eot|end_of_turn|turn\|)>",
    "token": r"<[|\uff5c][\w▁]{1,40}[|\uff5c]>|<(?:s|bos|pad|unk)>",
}
_MARKER = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()), re.IGNORECASE)
_MARKER_HINT = re.compile(r"[<\[◁]|hinking\.|assistantfinal")
_INLINE_CODE = re.compile(r"<code>(?!def |class )[^<]{0,200}</code>")  # a name that the prose mentions
_BOXED = re.compile(r"\\boxed\{")


class Answer(NamedTuple):
    text: str  # without reasoning, special tokens and tags
    tagged_text: str  # the part of `text` that was inside answer tags


def parse_answer(reply: str) -> Answer:
    """Return the answer in `reply`. A draft inside unfinished reasoning is not an answer."""
    if reply.startswith("analysis") and reply[8:9].isupper():  # harmony channels, decoded without special tokens
        reply = "<think>" + reply
    parts: list[tuple[str, bool]] = []  # text, and whether it is tagged
    hidden_until, tag_depth, has_text, has_reasoned, is_html = "", 0, False, False, False
    segments = list(_split_markers(reply))
    for index, (kind, text) in enumerate(segments):
        if kind == "text":
            if not hidden_until and (text.strip() or has_text):
                parts.append((html.unescape(text) if is_html and tag_depth else text, tag_depth > 0))
                has_text = True
        elif hidden_until:
            if kind == hidden_until or (hidden_until == "reasoning_end" and kind == "leading_answer_start"):
                hidden_until, tag_depth = "", int(kind == "leading_answer_start")
                has_reasoned |= kind == "reasoning_end"
        elif kind == "reasoning_start":
            hidden_until = "reasoning_end"
        elif kind == "reasoning_end":  # the chat template held the opening marker
            is_repeated = has_reasoned and index == len(segments) - 2 and not segments[-1][1].strip()
            if not is_repeated:
                parts, tag_depth, has_text, has_reasoned = [], 0, False, True
        elif kind in ("turn_end", "prompt_start") and has_text:
            break
        elif kind == "prompt_start":
            hidden_until = "prompt_end"
        elif kind.endswith("answer_start"):
            tag_depth += 1
            is_html |= text.lower().startswith("<pre")
        elif kind == "answer_end":
            tag_depth = max(tag_depth - 1, 0)
    text = "\n".join(part for part, _ in parts)
    tagged_text = "\n".join(part for part, is_tagged in parts if is_tagged)
    return Answer(text, _find_boxed(tagged_text or text) or tagged_text)


def _split_markers(reply: str) -> Iterator[tuple[str, str]]:
    """Yield (kind, text) for each marker outside a string literal or comment, and for the text around the markers."""
    text_start = line_start = 0
    open_quote, is_reasoning = "", False
    for line in reply.split("\n"):
        masked_line, open_quote = mask_code_line(line, open_quote)
        previous_end = len(line) - len(line.lstrip())
        content_end, is_heading = len(line.rstrip()), line.startswith("#")
        markers = list(_MARKER.finditer(line)) if _MARKER_HINT.search(line) else []
        is_code = bool(markers) and markers[0][0] != line.strip() and _is_statement(line)
        for marker in markers:
            kind, (start, end) = marker.lastgroup or "", marker.span()
            is_leading = start == previous_end or (start == previous_end + 1 and line[previous_end] == " ")
            is_masked = is_code or masked_line[start] != line[start]
            is_quoted = line[start - 1 : start] + line[end : end + 1] in ('""', "''", "``")
            # Reasoning may stop inside a draft's comment or unterminated docstring.
            ends_line = end == content_end and (is_reasoning or is_heading)
            ends_draft = kind == "reasoning_end" and (ends_line or (is_reasoning and is_leading))
            is_inside_sentence = not is_leading and end < content_end
            if kind == "reasoning_end":
                has_spaces = line[start - 1] + line[end : end + 1] == "  "
                is_inside_sentence &= not is_reasoning and has_spaces and line[end + 1 : end + 2].islower()
            if is_quoted or (is_masked and not ends_draft) or (kind.startswith("reasoning") and is_inside_sentence):
                continue
            if kind == "answer_start" and not is_leading and _INLINE_CODE.match(line, start):
                continue
            if kind.startswith("reasoning"):
                is_reasoning, open_quote = kind == "reasoning_start", ""
            if kind == "answer_start" and is_leading and "answer" in marker[0].lower():
                kind = "leading_answer_start"
            yield "text", reply[text_start : line_start + start]
            yield kind, marker[0]
            text_start, previous_end = line_start + end, end
        line_start += len(line) + 1
    yield "text", reply[text_start:]


def _is_statement(line: str) -> bool:
    """Return whether `line` is Python, in which `return [reason]` or `a<s>b` only looks like a marker."""
    statement = re.sub(r"^elif\b", "if", line.strip()) + " pass" * line.rstrip().endswith(":")
    return not check_syntax(f"async def f():\n {statement}") and (line[0].isspace() or not is_prose(line))


def _find_boxed(text: str) -> str:
    """Return the contents of the last `\\boxed{...}` in `text` that is outside a string literal, or ""."""
    if not _BOXED.search(text):
        return ""
    masked_lines, open_quote = [], ""
    for line in text.split("\n"):
        masked_line, open_quote = mask_code_line(line, open_quote)
        masked_lines.append(masked_line)
    masked_text, depth = "\n".join(masked_lines), 0
    start = max((box.end() for box in _BOXED.finditer(masked_text)), default=len(text))
    for index, character in enumerate(masked_text[start:], start):
        depth += (character == "{") - (character == "}")
        if depth < 0:
            return text[start:index]
    return text[start:]
