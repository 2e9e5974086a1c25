"""The cells of a table that hold a prompt or programs: text, chat messages, or a list of either."""

import ast
import json
import math
import warnings
from contextlib import suppress
from typing import Any

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TEXT_KEYS = ("content", "value", "text", "response", "solution", "completion", "code")


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, an empty cell, or the NaN that pandas writes for one."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def decode_list(value: Any) -> Any:
    """Return the list that `value` spells in JSON or as pandas writes one to CSV. Other values are unchanged."""
    if not (isinstance(value, str) and value.startswith("[") and value.endswith("]")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with (
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        # NumPy prints no commas, and Python would join the adjacent strings.
        if isinstance(decoded := ast.literal_eval(value), list) and repr(decoded) == value:
            return decoded
    return value


def decode_conversation(value: Any) -> Any:
    """Like `decode_list`, only if the list is of chat messages."""
    decoded = decode_list(value) if isinstance(value, str) and value.startswith("[{") else value
    return decoded if is_conversation(decoded) else value


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a list of chat messages, in OpenAI's or ShareGPT's format."""
    return isinstance(value, list) and bool(value) and all(map(_get_role, value))


def get_prompt_text(value: Any) -> str:
    """Return `value` if it is text, or the user's messages before the last reply. Raises `ValueError` otherwise."""
    if not is_conversation(value):
        return _get_text(value)
    messages = value[: _find_last_reply(value)] if _get_role(value[-1]) == "assistant" else value
    return "\n\n".join(_get_text(message) for message in messages if _get_role(message) == "user")


def get_reply_text(value: Any) -> str:
    """Return `value` if it is text, or the assistant's last message. Raises `ValueError` otherwise."""
    return _get_text(value[_find_last_reply(value)] if is_conversation(value) else value)


def split_replies(value: Any, is_list_column: bool) -> list[Any] | None:
    """Return the items of `value` if it is a list of replies, or None if it is one reply or one conversation.

    Raises `ValueError` if a column of lists holds text that looks like a list, and that `decode_list` could not read.
    """
    if is_list_column and isinstance(value, str) and value.startswith(("['", '["', "[{")):
        raise ValueError("a list that is cut short or has no commas; write it as JSON")
    if not isinstance(value, list):
        return None
    is_one_chat = is_conversation(value) and not (is_list_column and set(map(_get_role, value)) == {"assistant"})
    return None if is_one_chat else value


def _get_role(message: Any) -> str:
    role = (message.get("role") or message.get("from")) if isinstance(message, dict) else None
    return _ROLE_ALIASES.get(role.lower(), role.lower()) if isinstance(role, str) else ""


def _find_last_reply(messages: list[Any]) -> int:
    indices = [index for index, message in enumerate(messages) if _get_role(message) == "assistant"]
    if not indices:
        raise ValueError("no message is from the assistant")
    return indices[-1]


def _get_text(value: Any) -> str:
    if isinstance(value, dict) and (keys := [key for key in _TEXT_KEYS if key in value]):
        content = next((value[key] for key in keys if value[key] is not None), None)
        if isinstance(content, list):  # parts of a message; images have no text
            return "".join(_get_text(part.get("text") if isinstance(part, dict) else part) for part in content)
        return _get_text(content)
    if is_missing(value):
        return ""
    if type(value) not in (str, int, float):
        raise ValueError(f"expected text or chat messages, got {type(value).__name__}")
    return str(value)
