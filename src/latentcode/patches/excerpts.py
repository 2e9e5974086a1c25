"""The text that the model reads for a patch: its source changes, with their enclosing functions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from latentcode.patches.changes import Changes, compute_hunks
from latentcode.patches.diff import FileDiff, Hunk
from latentcode.patches.layout import Layout, Role, find_scratch_paths, is_generated
from latentcode.patches.repository import Tree

MAX_EXCERPT_CHARACTERS = 2000
_MAX_SOURCE_BYTES = 2**20  # a larger file counts as generated
_FUNCTION_CONTEXT = 60  # lines searched for the start and the end of an enclosing function
_FUNCTION_HEADER = re.compile(
    r"\s*+(?:(?:\w+ ){0,3}(?:def|function|func|fn|sub)\b"
    r"|(?!\W|(?:if|else|for|while|switch|catch|do|try)\b)[^(]*+\(.*\{\s*$)"
)
_COMMENT_LINE = re.compile(r"\s*(?:#(?![a-z\[])|//|$)")


@dataclass(frozen=True)
class Excerpt:
    """A patch's changes to source files."""

    text: str  # at most MAX_EXCERPT_CHARACTERS
    changed_code: str  # the added and removed lines, without comment lines and indentation
    paths: tuple[str, ...]
    is_truncated: bool  # whether `text` lacks changed lines


def list_file_diffs(base: Tree, changes: Changes, layout: Layout) -> list[FileDiff]:
    """Return the diffs of the text files among `changes` to `base`, with enough context for enclosing functions."""
    diffs = []
    for path, new in changes.items():
        if layout.get_role(path) is Role.SOURCE:
            old = base.read_file(path)
            old_text, new_text = (file.text if file else "" for file in (old, new))
            if max(len(old_text), len(new_text)) <= _MAX_SOURCE_BYTES and not is_generated(new_text or old_text):
                hunks = compute_hunks(old_text, new_text, _FUNCTION_CONTEXT)
                diffs.append(FileDiff(old and path, new and path, hunks=hunks))
    return diffs


def build_excerpt(diffs: list[FileDiff], layout: Layout, task: str) -> Excerpt:
    """Return the source changes in `diffs`, without the scratch scripts that `task` does not request.

    To fit the size limit, context shrinks from enclosing functions to three lines, then to none.
    """
    diffs = [diff for diff in diffs if diff.hunks and layout.get_role(diff.path) is Role.SOURCE]
    texts = {diff.path: "".join(_list_changed_code(diff)) for diff in diffs}
    new_diffs = [diff for diff in diffs if not diff.old_path]
    omitted = find_scratch_paths({diff.path for diff in new_diffs}, texts, task)
    omitted |= {diff.path for diff in new_diffs if is_generated("".join(diff.hunks[0].lines[:5]))}
    diffs = [diff for diff in diffs if diff.path not in omitted]
    diffs.sort(key=lambda diff: (not diff.old_path, not diff.new_path, diff.path))  # edits survive truncation
    for context in (None, 3, 0):
        text = "".join(line for diff in diffs for line in _format_diff(diff, context))
        if len(text) <= MAX_EXCERPT_CHARACTERS:
            break
    return Excerpt(
        text[:MAX_EXCERPT_CHARACTERS].rstrip().encode(errors="replace").decode(),
        "".join(texts[diff.path] for diff in diffs),
        tuple(dict.fromkeys(diff.path for diff in diffs)),
        len(text) > MAX_EXCERPT_CHARACTERS,
    )


def _list_changed_code(diff: FileDiff) -> Iterator[str]:
    lines = (line for hunk in diff.hunks for line in hunk.lines if line[0] != " ")
    return (f"{line[0]}{line[1:].strip()}\n" for line in lines if not _COMMENT_LINE.match(line, 1))


def _format_diff(diff: FileDiff, context: int | None) -> Iterator[str]:
    yield f"# {diff.path}\n"
    for hunk in diff.hunks:
        selected: set[int] = set()
        for index, line in enumerate(hunk.lines):
            if line[0] != " " and (context is not None or index not in selected):
                function = _find_function(hunk, index) if context is None else None
                margin = 3 if context is None else context
                selected.update(function or range(max(0, index - margin), min(len(hunk.lines), index + margin + 1)))
        for index in sorted(selected):
            if index - 1 not in selected:
                yield f"@@ {hunk.heading}".rstrip() + "\n"
            yield hunk.lines[index].rstrip() + "\n"


def _find_function(hunk: Hunk, index: int) -> range | None:
    """Return the indices of the function around line `index` of `hunk`. Indentation finds it in any language."""

    def measure_indent(position: int) -> int | None:
        """Return None for a blank line, and for the end of a signature that spans lines."""
        code = hunk.lines[position][1:].lstrip()
        return len(hunk.lines[position]) - len(code) if code and code[0] != ")" else None

    if (indent := measure_indent(index)) is None:
        return range(index, index + 1)
    for start in range(index, max(-1, index - _FUNCTION_CONTEXT - 1), -1):
        if (current := measure_indent(start)) is not None and (current < indent or start == index):
            indent = current
            if _FUNCTION_HEADER.match(hunk.lines[start][1:200]):
                break
    else:
        return None
    last = index
    for position in range(index + 1, min(len(hunk.lines), index + _FUNCTION_CONTEXT + 1)):
        if (current := measure_indent(position)) is not None:
            if current <= indent:
                return range(start, (position if hunk.lines[position][1:].lstrip()[0] == "}" else last) + 1)
            last = position
    return range(start, last + 1)
