"""Incremental conversion of generated tokens to text, with stop sequences."""

from collections.abc import Callable, Sequence


class Detokenizer:
    """The text of one completion: `prefix`, then the output of `decode` up to the first of `stop_sequences`."""

    def __init__(self, decode: Callable[[list[int]], str], stop_sequences: Sequence[str], prefix: str) -> None:
        self._decode, self._stops, self._prefix, self._sent_length = decode, stop_sequences, prefix, 0
        self.text, self.token_count, self.is_truncated = "", 0, False

    def should_stop(self, tokens: list[int]) -> bool:
        """Update `text` from all the `tokens` generated so far, and return whether they contain a stop sequence."""
        text = self._decode(tokens)
        end = min((text.index(stop) for stop in self._stops if stop in text), default=None)
        self.text = self._prefix + text[:end]
        return end is not None

    def get_delta(self, token_count: int, finish_reason: str | None) -> str:
        """Record `token_count` and `finish_reason`, and return the text that no earlier call returned.

        Until the completion finishes, a partial character or a prefix of a stop sequence is withheld.
        """
        self.token_count, self.is_truncated, text = token_count, finish_reason == "length", self.text
        if not finish_reason:
            text = text.rstrip("\ufffd")
            overlaps = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
            text = text[: len(text) - max(overlaps, default=0)]
        delta, self._sent_length = text[self._sent_length :], max(self._sent_length, len(text))
        return delta
