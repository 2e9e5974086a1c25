"""Generation on any server that implements OpenAI's chat API."""

import asyncio
import queue
import re
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from latentcode.backends.base import Completion, GenerationRequest, Sampling, compute_token_digest
from latentcode.backends.chat_client import ChatClient, IncompleteResponseError, JSONObject, RequestError, ServerAddress
from latentcode.errors import InputError, LatentcodeError
from latentcode.jobs.digest import compute_digest

_CACHE_VERSION = 2  # entries of version 1 may be aborted or empty replies
_MAX_CONSECUTIVE_FAILED_PROMPTS = 8
_RETRYABLE_CLIENT_STATUSES = (408, 409, 425, 429)
_MENTIONS_TOKEN_LIMIT = re.compile(r"max_(new_|completion_)?tokens|(in|for) the completion|output tokens")


@dataclass(frozen=True)
class Endpoint:
    """A model on a remote server. The key is LATENTCODE_API_KEY; OPENAI_API_KEY goes to OpenAI's own host only."""

    url: str  # such as http://localhost:8000/v1
    name: str  # the model's name on that server
    timeout: float = 300
    retries: int = 4
    concurrency: int = 8
    retry_delay: float = 1  # seconds before an aborted, empty or malformed reply is retried; doubles each time
    token_ids: bool = False  # request the prompt's token ids, which vLLM can return
    engine = steering = None

    def __post_init__(self) -> None:
        ServerAddress(self.url)
        if self.concurrency < 1:
            raise InputError(f"concurrency must be at least 1, got {self.concurrency}.")
        if self.retries < 0:
            raise InputError(f"retries must be at least 0, got {self.retries}.")

    @property
    def identity(self) -> str:
        return compute_digest(ServerAddress(self.url).display_url, self.name, self.token_ids, _CACHE_VERSION)

    def generate_completions(
        self, requests: Sequence[GenerationRequest], sampling: Sampling
    ) -> Iterator[tuple[int, Completion]]:
        """Yield (index in `requests`, completion) as each request finishes. Closing the iterator cancels the rest.

        A failure is never yielded as a reply. It is raised after the requests in flight are yielded: as `InputError`
        if the server rejects the URL, key, model or `sampling`, and as `LatentcodeError` otherwise.
        """
        return _iterate_in_thread(_EndpointJob(self, requests, sampling).run_requests)


class _EndpointJob:
    """The state of one `Endpoint.generate_completions` call."""

    def __init__(self, endpoint: Endpoint, requests: Sequence[GenerationRequest], sampling: Sampling) -> None:
        self._endpoint, self._sampling, self._pending = endpoint, sampling, enumerate(requests)
        self._address = ServerAddress(endpoint.url)
        self._client = ChatClient(self._address, endpoint.timeout, endpoint.retries, endpoint.retry_delay)
        self._unsupported_parameters: frozenset[str] = frozenset()
        self._failures: list[tuple[GenerationRequest, RequestError]] = []
        self._consecutive_failed_prompts: set[str] = set()
        self._is_stopping = False

    async def run_requests(self, emit: Callable[[tuple[int, Completion]], None]) -> None:
        async with aclosing(self._client), asyncio.TaskGroup() as workers:
            for _ in range(self._endpoint.concurrency):
                workers.create_task(self._run_worker(emit))
        if self._failures:
            raise self._build_error()

    async def _run_worker(self, emit: Callable[[tuple[int, Completion]], None]) -> None:
        for index, request in self._pending:
            if self._is_stopping:
                return
            try:
                emit((index, await self._request_completion(request)))
                self._consecutive_failed_prompts.clear()
            except RequestError as error:
                self._failures.append((request, error))
                self._consecutive_failed_prompts.add(request.prompt)
                # An incomplete response may be specific to its prompt, so other prompts are still sent.
                is_persistent = len(self._consecutive_failed_prompts) >= _MAX_CONSECUTIVE_FAILED_PROMPTS
                self._is_stopping |= is_persistent or not isinstance(error, IncompleteResponseError)

    async def _request_completion(self, request: GenerationRequest) -> Completion:
        omitted = self._unsupported_parameters
        has_token_limit = True
        while True:
            body = self._build_body(request, omitted, has_token_limit)
            try:
                completion = await self._client.create_completion(body, _validate_choice)
            except RequestError as error:
                if error.is_context_overflow:
                    if not (has_token_limit and _MENTIONS_TOKEN_LIMIT.search(error.detail)):
                        return Completion("", "prompt too long", 0)
                    has_token_limit = False  # the prompt alone may fit; the remaining context is then the limit
                elif parameter := _find_unsupported_parameter(error, body):
                    omitted |= {parameter}
                else:
                    raise
            else:
                self._unsupported_parameters |= omitted
                return _parse_completion(completion, self._sampling)

    def _build_body(self, request: GenerationRequest, omitted: frozenset[str], has_token_limit: bool) -> JSONObject:
        sampling = self._sampling
        body: JSONObject = {
            "model": self._endpoint.name,
            "messages": [{"role": "user", "content": request.prompt}],
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": request.seed,
            "chat_template_kwargs": {"enable_thinking": sampling.thinking},
        }
        if has_token_limit:
            body["max_completion_tokens" if "max_tokens" in omitted else "max_tokens"] = sampling.max_tokens
        if self._endpoint.token_ids:
            body["return_token_ids"] = True
        return {name: value for name, value in body.items() if name not in omitted}

    def _build_error(self) -> LatentcodeError:
        request, error = min(self._failures, key=lambda failure: isinstance(failure[1], IncompleteResponseError))
        url, attempt_count = self._address.display_url, self._endpoint.retries + 1
        if isinstance(error, IncompleteResponseError):
            return LatentcodeError(
                f"{url} failed {attempt_count} times ({error}) on {len(self._failures)} of the requests, first on the "
                f"prompt that ends {request.prompt[-60:]!r}. Finished replies are saved; run this again. "
                "If it recurs, change --seed or --temperature, or remove that task."
            )
        if error.status and error.status < 500 and error.status not in _RETRYABLE_CLIENT_STATUSES:
            fix = "Check --endpoint, --model and LATENTCODE_API_KEY."
            if error.mentions_parameter("temperature") or error.mentions_parameter("top_p"):
                fix = "If the model has fixed sampling settings, use --temperature 1 --top-p 1."
            return InputError(f"{url} refused the request ({error}). {fix}")
        if retry_after := error.retry_headers.get("Retry-After"):
            summary = f"is unavailable ({error}; Retry-After: {retry_after})"
        else:
            summary = f"failed {attempt_count} times ({error})"
        return LatentcodeError(f"{url} {summary}. Finished replies are saved; run this again.")


def _find_unsupported_parameter(error: RequestError, body: JSONObject) -> str | None:
    """Return a parameter of `body` that `error` rejects and that can be omitted or renamed with the same sampling."""
    if "max_tokens" in body and error.mentions_parameter("max_completion_tokens"):
        return "max_tokens"
    optional = ["chat_template_kwargs", "return_token_ids", "seed"]
    if body.get("top_p") == 1 or body.get("temperature") == 0:
        optional.append("top_p")
    if body.get("temperature") == 1:
        optional.append("temperature")
    return next((name for name in optional if name in body and error.mentions_parameter(name)), None)


def _get_answer(choice: JSONObject) -> str:
    return choice["message"]["content"] or str(choice["message"].get("refusal") or "")


def _is_truncated(choice: JSONObject) -> bool:
    return choice.get("finish_reason") in ("length", "max_tokens", "model_length")


def _validate_choice(choice: JSONObject) -> None:
    if choice.get("finish_reason") == "content_filter":
        raise IncompleteResponseError("the reply was stopped by a content filter")
    if not (_get_answer(choice).strip() or _is_truncated(choice)):  # reasoning can use up the whole token limit
        raise IncompleteResponseError("the reply is empty")


def _parse_completion(completion: JSONObject, sampling: Sampling) -> Completion:
    choice = completion["choices"][0]
    message, text, is_truncated = choice["message"], _get_answer(choice), _is_truncated(choice)
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        text = f"<think>{reasoning}</think>{text}" if text else f"<think>{reasoning}"
    elif sampling.thinking and is_truncated and "think>" not in text:
        text = f"<think>{text}"  # the template opened the block, so the reply has no opening tag
    token_count, token_ids = completion["usage"].get("completion_tokens"), completion.get("prompt_token_ids")
    token_count = token_count if isinstance(token_count, int) else 0
    prompt_digest = compute_token_digest(token_ids) if token_ids else None
    return Completion(text, "cut off" if is_truncated else "end", token_count, prompt_digest)


def _iterate_in_thread[Item](produce: Callable[[Callable[[Item], None]], Coroutine[Any, Any, None]]) -> Iterator[Item]:
    """Run `produce(emit)` on an event loop in its own thread and yield what it emits.

    The caller may have a running loop of its own. KeyboardInterrupt or closing the iterator cancels the coroutine.
    """
    items, loop = queue.SimpleQueue[Item | None](), asyncio.new_event_loop()
    task = loop.create_task(produce(items.put))
    task.add_done_callback(lambda _: items.put(None))

    def run_loop() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        while (item := items.get()) is not None:
            yield item
        task.result()
    finally:
        with suppress(RuntimeError):  # the loop has already closed
            loop.call_soon_threadsafe(task.cancel)
        thread.join(timeout=1)
