"""Chat completions from the model in this process."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from latentcode.backends.base import Sampling
from latentcode.backends.detokenizer import Detokenizer
from latentcode.backends.streaming import StreamingBackend
from latentcode.errors import LatentcodeError
from latentcode.server.middleware import APIError
from latentcode.server.responses import ChatResult, Choice, ResponseBuilder, format_event
from latentcode.server.schemas import ChatRequest, LocalChatRequest, build_unsupported_error, parse_request

_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_DEFAULT_ONLY = ("parallel_tool_calls", "frequency_penalty", "presence_penalty", "logprobs", "store", "response_format")


class LocalChatProvider:
    """The `ChatProvider` of a local `backend`."""

    def __init__(self, backend: StreamingBackend) -> None:
        self.name: str | None = backend.name
        self.backend = backend

    async def list_models(self) -> list[dict[str, Any]]:
        return []  # `Service.list_models` adds the entry for `name`

    async def get_fault(self) -> str | None:
        return self.backend.scheduler.get_fault()

    async def create_completion(self, chat: ChatRequest, n: int, steer: bool) -> ChatResult:
        generation = await asyncio.to_thread(_ChatGeneration, self.backend, chat, n, steer)
        async with aclosing(generation.stream_text()) as deltas:
            async for _ in deltas:
                pass
        return generation.build_result()

    async def stream_completion(self, chat: ChatRequest) -> AsyncIterator[bytes]:
        generation = await asyncio.to_thread(_ChatGeneration, self.backend, chat, chat.n, chat.steer)

        async def iterate_events() -> AsyncIterator[bytes]:
            builder = ResponseBuilder(chat)
            try:
                async with aclosing(generation.stream_text()) as deltas:
                    async for index, text in deltas:
                        if not generation.has_tools:  # only a complete tool call can be parsed
                            yield builder.build_chunk(index, {"content": text})
            except LatentcodeError as error:
                yield format_event(APIError(500, str(error)).body)
                return
            for event in builder.build_final_chunks(generation.build_result(), include_messages=generation.has_tools):
                yield event

        return iterate_events()

    async def close(self) -> None:
        self.backend.scheduler.close()


class _ChatGeneration:
    """The state of `n` completions of `chat`. Construction validates and tokenizes it, or raises `APIError`.

    With `steer`, they are steered unless the backend's prompt probe rejects the conversation.
    """

    def __init__(self, backend: StreamingBackend, chat: ChatRequest, n: int, steer: bool) -> None:
        request = parse_request(LocalChatRequest, chat.to_json())
        encoder, limit = backend.engine.chat, backend.engine.context_length
        self._backend, self.has_tools = backend, bool(request.enabled_tools)
        for name in _DEFAULT_ONLY:
            if getattr(request, name) != LocalChatRequest.model_fields[name].default:
                raise build_unsupported_error(name, " at this value")
        if self.has_tools and "<tool_call>" not in str(encoder.tokenizer.chat_template):
            raise build_unsupported_error("tools", ", as this model does not write calls in <tool_call> tags")
        messages, thinking = [turn.to_dict() for turn in request.messages], request.chat_template_kwargs.enable_thinking
        tokens = encoder.encode_messages(messages, request.enabled_tools or None, thinking)
        if not 0 < len(tokens) < limit:
            # Clients such as LiteLLM detect an overflow by OpenAI's wording of the second sentence.
            message = f"The messages take {len(tokens):,} tokens. This model's maximum context length is {limit:,}."
            raise APIError(400, message, "context_length_exceeded", "messages")
        max_tokens = request.max_completion_tokens or request.max_tokens or Sampling.max_tokens
        self._prompt, self._sampling = tuple(tokens.tolist()), Sampling(request.temperature, request.top_p, max_tokens)
        self._seed = secrets.randbits(63) if request.seed is None else request.seed
        prefix = "<think>\n" if encoder.opens_thinking_block(thinking) else ""
        self._outputs = [Detokenizer(encoder.decode, request.stop_sequences, prefix) for _ in range(n)]
        self._is_steered = steer and backend.should_steer("\n\n".join(message.text for message in chat.messages))

    def stream_text(self) -> AsyncGenerator[tuple[int, str]]:
        return self._backend.stream_text(self._prompt, self._sampling, self._seed, self._outputs, self._is_steered)

    def build_result(self) -> ChatResult:
        choices = [parse_choice(output.text, output.is_truncated, self.has_tools) for output in self._outputs]
        token_count = sum(output.token_count for output in self._outputs)
        usage = {"prompt_tokens": len(self._prompt), "completion_tokens": token_count}
        return ChatResult(choices, usage, is_steered=self._is_steered)


def parse_choice(text: str, is_truncated: bool, has_tools: bool) -> Choice:
    """Return `text` as a choice. If `has_tools`, well-formed tool calls are moved to the message's `tool_calls`."""
    calls = []

    def extract_call(match: re.Match[str]) -> str:
        try:
            call = from_json(match[1])
            arguments = call["arguments"] if isinstance(call["arguments"], str) else json.dumps(call["arguments"])
        except ValueError, KeyError, TypeError:
            return match[0]
        function = {"name": str(call.get("name")), "arguments": arguments}
        calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
        return ""

    content = _TOOL_CALL.sub(extract_call, text) if has_tools else text
    message = {"content": content.strip() or None, "tool_calls": calls} if calls else {"content": text}
    return Choice({"role": "assistant", **message}, "length" if is_truncated else "tool_calls" if calls else "stop")
