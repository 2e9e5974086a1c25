import asyncio
import email.utils
import signal
import threading
import time

import pytest

from latentcode.backends.base import Completion, GenerationRequest, Sampling
from latentcode.backends.chat_client import ServerAddress
from latentcode.backends.openai import Endpoint
from latentcode.errors import InputError, LatentcodeError
from latentcode.generation.samples import generate_completions

RETRY_NOW = {"Retry-After": "0.01"}


def make_response(content="x = 1", finish_reason="stop", **fields):
    return 200, {"choices": [{"message": {"content": content, **fields}, "finish_reason": finish_reason}]}, {}


def make_error(message, status=400, **fields):
    return status, {"error": {"message": message, **fields}}, {}


def get_prompt(request):
    return request.body["messages"][0]["content"]


def generate_replies(url, prompts=("a",), sampling=None, **options):
    endpoint = Endpoint(url, "big", **{"retry_delay": 0, "concurrency": 1, **options})
    return generate_completions([GenerationRequest(prompt, 0) for prompt in prompts], endpoint, sampling or Sampling())


@pytest.mark.parametrize("status", [408, 429, 500, 503, 529])
def test_a_transient_status_is_retried(status, start_http_server):
    responses = [make_response(), (status, b"busy", RETRY_NOW)]
    assert generate_replies(start_http_server(lambda _: responses.pop())) == [Completion("x = 1", "end", 0)]


@pytest.mark.parametrize("is_date", [False, True])
def test_a_fractional_or_date_retry_after_is_obeyed(is_date, start_http_server):
    times = []

    def handle_request(request):
        times.append(time.time())
        retry_after = email.utils.formatdate(times[0] + 2, usegmt=True) if is_date else "0.9"
        return make_response() if len(times) > 1 else (429, b"busy", {"Retry-After": retry_after})

    generate_replies(start_http_server(handle_request))
    assert times[1] - times[0] >= 0.89


def test_a_very_long_retry_after_is_reported_without_waiting(start_http_server):
    with pytest.raises(LatentcodeError, match="Retry-After: 3600"):
        generate_replies(start_http_server(lambda _: (429, b"quota", {"Retry-After": "3600"})))


def test_the_key_is_sent_but_never_stored_or_printed(start_http_server, monkeypatch, cache_directory):
    monkeypatch.setenv("LATENTCODE_API_KEY", "sesame-key")
    requests = []
    generate_replies(start_http_server(lambda request: requests.append(request) or make_response()))
    assert (requests[0].path, requests[0].headers["Authorization"]) == ("/v1/chat/completions", "Bearer sesame-key")
    assert b"sesame" not in (cache_directory / "results.sqlite").read_bytes()
    with pytest.raises(InputError, match=r"401.*hidden") as error:
        generate_replies(
            start_http_server(lambda request: make_error(f"bad key {request.headers['Authorization']}", 401))
        )
    assert "sesame" not in str(error.value)


@pytest.mark.parametrize("key", ["", "own-key"])
def test_openai_environment_variables_reach_no_other_server(key, start_http_server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "sesame")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: sesame\nAuthorization: Bearer sesame")
    monkeypatch.setenv("OPENAI_BASE_URL", start_http_server(lambda _: make_response("wrong server")))
    monkeypatch.setenv("LATENTCODE_API_KEY", key)
    requests = []
    [reply] = generate_replies(start_http_server(lambda request: requests.append(request) or make_response()))
    assert reply.text == "x = 1" and "sesame" not in str(requests[0].headers)
    assert requests[0].headers["Authorization"] == (f"Bearer {key}" if key else None)


def test_openai_key_is_selected_only_for_openai_over_tls(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    monkeypatch.delenv("LATENTCODE_API_KEY", raising=False)
    assert [ServerAddress(f"{scheme}://api.openai.com/v1").api_key for scheme in ("https", "http")] == ["sesame", ""]


def test_the_urls_query_and_password_are_sent(start_http_server):
    url = start_http_server(lambda request: make_response(f"{request.path} {request.headers['Authorization']}"))
    [reply] = generate_replies(url.replace("//", "//user:pass@") + "/api/chat/completions?version=2")
    assert reply.text == "/api/chat/completions?version=2 Basic dXNlcjpwYXNz"


def test_a_redirect_is_not_followed(start_http_server):
    location = start_http_server(lambda _: make_response())
    with pytest.raises(InputError, match="307"):
        generate_replies(start_http_server(lambda _: (307, b"", {"Location": location})))


@pytest.mark.parametrize(
    "failure",
    [
        make_response("def f(", "abort"),
        make_response("def f(", "error"),
        make_response("def f(", "content_filter"),
        make_response(" \n"),
        make_response(None, reasoning_content="Hm."),
        make_response({"a": 1}),
        (200, {"choices": [{"message": {}}]}, {}),
        (200, {"choices": []}, {}),
        (200, {"error": {"message": "The provider failed.", "code": 502}}, {}),
        (200, b"<html>", {}),
    ],
)
def test_a_failed_reply_is_retried_then_reported_and_never_cached(failure, start_http_server):
    prompts, responses = [], {"a": make_response(), "b": failure}
    url = start_http_server(lambda request: prompts.append(get_prompt(request)) or responses[prompts[-1]])
    with pytest.raises(LatentcodeError, match="failed 3 times"):
        generate_replies(url, "ab", retries=2)
    responses["b"] = make_response("y = 2")
    assert [reply.text for reply in generate_replies(url, "ab")] == ["x = 1", "y = 2"]
    assert "".join(prompts) == "abbbb"


@pytest.mark.parametrize(("empty_prompts", "expected_count"), [("a", 12), ("abcdefghijkl", 8)])
def test_empty_replies_stop_other_prompts_only_if_they_persist(empty_prompts, expected_count, start_http_server):
    prompts = []
    url = start_http_server(
        lambda request: prompts.append(get_prompt(request)) or make_response("x" * (prompts[-1] not in empty_prompts))
    )
    with pytest.raises(LatentcodeError, match=r"empty.*prompt that ends 'a'"):
        generate_replies(url, "abcdefghijkl", retries=0)
    assert len(prompts) == expected_count


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (
            make_response([{"type": "text", "text": "x ="}, {"type": "text", "text": " 1"}]),
            Completion("x = 1", "end", 0),
        ),
        (
            make_response([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"text": "x"}]),
            Completion("<think>Hm.</think>x", "end", 0),
        ),
        ((200, {"choices": [{"message": {}, "finish_reason": "length"}]}, {}), Completion("", "cut off", 0)),
        (make_response(None, "length", reasoning_content="x = 1"), Completion("<think>x = 1", "cut off", 0)),
        (make_response(None, refusal="No."), Completion("No.", "end", 0)),
    ],
)
def test_list_valued_or_absent_content_is_parsed(response, expected, start_http_server):
    assert generate_replies(start_http_server(lambda _: response)) == [expected]


def test_a_truncated_reply_is_marked_as_reasoning_when_thinking_is_on(start_http_server):
    url = start_http_server(lambda _: make_response("x = 1", "length"))
    assert generate_replies(url, sampling=Sampling(thinking=True)) == [Completion("<think>x = 1", "cut off", 0)]


def test_unsupported_parameters_are_adapted_once_per_job(start_http_server):
    bodies = []

    def handle_request(request):
        bodies.append(request.body)
        if "chat_template_kwargs" in request.body:
            return 400, {"error": "Unknown parameter: chat_template_kwargs"}, {}
        if "max_tokens" in request.body:
            return make_error("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        return make_response()

    assert len(generate_replies(start_http_server(handle_request), "abc", Sampling(max_tokens=9))) == 3
    assert [body.get("max_completion_tokens") for body in bodies] == [None, None, 9, 9, 9]


def test_a_rejected_temperature_is_reported_and_not_dropped(start_http_server):
    error = make_error("'temperature' does not support 0 with this model.")
    with pytest.raises(InputError, match="--temperature 1"):
        generate_replies(start_http_server(lambda request: error if "temperature" in request.body else make_response()))


@pytest.mark.parametrize(
    "error",
    [
        make_error("request (900 tokens) exceeds the available context size (512 tokens)", code=400),
        make_error("Too much.", code="context_length_exceeded"),
        make_error("prompt is too long: 201000 tokens > 200000 maximum"),
        make_error("'max_tokens' or 'max_completion_tokens' is too large. The maximum context length is 512 tokens."),
    ],
)
def test_a_context_overflow_affects_only_its_own_prompt(error, start_http_server):
    url = start_http_server(lambda request: error if get_prompt(request) == "a" else make_response())
    assert [reply.stopped for reply in generate_replies(url, "ab")] == ["prompt too long", "end"]


def test_a_prompt_that_fits_without_the_token_limit_gets_a_reply(start_http_server):
    error = make_error("The maximum context length is 512 tokens (9 in the messages, 1024 in the completion).")
    url = start_http_server(lambda request: error if "max_tokens" in request.body else make_response())
    assert generate_replies(url) == [Completion("x = 1", "end", 0)]


def test_a_silent_server_times_out(start_http_server):
    url = start_http_server(lambda request: request.connection.recv(1) or make_response())
    with pytest.raises(LatentcodeError, match="Timeout"):
        generate_replies(url, timeout=0.05, retries=0)


def test_an_interrupt_closes_the_requests_in_flight(start_http_server):
    disconnected = threading.Event()

    def handle_request(request):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        request.connection.settimeout(20)
        if not request.connection.recv(1):
            disconnected.set()
        return make_response()

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            generate_replies(start_http_server(handle_request))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert disconnected.wait(10)


def test_an_endpoint_works_inside_a_running_event_loop(start_http_server):
    async def run_job():
        return generate_replies(start_http_server(lambda _: make_response()))

    assert asyncio.run(run_job()) == [Completion("x = 1", "end", 0)]
