"""Translate a chat response, complete or streamed, to the objects and events of OpenAI's Responses API."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, NamedTuple

from latentcode.backends.chat_client import FAILED_FINISH_REASON, JSONObject
from latentcode.server.responses import format_event
from latentcode.server.responses_request import ResponsesRequest

_ECHOED_FIELDS = {
    *("model", "instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("temperature", "top_p", "metadata", "text"),
}
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _TextKind(NamedTuple):
    """Where one text field of a chat delta goes."""

    item_type: str
    part_type: str
    field: str


_TEXT_KINDS = {
    "reasoning_content": _TextKind("reasoning", "reasoning_text", "text"),
    "content": _TextKind("message", "output_text", "text"),
    "refusal": _TextKind("message", "refusal", "refusal"),
}


class ResponseTranslator:
    """Builds one `response` from chat chunks. Each method that changes it yields the events that say so."""

    def __init__(self, request: ResponsesRequest) -> None:
        self.response: JSONObject = request.model_dump(include=_ECHOED_FIELDS) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._sequence_numbers, self._finish_reason = count(), ""
        self._deltas: dict[str | int, list[str]] = {}  # by a key of `_TEXT_KINDS` or a tool call's index
        self._output_indices: dict[str | int, int] = {}

    async def translate_stream(self, stream: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Yield the events for a chat `stream`. One that reports an error or ends early gives `response.failed`."""
        yield self._format_event("created", response=self.response)
        yield self._format_event("in_progress", response=self.response)
        is_done = False
        async for data in _read_event_data(stream):
            is_done = is_done or data == b"[DONE]"
            try:
                if events := b"" if is_done else b"".join(self._add_chunk(json.loads(data))):
                    yield events
            except ValueError, LookupError, TypeError, AttributeError:
                self._set_error("The upstream server sent a malformed chunk.")
        if not (is_done or self._finish_reason):
            self._set_error("The upstream server's stream ended early.")
        yield b"".join(self._finish_response())

    def translate_completion(self, completion: JSONObject) -> JSONObject:
        """Return the response object for a chat `completion`."""
        [choice] = completion["choices"]
        calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls") or ())]
        chunk = completion | {"choices": [choice | {"delta": choice["message"] | {"tool_calls": calls}}]}
        list(self._add_chunk(chunk))
        list(self._finish_response())
        return self.response

    def _add_chunk(self, chunk: JSONObject) -> Iterator[bytes]:
        if error := chunk.get("error"):
            self._set_error(str(error.get("message") if isinstance(error, dict) else error))
        if usage := chunk.get("usage"):
            self.response["usage"] = _convert_usage(usage)
        for choice in chunk.get("choices") or ():
            self._finish_reason = str(choice.get("finish_reason") or self._finish_reason)
            if "latentcode" in choice:
                self.response["latentcode"] = choice["latentcode"]
            delta = choice.get("delta") or {}
            delta = {"reasoning_content": delta.get("reasoning")} | delta  # vLLM's name
            for key in _TEXT_KINDS:
                if isinstance(text := delta.get(key), str) and text:
                    yield from self._add_text(key, text)
            for call in delta.get("tool_calls") or ():
                yield from self._add_call(call)

    def _add_text(self, key: str, text: str) -> Iterator[bytes]:
        kind = _TEXT_KINDS[key]
        if key not in self._deltas:
            fields: dict[str, Any] = {"role": "assistant"} if kind.item_type == "message" else {"summary": []}
            yield self._add_item(key, {"type": kind.item_type, "content": [], **fields})
            yield self._format_item_event(key, "content_part.added", part=_build_part(kind, ""))
        self._deltas[key].append(text)
        yield self._format_item_event(key, f"{kind.part_type}.delta", delta=text)

    def _add_call(self, call: JSONObject) -> Iterator[bytes]:
        key, function = int(call.get("index") or 0), call.get("function") or {}
        if key not in self._deltas:
            fields = {"call_id": call.get("id") or f"call_{secrets.token_hex(12)}", "name": function.get("name") or ""}
            yield self._add_item(key, {"type": "function_call", "arguments": "", **fields})
        if arguments := function.get("arguments"):
            self._deltas[key].append(arguments if isinstance(arguments, str) else json.dumps(arguments))
            yield self._format_item_event(key, "function_call_arguments.delta", delta=self._deltas[key][-1])

    def _add_item(self, key: str | int, fields: JSONObject) -> bytes:
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[fields["type"]]
        item = {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields}
        self._deltas[key], self._output_indices[key] = [], len(self.response["output"])
        self.response["output"].append(item)
        return self._format_event("output_item.added", output_index=self._output_indices[key], item=item)

    def _finish_response(self) -> Iterator[bytes]:
        if FAILED_FINISH_REASON.search(self._finish_reason):
            self._set_error(f"Generation failed with finish_reason {self._finish_reason!r:.40}.")
        if reason := _INCOMPLETE_REASONS.get(self._finish_reason):
            self.response["incomplete_details"] = {"reason": reason}
        self.response["status"] = "failed" if self.response["error"] else "incomplete" if reason else "completed"
        for key, index in self._output_indices.items():
            item, text = self.response["output"][index], "".join(self._deltas[key])
            item["status"] = "completed" if self.response["status"] == "completed" else "incomplete"
            if isinstance(key, int):
                item["arguments"] = text
                events = [("function_call_arguments.done", {"arguments": text, "name": item["name"]})]
            else:
                item["content"] = [part := _build_part(kind := _TEXT_KINDS[key], text)]
                events = [(f"{kind.part_type}.done", {kind.field: text}), ("content_part.done", {"part": part})]
            if not self.response["error"]:  # an agent runs a call as soon as it is done
                yield from (self._format_item_event(key, name, **fields) for name, fields in events)
                yield self._format_event("output_item.done", output_index=index, item=item)
        yield self._format_event(self.response["status"], response=self.response)

    def _set_error(self, message: str) -> None:
        self.response["error"] = self.response["error"] or {"code": "server_error", "message": message}

    def _format_item_event(self, key: str | int, name: str, /, **fields: Any) -> bytes:
        index = self._output_indices[key]
        fields |= {"content_index": 0} if isinstance(key, str) else {}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._format_event(name, item_id=self.response["output"][index]["id"], output_index=index, **fields)

    def _format_event(self, name: str, /, **fields: Any) -> bytes:
        event = {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}
        return f"event: response.{name}\n".encode() + format_event(event)


def _build_part(kind: _TextKind, text: str) -> JSONObject:
    return {"type": kind.part_type, kind.field: text} | ({"annotations": []} if kind.part_type == "output_text" else {})


def _convert_usage(usage: JSONObject) -> JSONObject:
    input_count, output_count = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    input_details, output_details = (usage.get(f"{name}_tokens_details") or {} for name in ("prompt", "completion"))
    return {
        "input_tokens": input_count,
        "input_tokens_details": {
            name: input_details.get(name) or 0 for name in ("cached_tokens", "cache_write_tokens")
        },
        "output_tokens": output_count,
        "output_tokens_details": {"reasoning_tokens": output_details.get("reasoning_tokens") or 0},
        "total_tokens": input_count + output_count,
    }


async def _read_event_data(stream: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the value of each `data:` line of the server-sent events in `stream`."""
    buffer = bytearray()
    async for data in stream:
        buffer += data
        if b"\n" in data:
            *lines, buffer = buffer.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield bytes(line.removeprefix(b"data:").strip())
