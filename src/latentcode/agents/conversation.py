"""Convert an agent's message log to messages and steps, with the history that the model saw at each step."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from latentcode.agents.trajectories import DIFF_FIELD, RunMessage, Step
from latentcode.data.io import Row

RESETS_HISTORY = "resets_history"  # set on a log entry if the model no longer sees the entries before it
IS_COPY = "is_copied_context"  # set on a log entry that was given to the model as context, not generated in this run
_BASH_BLOCK = re.compile(r"```(?:bash|mswea_bash_command)\s*\n(.*?)\n```", re.DOTALL)
_REASONING_TYPES = ("reasoning", "thinking")
_CALL_TYPES = ("function_call", "custom_tool_call")


def parse_conversation(entries: Sequence[Row]) -> tuple[list[RunMessage], list[Step]]:
    """Return the messages and steps of `entries`, a log in Chat Completions or Responses API format.

    Raises:
        LookupError, TypeError, AttributeError, ValueError: An entry is malformed.
    """
    messages, steps = list[RunMessage](), list[Step]()
    visible: dict[int, int] = {}  # the model's history, from entry index to message index
    message_indexes: dict[str, int] = {}  # by the message's JSON

    def add_step(message: RunMessage, actions: list[str]) -> None:
        history = list(visible.values())
        context = None if history == list(range(len(messages))) else _compress_ranges(history)
        steps.append(Step(message=len(messages), actions=actions, context=context))
        messages.append(message)

    previous_role = None
    for entry_index, entry in _normalize_entries(entries):
        extra = entry.get("extra") or {}
        if steps and DIFF_FIELD in extra:
            steps[-1].diff = extra[DIFF_FIELD]
        if entry["role"] == "exit":
            continue
        if entry.get(RESETS_HISTORY):
            visible = {}
        if "compaction" in extra:
            start, stop = extra["compaction"]["replaced_messages"]
            visible = {key: index for key, index in visible.items() if not start <= key < stop}
        if extra.get("interrupt_type") == "FormatError" and previous_role != "assistant":
            add_step(_parse_rejected_reply(extra), [])  # mini-swe-agent never sends this reply back to the model

        message = _parse_message(entry, is_first=not visible)
        previous_role, key = message.role, message.model_dump_json(exclude={"reasoning_content"})
        if entry.get(IS_COPY) and key in message_indexes:
            visible[entry_index] = message_indexes[key]
            continue
        if message.role != "assistant":
            messages.append(message)
        elif entry.get(IS_COPY):
            messages.append(message.model_copy(update={"copied": True}))
        else:
            add_step(message, _get_actions(entry, message))
        visible[entry_index] = message_indexes[key] = len(messages) - 1
    return messages, steps


def _compress_ranges(indexes: Sequence[int]) -> list[tuple[int, int]]:
    groups = (list(group) for _, group in groupby(enumerate(indexes), lambda pair: pair[1] - pair[0]))
    return [(group[0][1], group[-1][1] + 1) for group in groups]


def _normalize_entries(entries: Sequence[Row]) -> Iterator[tuple[int, Row]]:
    """Yield each entry in Chat Completions format, with its index. Adjacent output items form one assistant turn."""

    def is_output_item(indexed_entry: tuple[int, Row]) -> bool:
        entry = indexed_entry[1]
        return entry.get("type") in (*_REASONING_TYPES, *_CALL_TYPES) or entry.get("role") == "assistant"

    for is_output, group in groupby(enumerate(entries), is_output_item):
        indexed_entries = list(group)
        if is_output and any("role" not in entry for _, entry in indexed_entries):
            yield indexed_entries[0][0], _merge_output_items([entry for _, entry in indexed_entries])
            continue
        for index, entry in indexed_entries:
            if "role" not in entry and str(entry.get("type")).endswith("_call_output"):
                yield index, entry | {"role": "tool", "content": entry["output"], "tool_call_id": entry.get("call_id")}
            elif "role" not in entry and "output" in entry:
                yield index, _merge_output_items(entry["output"]) | {"extra": entry.get("extra")}
            else:
                yield index, entry


def _merge_output_items(items: Sequence[Row]) -> Row:
    reasoning_items = [item for item in items if item.get("type") == "reasoning"]
    return {
        "role": "assistant",
        "content": "".join(_get_text(item["content"]) for item in items if item.get("type", "message") == "message"),
        "reasoning_content": _join_reasoning([item.get("content") or item.get("summary") for item in reasoning_items]),
        "tool_calls": [
            {"id": item.get("call_id"), "function": {"arguments": item.get("input", "")} | item}
            for item in items
            if item.get("type") in _CALL_TYPES
        ],
    }


def _parse_rejected_reply(extra: Row) -> RunMessage:
    """Return the reply that caused a format error. Its `content` is None if the log does not hold it."""
    response = extra.get("response")
    if isinstance(response, dict) and response.get("choices"):
        return _parse_message(response["choices"][0]["message"] | {"role": "assistant"})
    if isinstance(response, dict) and "output" in response:
        return _parse_message(_merge_output_items(response["output"] or ()))
    return RunMessage(role="assistant", content=extra.get("model_response"))


def _parse_message(entry: Row, *, is_first: bool = False) -> RunMessage:
    is_late_system = entry["role"] == "system" and not is_first  # most templates accept one only at the start
    role = "user" if is_late_system or entry.get("is_demo") else entry["role"]
    fields: Row = {
        "role": role,
        "content": _get_text(entry.get("content")),
        "tool_call_id": entry.get("tool_call_id") or next(iter(entry.get("tool_call_ids") or ()), None),
    }
    if role == "assistant":
        fields["tool_calls"] = [_parse_tool_call(call) for call in entry.get("tool_calls") or ()] or None
        fields["reasoning_content"] = _get_reasoning(entry) or None
    return RunMessage.model_validate(fields)


def _get_text(content: Any) -> str:
    if isinstance(content, list):  # images are omitted
        parts = (part for part in content if part.get("type") not in _REASONING_TYPES)
        return "".join(part.get("text") or part.get("refusal") or "" for part in parts)
    return content or ""


def _get_reasoning(entry: Row) -> str:
    """Return the first form of the reasoning in `entry`. Providers repeat it in several fields."""
    for fields in (entry, entry.get("provider_specific_fields") or {}):
        for name in ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details"):
            if text := _join_reasoning(fields.get(name)):
                return text
    parts = entry["content"] if isinstance(entry.get("content"), list) else ()
    return _join_reasoning([part for part in parts if part.get("type") in _REASONING_TYPES])


def _join_reasoning(value: Any) -> str:
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_join_reasoning, value)))
    if isinstance(value, dict):
        return _join_reasoning(next(filter(None, map(value.get, (*_REASONING_TYPES, "text", "summary"))), None))
    return value if isinstance(value, str) else ""


def _parse_tool_call(call: Row) -> Row:
    function = call.get("function") or {"name": call["function_name"], "arguments": call["arguments"]}
    arguments = function["arguments"] if isinstance(function["arguments"], str) else json.dumps(function["arguments"])
    return {
        "id": call.get("id") or call.get("tool_call_id") or "",
        "function": {"name": function["name"] or "", "arguments": arguments},
    }


def _get_actions(entry: Row, message: RunMessage) -> list[str]:
    if "actions" in (entry.get("extra") or {}):
        return [action["command"] for action in entry["extra"]["actions"]]
    if entry.get("action"):
        return [entry["action"]]
    if message.tool_calls:
        return [f"{call.function.name} {call.function.arguments}" for call in message.tool_calls]
    blocks = _BASH_BLOCK.findall(message.text)
    return blocks if len(blocks) == 1 else []  # any other count is a malformed reply, which ran nothing
