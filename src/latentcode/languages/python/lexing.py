"""A line lexer for text that mixes prose and Python, which `tokenize` rejects. It runs in linear time."""

import keyword
import re
from itertools import pairwise

_LITERAL_START = re.compile(r"""#|\"\"\"|'''|["']""")
_STRING_REST = {quote: re.compile(rf"(?:\\.|(?!{quote})[^\\])*+{quote}") for quote in ('"""', "'''", '"', "'")}
_TOKEN = re.compile(r"""(?P<string>[rRbBfFtTuU]{0,2}"_*"?)|(?P<word>\w+)|\S""")
_KEYWORDS = frozenset([*keyword.kwlist, "match", "case", "type", "lazy"])


def mask_literals(line: str, open_quote: str = "") -> tuple[str, str]:
    """Return `line` with its strings and its comment masked, and the quote that is still open at its end.

    Offsets are preserved: a string becomes `"___"` and a comment `#___`. `open_quote` is the result for the previous
    line. An unterminated single-line string is not a literal, so the rest of that line is unchanged.
    """
    parts: list[str] = []
    position = 0
    while True:
        start = position
        if not open_quote:
            opening = _LITERAL_START.search(line, position)
            if not opening:
                return "".join(parts) + line[position:], ""
            parts.append(line[position : opening.start()])
            start, position, open_quote = opening.start(), opening.end(), opening[0]
            if open_quote == "#":
                return "".join(parts) + "#".ljust(len(line) - start, "_"), ""
        if not (closing := _STRING_REST[open_quote].match(line, position)):
            if len(open_quote) == 3 or line.endswith("\\"):
                return "".join(parts) + '"'.ljust(len(line) - start, "_")[: len(line) - start], open_quote
            return "".join(parts) + line[start:], ""
        position, open_quote = closing.end(), ""
        parts.append(('"'.ljust(position - start - 1, "_") + '"')[: position - start])


def count_adjacent_operands(masked_line: str) -> int:
    """Count pairs of operands with no operator between them in `masked_line`: prose has them and Python does not."""
    kinds = (None if token[0] in _KEYWORDS else token.lastgroup for token in _TOKEN.finditer(masked_line))
    return sum(bool(left and right and "word" in (left, right)) for left, right in pairwise(kinds))


def mask_code_line(line: str, open_quote: str = "") -> tuple[str, str]:
    """Like `mask_literals`, but return a line of prose unchanged, because its quotation marks start no string."""
    if not open_quote and not _LITERAL_START.search(line):
        return line, ""
    masked_line, next_quote = mask_literals(line, open_quote)
    return (line, "") if not open_quote and count_adjacent_operands(masked_line) else (masked_line, next_quote)
