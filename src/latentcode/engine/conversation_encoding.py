"""Tokenize conversations through the model's chat template. Control token text in a message stays plain text."""

import copy
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from pydantic_core import from_json

from latentcode.engine.chat_template import TEMPLATE_ERRORS, ChatTemplate
from latentcode.engine.trie import Tokens
from latentcode.errors import InputError

_PLACEHOLDER = "LATENTCODExTURN"
_SPLIT_MARKER = f"LATENTCODExCUT{secrets.token_hex(8)}"
_CLOSE_THINKING = "\n</think>\n\n"  # some templates open a thinking block even with enable_thinking=False
_CONTROL_TOKEN_PATTERN = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True, eq=False)
class EncodedChat:
    """The tokens of a prompt and a reply, with their character offsets."""

    tokens: Tokens
    offsets: np.ndarray  # [tokens, 2]: each token's characters in the rendered conversation
    turn_starts: tuple[int, ...]

    def span(self, turn: int, start: int, stop: int) -> tuple[int, int]:
        """Return the token span that covers characters `start` to `stop` of `turn` (0 is the prompt, 1 the reply)."""
        start, stop = start + self.turn_starts[turn], stop + self.turn_starts[turn]
        covering = np.flatnonzero((self.offsets[:, 1] > start) & (self.offsets[:, 0] < stop))
        return int(covering[0]), int(covering[-1]) + 1


class ChatEncoder:
    """Converts between conversations and the token ids of `tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._control_ids = {
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or _CONTROL_TOKEN_PATTERN.fullmatch(token.content)
        }
        self._get_frame = lru_cache(self._render_frame)

    def encode(self, prompt: str, reply: str = "", thinking: bool = False) -> EncodedChat:
        """Encode the user's `prompt`, the generation prompt for the `thinking` mode, and `reply`, without EOS."""
        before, after = self._get_frame(thinking)
        text = before + prompt + after + reply
        starts = (len(before), len(text) - len(reply))
        # A chat template includes the BOS token. The tokenizer adds it only if there is no template.
        encoding = self.tokenizer(
            text, add_special_tokens=not self.tokenizer.chat_template, return_offsets_mapping=True, verbose=False
        )
        pieces = []
        for token, (start, stop) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True):
            # A control token's span can include adjacent whitespace, so test its first other character.
            if token in self._control_ids and stop > start:
                first = stop - len(text[start:stop].lstrip())
                if starts[0] <= first < starts[0] + len(prompt) or first >= starts[1]:
                    pieces += self._encode_as_text(text, start, first + 1) + self._encode_as_text(text, first + 1, stop)
                    continue
            pieces.append((token, start, stop))
        table = np.array(pieces, np.int32).reshape(-1, 3)
        return EncodedChat(table[:, 0].copy(), table[:, 1:], starts)

    def encode_messages(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None, thinking: bool = False
    ) -> Tokens:
        """Encode `messages`, `tools` and the generation prompt. Raises `InputError` if the template rejects them."""
        pieces = self._render_turns(*self._escape_conversation(messages, tools), thinking, opening=True).split(
            _SPLIT_MARKER
        )
        encode = partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        return np.fromiter((token for piece in pieces for token in encode(piece)), np.int32)

    def encode_transcript(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None
    ) -> tuple[Tokens, list[tuple[int, int]]]:
        """Return the tokens of `messages` and `tools`, and the token span of each assistant turn.

        The conversation is rendered in thinking mode if any message has `reasoning_content`.

        Raises:
            InputError: The template rejects the messages, or a turn is not a prefix of the next.
        """
        thinking = any(message.get("reasoning_content") for message in messages)
        turns, tools = self._escape_conversation(messages, tools)
        transcript, boundaries = self._render_turns(turns, tools, thinking, opening=False), []
        for index in (index for index, turn in enumerate(turns) if turn["role"] == "assistant"):
            for text in (
                self._render_turns(turns[:index], tools, thinking, True),
                self._render_turns(turns[: index + 1], tools, thinking, False),
            ):
                if not transcript.startswith(text):
                    raise InputError("The model's chat template rewrites earlier turns, so they cannot be replayed.")
                boundaries.append(len(text))
        tokens, ends = self._tokenize_text(transcript)
        return tokens, [
            (int(start), int(stop)) for start, stop in np.searchsorted(ends, boundaries, "right").reshape(-1, 2)
        ]

    def _escape_conversation(self, messages: list[dict[str, Any]], tools: Any) -> tuple[list[dict[str, Any]], Any]:
        # The template parses the assistant's tags, such as <think>, so only special tokens are escaped there.
        turns = [
            self._escape_control(_convert_message(message), message["role"] == "assistant") for message in messages
        ]
        return turns, self._escape_control(tools)

    def _render_turns(self, turns: list[dict[str, Any]], tools: Any, thinking: bool, opening: bool) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("This model has no chat template. Name an instruction-tuned one.")
        try:
            text = self._template.render(turns, tools, thinking=thinking, add_generation_prompt=opening)
        except TEMPLATE_ERRORS as error:
            raise InputError(f"The model's chat template rejects these messages ({error}). Change them.") from None
        return text + (_CLOSE_THINKING if opening and not thinking and text.rstrip().endswith("<think>") else "")

    def _tokenize_text(self, text: str) -> tuple[Tokens, list[int]]:
        """Return the tokens of `text` and the end offset of each."""
        tokens, ends, offset = [], [], 0
        for piece in text.split(_SPLIT_MARKER):
            encoding = self.tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            tokens += encoding["input_ids"]
            ends += [offset + stop for _, stop in encoding["offset_mapping"]]
            offset += len(piece) + len(_SPLIT_MARKER)
        return np.array(tokens, np.int32), ends

    def _escape_control(self, value: Any, only_special: bool = False) -> Any:
        """Insert a split marker into each control token's text in `value`, so that it is tokenized as plain text."""
        if isinstance(value, list):
            return [self._escape_control(item, only_special) for item in value]
        if isinstance(value, dict):
            return {
                self._escape_control(key, only_special): self._escape_control(item, only_special)
                for key, item in value.items()
            }
        if not isinstance(value, str):
            return value
        return self._control_patterns[only_special].sub(
            lambda match: match[0][:1] + _SPLIT_MARKER + match[0][1:], value
        )

    @cached_property
    def _control_patterns(self) -> dict[bool, re.Pattern[str]]:
        tokens = [self.tokenizer.added_tokens_decoder[token_id] for token_id in self._control_ids]
        groups = {False: tokens, True: [token for token in tokens if token.special]}
        patterns = {key: "|".join(re.escape(token.content) for token in group) for key, group in groups.items()}
        return {only_special: re.compile(pattern or "(?!)") for only_special, pattern in patterns.items()}

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, special tokens included."""
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def opens_thinking_block(self, thinking: bool) -> bool:
        """Return whether the generation prompt ends inside a thinking block in the mode `thinking`."""
        return self._get_frame(thinking)[1].rstrip().endswith("<think>")

    def _encode_as_text(self, text: str, start: int, stop: int) -> list[tuple[int, int, int]]:
        return [(token, start, stop) for token in self.tokenizer.encode(text[start:stop], add_special_tokens=False)]

    def _render_frame(self, thinking: bool) -> tuple[str, str]:
        """Return the template's text before and after the user's message."""
        if not self.tokenizer.chat_template:
            return "", "\n\n"
        rendered = self._render_turns([{"role": "user", "content": _PLACEHOLDER}], None, thinking, opening=True)
        if rendered.count(_PLACEHOLDER) != 1:
            raise InputError("This model's chat template drops or repeats the user's turn. Name another model.")
        before, after = rendered.split(_PLACEHOLDER)
        return before, after


def _convert_message(message: dict[str, Any]) -> dict[str, Any]:
    """Convert an OpenAI message for a template, which expects parsed tool arguments and has no developer role."""
    turn: dict[str, Any] = copy.deepcopy(message) | ({"role": "system"} if message["role"] == "developer" else {})
    for call in turn.get("tool_calls") or ():
        # pydantic's parser rejects deep nesting and lone surrogates. Such arguments stay a string.
        with suppress(ValueError, TypeError):
            call["function"]["arguments"] = from_json(call["function"]["arguments"])
    return turn
