"""Remove the examples from a description, and nothing else: a lost requirement would inflate the effect of tests."""

import re
from collections.abc import Iterator

_LITERAL = r"""([-\d\[({'"]|True\b|False\b|None\b)"""
_SECTION_START = re.compile(
    rf"[\s#*\[]*((for |some |here are some )?(examples?|samples?)( usage| input| output)?( #?\d+)?[\s*\]]*(:.*)?$"
    rf"|input\s*:\s*({_LITERAL}|\w+\s*=)|\|.*\b(output|expected|result|returns?)\b.*\|)",
    re.IGNORECASE,
)
_SECTION_END = re.compile(
    r"[\s#*]*(notes?|constraints?|variables|args|returns|raises)\b[\s*]*(:|$)|\s*(def|class) ", re.I
)
_SENTENCE = re.compile(r"""[\s#]*(?!Explanation)[A-Za-z][^\d=>\[\]|]* [^\d=>\[\]|]*( [^\d=>\[\]|]*){2}$""")
_PARENTHETICAL = re.compile(r"\s*\((e\.g|for example|for instance)\b([^()]|\([^()]*\))*\)", re.IGNORECASE)
# Matches to the end of the sentence or paragraph.
_CLAUSE = re.compile(
    r",?[ \t]*\b(e\.g\.?|for\s+example|for\s+instance)[\s,:].*?(\.(?=\s|$)|(?=\n\s*\n|\s*\Z))", re.I | re.S
)
_EMPTY_BLOCK = re.compile(r"^[ \t]*```\w*\s*```[ \t]*$", re.MULTILINE)


def remove_examples(text: str, function_name: str) -> str:
    """Return `text` without usage examples of `function_name`.

    Trailing whitespace is preserved, because it may indent the closing quotes of a docstring.
    """
    body = text.rstrip()
    filtered = "\n".join(_filter_lines(body.split("\n"), function_name))
    filtered = _CLAUSE.sub(lambda match: "." if match[0].startswith(",") else "", _PARENTHETICAL.sub("", filtered))
    return re.sub(r"\n\s*\n\s*\n", "\n\n", _EMPTY_BLOCK.sub("", filtered)).rstrip() + text[len(body) :]


def _filter_lines(lines: list[str], function_name: str) -> Iterator[str]:
    call_prefix = rf"\b{re.escape(function_name)}\s*\(\s*"
    call = re.compile(rf"{call_prefix}({_LITERAL}|\w+\s*=\s*{_LITERAL}.*\)`?\s*(=|->|➞|returns|gives|should))")
    recurrence = re.compile(rf"{call_prefix}[a-z]\w*\).*{call_prefix}[a-z]\w*\s*[-+/]")
    in_section = in_doctest = had_section = False
    for index, line in enumerate(lines):
        if _SECTION_START.match(line) or (had_section and re.match(rf"\s*\w+ = {_LITERAL}", line)):
            in_section = had_section = True
        elif _SECTION_END.match(line) or (_SENTENCE.match(line) and not in_doctest and not call.search(line)):
            in_section = in_doctest = False
        in_doctest = bool(line.strip()) and (in_doctest or line.lstrip(" \t#").startswith(">>>"))
        if in_section or in_doctest:
            yield from [""] * (not line.strip())
        elif not (match := call.search(line)) or any(map(recurrence.search, lines[index : index + 6])):
            yield line  # a call just before a recurrence is its base case
        elif sentences := re.match(r".*[\w)`]\.(?<!e\.g\.)\s", line[: match.start()]):
            yield sentences[0].rstrip()
        else:
            in_section = line.count("(") > line.count(")")  # the call continues on the next line
