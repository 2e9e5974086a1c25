"""Chat responses in the format of OpenAI's API, complete or streamed."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from latentcode.server.schemas import ChatRequest


@dataclass(frozen=True)
class Choice:
    message: dict[str, Any]
    finish_reason: str | None
    annotations: dict[str, Any] = field(default_factory=dict)  # the `latentcode` object: scores and findings
    upstream_fields: dict[str, Any] = field(default_factory=dict)  # the upstream's choice, with `logprobs` and so on

    @property
    def text(self) -> str:
        return self.message.get("content") or ""


@dataclass(frozen=True)
class ChatResult:
    choices: Sequence[Choice]
    usage: dict[str, Any]
    upstream_fields: dict[str, Any] = field(default_factory=dict)  # the upstream's response
    is_steered: bool = False

    @property
    def total_usage(self) -> dict[str, Any]:
        """`usage` with the three counts that clients require."""
        names = ("prompt_tokens", "completion_tokens")
        counts = {name: count if isinstance(count := self.usage.get(name), int) else 0 for name in names}
        return {"total_tokens": sum(counts.values())} | self.usage | counts


def add_usage(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Return the sum of two `usage` objects, including nested counts such as `reasoning_tokens`."""
    total = second | first
    for name in first.keys() & second.keys():
        match first[name], second[name]:
            case dict(), dict():
                total[name] = add_usage(first[name], second[name])
            case int() | float(), int() | float():
                total[name] = first[name] + second[name]
    return total


class ChatProvider(Protocol):
    """Serves chat requests in the API's own format: from a local backend, or from an upstream server."""

    name: str | None

    async def list_models(self) -> list[dict[str, Any]]: ...

    async def get_fault(self) -> str | None:
        """Return why this source cannot serve requests, or None if it can."""

    async def create_completion(self, chat: ChatRequest, n: int, steer: bool) -> ChatResult: ...

    async def stream_completion(self, chat: ChatRequest) -> AsyncIterator[bytes]:
        """Return the server-sent events for `chat`. An invalid request raises before the first event."""

    async def close(self) -> None: ...


class ResponseBuilder:
    """Builds the body or the chunks of one response, which share an id and a timestamp."""

    def __init__(self, chat: ChatRequest) -> None:
        response_id = f"chatcmpl-{secrets.token_hex(12)}"
        self._common_fields = {"id": response_id, "created": int(time.time()), "model": chat.model}
        self._includes_usage, self._started_indices = chat.stream_options.include_usage, set[int]()

    def build_completion(self, result: ChatResult) -> dict[str, Any]:
        """Return the non-streaming response body for `result`."""
        choices = [
            {**_build_final_fields(choice), "index": index, "message": choice.message}
            for index, choice in enumerate(result.choices)
        ]
        body = {"object": "chat.completion", "choices": choices, "usage": result.total_usage}
        return self._common_fields | result.upstream_fields | body

    def build_chunk(self, index: int, delta: dict[str, Any], /, **choice_fields: Any) -> bytes:
        """Return the event with `delta` for the choice `index`. A choice's first event includes the role."""
        role = {} if index in self._started_indices else {"role": "assistant"}
        self._started_indices.add(index)
        choice = {"index": index, "delta": delta | role, "finish_reason": None, **choice_fields}
        return self._format_chunk(choices=[choice])

    def build_final_chunks(self, result: ChatResult, include_messages: bool) -> Iterator[bytes]:
        """Yield the events that end the stream of `result`, with its full messages if `include_messages`."""
        for index, choice in enumerate(result.choices):
            if include_messages:
                calls = [call | {"index": i} for i, call in enumerate(choice.message.get("tool_calls") or ())]
                yield self.build_chunk(index, choice.message | ({"tool_calls": calls} if calls else {}))
            yield self.build_chunk(index, {}, **_build_final_fields(choice))
        if self._includes_usage:
            yield self._format_chunk(choices=[], usage=result.total_usage)
        yield b"data: [DONE]\n\n"

    def _format_chunk(self, **fields: Any) -> bytes:
        return format_event({**self._common_fields, "object": "chat.completion.chunk", **fields})


async def stream_result(chat: ChatRequest, result: ChatResult) -> AsyncIterator[bytes]:
    """Yield the complete `result` of `chat` as server-sent events."""
    yield b"".join(ResponseBuilder(chat).build_final_chunks(result, include_messages=True))


def format_event(data: Any) -> bytes:
    """Return `data` as a server-sent event."""
    return f"data: {json.dumps(data)}\n\n".encode()


def _build_final_fields(choice: Choice) -> dict[str, Any]:
    fields = {key: value for key, value in choice.upstream_fields.items() if key not in ("index", "message", "delta")}
    fields["finish_reason"] = choice.finish_reason
    return fields | ({"latentcode": choice.annotations} if choice.annotations else {})
