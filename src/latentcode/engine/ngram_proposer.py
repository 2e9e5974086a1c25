"""Propose draft tokens for speculative decoding by n-gram lookup: programs repeat their prompts and themselves.

A decode step processes the draft together with the sequence's last token. Every token is still sampled as usual, so a
draft never changes the output, and each accepted draft token saves a forward pass.
"""

from collections.abc import Sequence

_PASS_OVERHEAD = 10  # the fixed cost of a forward pass, in tokens; measured on a CPU
_MEDIAN_MATCH_LENGTH = 2.5  # a match of this length continues with probability 0.5; measured on programs
_NGRAM_SIZES = (64, 32, 16, 8, 4, 2, 1)
_LOOKBACK_TOKENS = 8192


def propose_draft_tokens(tokens: Sequence[int], max_draft_tokens: int, batch_size: int) -> list[int]:
    """Return up to `max_draft_tokens` tokens that followed the longest repeated suffix of `tokens`.

    Stop when the estimated acceptance probability falls below the threshold for `batch_size`.
    """
    text = "".join(map(chr, tokens[-_LOOKBACK_TOKENS:]))  # for the speed of `rfind`
    ngram_size = next((size for size in _NGRAM_SIZES if text[-size:] in text[:-1]), 0)
    if not ngram_size:
        return []
    start, probability, draft = text.rfind(text[-ngram_size:], 0, -1) + ngram_size, 1.0, []
    for length, character in enumerate(text[start : start + min(max_draft_tokens, _PASS_OVERHEAD)], start=ngram_size):
        probability *= length / (length + _MEDIAN_MATCH_LENGTH)
        if probability < batch_size / (batch_size + _PASS_OVERHEAD):
            break
        draft.append(ord(character))
    return draft
