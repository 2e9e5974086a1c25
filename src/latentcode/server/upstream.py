"""Chat completions from another OpenAI-compatible server."""

import asyncio
from collections.abc import AsyncIterator
from functools import reduce

from latentcode.backends.chat_client import ChatClient, JSONObject, RequestError, ServerAddress, TransportError
from latentcode.jobs.digest import compute_digest
from latentcode.server.middleware import APIError
from latentcode.server.responses import ChatResult, Choice, add_usage, format_event, stream_result
from latentcode.server.schemas import ChatRequest

_REQUEST_TIMEOUT_SECONDS = 300
_HEALTH_TIMEOUT_SECONDS = 5
_MAX_CONCURRENT_REQUESTS = 8  # per client request
_AUTHENTICATION_STATUSES = (401, 403)  # these concern the proxy's key, not the client's


class UpstreamChatProvider:
    """Forwards chat requests to `url`. A client's key is never forwarded, and the upstream's is never returned.

    Nothing is retried here: the client gets `Retry-After` and applies its own policy.
    """

    def __init__(self, url: str, name: str | None) -> None:
        self.name = name
        self._client = ChatClient(ServerAddress(url), _REQUEST_TIMEOUT_SECONDS, max_retries=0)
        self._health_check: asyncio.Task[str | None] | None = None

    async def list_models(self) -> list[JSONObject]:
        return await self._client.list_models()

    async def get_fault(self) -> str | None:
        if self._health_check is None or self._health_check.done():  # concurrent callers share one request
            self._health_check = asyncio.create_task(self._check_upstream())
        return await asyncio.shield(self._health_check)

    async def create_completion(self, chat: ChatRequest, n: int, steer: bool) -> ChatResult:
        body = chat.to_body("n", "stream", "stream_options")
        try:
            completions = [await self._client.create_completion(body | ({"n": n} if n > 1 else {}))]
        except RequestError as error:
            if n == 1 or not error.is_rejection or error.is_context_overflow:
                raise
            # Servers word their limit on `n` in many ways. Any other rejection recurs without it, and is raised.
            completions = [await self._client.create_completion(body)]
        completions += await self._create_completions(body, range(len(completions[0]["choices"]), n))
        choices = [
            Choice(choice["message"], choice.get("finish_reason"), upstream_fields=choice)
            for completion in completions
            for choice in completion["choices"]
        ]
        usage = reduce(add_usage, (completion["usage"] for completion in completions))
        return ChatResult(choices[:n], usage, completions[0])

    async def stream_completion(self, chat: ChatRequest) -> AsyncIterator[bytes]:
        if chat.n > 1:  # whether the upstream honours `n` is known only from a complete response
            return stream_result(chat, await self.create_completion(chat, chat.n, chat.steer))
        return _relay_stream(await self._client.stream_completion(chat.to_body()))

    async def close(self) -> None:
        await self._client.aclose()

    async def _create_completions(self, body: JSONObject, sample_indices: range) -> list[JSONObject]:
        """Send one request per sample. Each has its own seed, since equal seeds would give equal replies."""
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

        async def create_completion(index: int) -> JSONObject:
            seed = {"seed": int(compute_digest(body["seed"], index)[:8], 16) >> 1} if "seed" in body else {}
            async with semaphore:
                return await self._client.create_completion(body | seed)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(create_completion(index)) for index in sample_indices]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _check_upstream(self) -> str | None:
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_SECONDS):
                await self._client.list_models()
        except TimeoutError:
            return f"The upstream server did not respond within {_HEALTH_TIMEOUT_SECONDS} seconds."
        except TransportError:
            return "The upstream server is unreachable."
        except RequestError as error:
            # A chat server need not list its models, so 404 or another body is no fault.
            if error.status and (error.status >= 500 or error.status == 401):
                return f"The upstream server responds with status {error.status}."
        return None


def convert_upstream_error(error: RequestError) -> APIError:
    """Return the client's error for `error`, with the upstream's `code`, `type`, `param` and `Retry-After`."""
    fields = error.fields
    if error.is_context_overflow and not isinstance(fields.get("code"), str):
        fields = fields | {"code": "context_length_exceeded"}  # llama.cpp and vLLM repeat the status there
    if error.status and 400 <= error.status < 500 and error.status not in _AUTHENTICATION_STATUSES:
        api_error = APIError(error.status, f"The upstream server refused this ({error}).")
    else:
        api_error = APIError(502, f"The upstream server failed ({error}).", "upstream_failed")
    if error.status not in _AUTHENTICATION_STATUSES:
        api_error.body["error"] |= fields
    api_error.headers |= error.retry_headers
    return api_error


async def _relay_stream(stream: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        async for data in stream:
            yield data
    except RequestError as error:
        yield b"\n\n" + format_event(convert_upstream_error(error).body)
