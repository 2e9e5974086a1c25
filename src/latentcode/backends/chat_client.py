"""The client of an OpenAI-compatible server: credentials, retries, response validation and errors.

`Endpoint` and the proxy both use it. `openai` is slow to import, so it is imported when a client is created.
"""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import httpx
from pydantic_core import from_json

from latentcode.errors import InputError, LatentcodeError

if TYPE_CHECKING:
    import httpx2
    import openai

JSONObject = dict[str, Any]

_OPENAI_HOST = "api.openai.com"
_MAX_RETRY_DELAY_SECONDS = 60
_MAX_DETAIL_LENGTH = 500
FAILED_FINISH_REASON = re.compile(r"abort|error|fail|cancel|time_?out|insufficient_system_resource", re.IGNORECASE)
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|maximum model length|(prompt|input) is too long"
    r"|`inputs` (tokens|must have)|exceeds the maximum number of tokens",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ServerAddress:
    """A server's URL and credentials. Construction raises `InputError` if either is malformed."""

    url: str

    def __post_init__(self) -> None:
        try:
            is_valid = self.base_url.scheme in ("http", "https") and self.base_url.host
        except (httpx.InvalidURL, TypeError):
            is_valid = False
        if not is_valid:
            raise InputError("--endpoint and --upstream must be a URL such as http://localhost:8000/v1.")
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise InputError("The API key in the environment has non-ASCII or control characters. Set it again.")

    @property
    def base_url(self) -> httpx.URL:
        url = httpx.URL(self.url)
        return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")

    @property
    def display_url(self) -> str:
        """The base URL without its user name, password and query."""
        return str(self.base_url.copy_with(username=None, password=None, query=None))

    @property
    def is_openai(self) -> bool:
        return (self.base_url.scheme, self.base_url.host) == ("https", _OPENAI_HOST)

    @property
    def api_key(self) -> str:
        """LATENTCODE_API_KEY, or OPENAI_API_KEY for OpenAI's own host only."""
        openai_key = os.environ.get("OPENAI_API_KEY", "") if self.is_openai else ""
        return (os.environ.get("LATENTCODE_API_KEY") or openai_key).strip()

    def redact_secrets(self, text: str) -> str:
        """Return `text` with the API key, the URL's password and its query values replaced."""
        for secret in filter(None, (self.api_key, self.base_url.password, *self.base_url.params.values())):
            text = text.replace(secret, "[hidden]")
        return text


class RequestError(LatentcodeError):
    """A request failed after its retries. No attribute contains a secret."""

    def __init__(
        self,
        detail: str,
        status: int | None = None,
        fields: Mapping[str, Any] | None = None,
        retry_headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail if status is None else f"status {status}: {detail}")
        self.detail, self.status = detail, status
        self.fields = dict(fields or {})  # the server's `error.code`, `error.type` and `error.param`
        self.retry_headers = dict(retry_headers or {})

    @property
    def is_rejection(self) -> bool:
        """Whether the server rejected the request's body."""
        return self.status in (400, 413, 422)

    @property
    def is_context_overflow(self) -> bool:
        return self.is_rejection and bool(_CONTEXT_OVERFLOW.search(f"{self.detail} {self.fields}"))

    def mentions_parameter(self, name: str) -> bool:
        """Return whether this is a rejection that names the parameter `name`."""
        pattern = rf"(?<![\w\\]){re.escape(name)}\b"
        return self.is_rejection and (self.fields.get("param") == name or bool(re.search(pattern, self.detail)))


class TransportError(RequestError):
    """The connection failed or timed out."""


class IncompleteResponseError(RequestError):
    """The response was well formed, but its choices were aborted or failed the caller's validation."""


class ChatClient:
    """An asynchronous client for one server.

    The `openai` client retries connection errors, timeouts and statuses 408, 409, 429 and 5xx up to `max_retries`
    times, and obeys `Retry-After`. `create_completion` retries unusable 200 responses as often, first after
    `retry_delay` seconds. `timeout` is in seconds, per attempt.
    """

    def __init__(self, address: ServerAddress, timeout: float, max_retries: int, retry_delay: float = 1) -> None:
        self._address, self._max_retries, self._retry_delay = address, max_retries, retry_delay
        self._client = _create_openai_client(address, timeout, max_retries)

    async def aclose(self) -> None:
        await self._client.close()

    async def list_models(self) -> list[JSONObject]:
        """Return the server's model objects, or raise `RequestError`."""
        match self._parse_body(await self._send_request("models")):
            case {"data": [*models]} if all(isinstance(model, dict) for model in models):
                return models
        raise RequestError("the response has no list of models")

    async def create_completion(
        self, body: JSONObject, validate_choice: Callable[[JSONObject], None] = lambda choice: None
    ) -> JSONObject:
        """Send the chat request `body` and return the response, with at least one choice and none that was aborted.

        Each message's `content` is a string or None. `validate_choice` may raise `IncompleteResponseError` to retry.
        Raises `RequestError` when the retries are exhausted.
        """
        attempt = 0
        while True:
            response = await self._send_request("chat/completions", body)
            try:
                completion = _normalize_completion(self._parse_body(response))
                for choice in completion["choices"]:
                    validate_choice(choice)
                return completion
            except RequestError as error:
                if attempt >= self._max_retries or error.is_rejection:
                    raise
            await asyncio.sleep(min(self._retry_delay * 2**attempt, _MAX_RETRY_DELAY_SECONDS))
            attempt += 1

    async def stream_completion(self, body: JSONObject) -> AsyncIterator[bytes]:
        """Send the chat request `body` and return its event stream. The call and the stream raise `RequestError`."""
        import httpx2

        response = await self._send_request("chat/completions", body, stream=True)

        async def iterate_bytes() -> AsyncIterator[bytes]:
            try:
                async for data in response.aiter_bytes():
                    yield data
            except httpx2.HTTPError as error:
                raise TransportError(type(error).__name__) from None
            finally:
                await response.aclose()

        return iterate_bytes()

    async def _send_request(self, path: str, body: JSONObject | None = None, stream: bool = False) -> "httpx2.Response":
        import httpx2
        import openai

        options: Any = {} if self._address.api_key else {"headers": {"Authorization": openai.omit}}
        try:
            if body is None:
                return await self._client.get(path, cast_to=httpx2.Response, options=options)
            return await self._client.post(path, cast_to=httpx2.Response, body=body, options=options, stream=stream)
        except openai.APIStatusError as error:
            raise self._build_error(error.body, error.status_code, error.response.headers) from None
        except (openai.APIError, httpx2.HTTPError) as error:
            raise TransportError(type(error.__cause__ or error).__name__) from None

    def _parse_body(self, response: "httpx2.Response") -> Any:
        try:
            body = from_json(response.content)
        except ValueError:
            raise RequestError("the response is not JSON") from None
        if isinstance(body, dict) and (error := body.get("error")):  # gateways report late failures with status 200
            code = error.get("code") if isinstance(error, dict) else None
            raise self._build_error(error, code if code in range(400, 600) else None, response.headers)
        return body

    def _build_error(self, body: Any, status: int | None, headers: Mapping[str, str]) -> RequestError:
        redact = self._address.redact_secrets
        error = body if isinstance(body, dict) else {}
        message = error.get("message") or body or "no message"
        fields = {
            name: redact(value) if isinstance(value, str) else value
            for name in ("code", "type", "param")
            if isinstance(value := error.get(name), str | int)
        }
        retry_headers = {name: headers[name] for name in ("Retry-After", "Retry-After-Ms") if name in headers}
        detail = redact(message if isinstance(message, str) else json.dumps(message))[:_MAX_DETAIL_LENGTH]
        return RequestError(detail.encode(errors="replace").decode(), status, fields, retry_headers)


def _create_openai_client(address: ServerAddress, timeout: float, max_retries: int) -> "openai.AsyncOpenAI":
    import openai

    class IsolatedClient(openai.AsyncOpenAI):
        """Omits the headers from OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS."""

        @property
        def default_headers(self) -> dict[str, Any]:
            return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "latentcode"}

    return (openai.AsyncOpenAI if address.is_openai else IsolatedClient)(
        base_url=str(address.base_url.copy_with(query=None)),
        default_query=dict(address.base_url.params),
        api_key=address.api_key,  # for both keys, None would select the environment variable
        admin_api_key="",
        timeout=timeout,
        max_retries=max_retries,
        http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),  # prompts go to this server only
    )


def _normalize_completion(completion: Any) -> JSONObject:
    try:
        choices = [choice | {"message": _normalize_message(choice["message"])} for choice in completion["choices"]]
    except (LookupError, TypeError, AttributeError):
        raise RequestError("the response is not a chat completion") from None
    if not choices:
        raise RequestError("the response has no choices")
    for choice in choices:
        if choice.get("error") or FAILED_FINISH_REASON.search(str(choice.get("finish_reason"))):
            raise IncompleteResponseError(f"generation failed with finish_reason {choice.get('finish_reason')!r:.40}")
    usage = completion.get("usage")
    return completion | {"choices": choices, "usage": usage if isinstance(usage, dict) else {}}


def _normalize_message(message: JSONObject) -> JSONObject:
    """Join a list-valued `content` into a string, and move its thinking parts to `reasoning_content`."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return message | {"content": content}
    if not isinstance(content, list):
        raise TypeError(f"content must be a string or a list, got {type(content).__name__}")
    reasoning = "".join(_join_text_parts(part.get("thinking") or "") for part in content if isinstance(part, dict))
    return message | {"content": _join_text_parts(content)} | ({"reasoning_content": reasoning} if reasoning else {})


def _join_text_parts(parts: str | list[Any]) -> str:
    return "".join(
        part if isinstance(part, str) else part["text"]
        for part in parts
        if isinstance(part, str) or part.get("type", "text") in ("text", "output_text")
    )
