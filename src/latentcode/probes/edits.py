"""Find the failing programs that differ from a passing one by one small edit, which locates their bug."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from latentcode.engine.passages import Passage, Span
from latentcode.engine.trie import Tokens, count_shared_tokens

_MAX_EDIT_TOKENS = 40  # on either side
_MAX_WINDOW_TOKENS, _TRAILING_TOKENS = 14, 3  # a model often reacts to a bug only in the next tokens


class Edit(NamedTuple):
    """The tokens at which a failing program differs from the passing program at index `parent`, in each of them."""

    parent: int
    span: Span
    parent_span: Span


def find_edit(passages: Sequence[Passage], index: int, parent_indexes: Sequence[int]) -> Edit | None:
    """Return the smallest edit that turns one of `parent_indexes` into the passage at `index`, if any is small."""
    tokens = passages[index].tokens
    edits = [Edit(parent, *_find_differing_spans(tokens, passages[parent].tokens)) for parent in parent_indexes]
    smallest = min(edits, key=_count_edit_tokens, default=None)
    return smallest if smallest and _count_edit_tokens(smallest) <= _MAX_EDIT_TOKENS else None


def get_trace_window(passage: Passage, span: Span) -> Span:
    """Return the rows of the trace of `passage` that stand for an edit at `span`. There is at least one."""
    assert passage.traced
    offset, stop = passage.traced[0], min(_get_window_stop(span), passage.traced[1])
    return max(min(span[0], stop - 1) - offset, 0), max(stop - offset, 1)


def truncate_passage(passage: Passage, span: Span) -> Passage:
    """Return only the tokens of `passage` that its edit at `span` needs. The parent has computed most of them."""
    assert passage.traced
    (start, stop), offset = get_trace_window(passage, span), passage.traced[0]
    traced = (offset + start, offset + stop)
    return replace(passage, tokens=passage.tokens[: traced[1]], spans=(), traced=traced)


def _find_differing_spans(first: Tokens, second: Tokens) -> tuple[Span, Span]:
    """A pure insertion or deletion gets the token after it on the shorter side."""
    start = count_shared_tokens(first, second)
    suffix_length = count_shared_tokens(first[start:][::-1], second[start:][::-1])
    return (start, max(start + 1, len(first) - suffix_length)), (start, max(start + 1, len(second) - suffix_length))


def _count_edit_tokens(edit: Edit) -> int:
    return max(stop - start for start, stop in (edit.span, edit.parent_span))


def _get_window_stop(span: Span) -> int:
    return min(span[1], span[0] + _MAX_WINDOW_TOKENS) + _TRAILING_TOKENS
