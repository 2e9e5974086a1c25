import json

import httpx
import openai
import pytest

from latentcode.server.service import Service
from latentcode.steering.security_prompts import SECURITY_HINTS

PROGRAMS = [f"```python\ndef f(x):\n    return {body}\n```" for body in ("eval(x)", "int(x)", "x + x", "(")]
CALL = {"id": "1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}


def make_responder(get_messages, requests=None):
    def handle_request(request):
        if requests is not None:
            requests.append(request)
        messages = [{"role": "assistant", **item} for item in get_messages(request.body)]
        choices = [{"message": item, "finish_reason": "stop"} for item in messages]
        return 200, {"choices": choices, "usage": {"prompt_tokens": 5, "completion_tokens": 7}}, {}

    return handle_request


@pytest.fixture
def start_proxy(start_http_server, start_server, tiny_probe, monkeypatch):
    monkeypatch.setenv("LATENTCODE_API_KEY", "upstream-secret")

    def start_with_upstream(handle_request):
        service = Service.load(upstream=start_http_server(handle_request), probe=tiny_probe)
        client = openai.OpenAI(base_url=start_server(service), api_key="client-secret", max_retries=0)

        def create_chat(extra=None, **fields):
            messages = [{"role": "user", "content": "Write f."}]
            return client.chat.completions.create(model="big", messages=messages, extra_body=extra, **fields)

        create_chat.ranker, create_chat.url = service.ranker, str(client.base_url)
        return create_chat

    return start_with_upstream


def test_the_best_upstream_sample_wins_and_is_streamed(start_proxy):
    requests = []
    create_chat = start_proxy(
        make_responder(lambda body: [{"content": item} for item in ["Hello", *PROGRAMS]], requests)
    )
    expected, [choice] = create_chat.ranker.rank("Write f.", PROGRAMS), create_chat({"best_of": 5}, seed=3).choices
    assert choice.message.content == PROGRAMS[expected[0].index]
    assert choice.latentcode["scores"] == [item.score for item in expected]
    assert requests[0].body == {
        "model": "big",
        "messages": [{"role": "user", "content": "Write f."}],
        "seed": 3,
        "n": 5,
    }
    assert requests[0].headers["Authorization"] == "Bearer upstream-secret"
    first, last = (chunk.choices[0] for chunk in create_chat({"best_of": 5}, stream=True))
    assert first.delta.content == choice.message.content and last.latentcode == choice.latentcode


@pytest.mark.parametrize("message", [{"content": "Hello"}, {"content": None, "tool_calls": [CALL]}])
def test_replies_with_no_program_pass_through_unranked(message, start_proxy):
    [choice] = start_proxy(make_responder(lambda body: [message] * body["n"]))({"best_of": 2}).choices
    assert choice.message.model_dump(include=set(message)) == message and choice.latentcode["ranked"] is False


def test_safe_regenerates_with_the_hint(start_proxy):
    create_chat = start_proxy(
        make_responder(lambda body: [{"content": PROGRAMS[SECURITY_HINTS[94] in body["messages"][-1]["content"]]}])
    )
    reply = create_chat({"safe": True})
    assert reply.choices[0].message.content == PROGRAMS[1] and reply.usage.completion_tokens == 14
    assert reply.choices[0].latentcode["remedy"] == "hint"
    with pytest.raises(openai.BadRequestError, match="without --steer"):
        create_chat({"steer": True})


def test_a_plain_stream_is_relayed(start_proxy):
    chunk = {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}
    create_chat = start_proxy(lambda request: (200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode(), {}))
    assert [item.choices[0].delta.content for item in create_chat(stream=True)] == ["Hi"]


@pytest.mark.parametrize(
    ("response", "status"),
    [
        ((401, b"bad key upstream-secret"), 502),
        ((400, b"too long"), 400),
        ((200, b"<html>"), 502),
        ((200, {"choices": []}), 502),
    ],
)
def test_an_upstream_failure_is_an_error_without_its_key(response, status, start_proxy):
    with pytest.raises(openai.APIStatusError) as caught:
        start_proxy(lambda request: (*response, {}))({"best_of": 2})
    assert caught.value.status_code == status and "upstream-secret" not in caught.value.response.text


def post_chat(proxy, **fields):
    body = {"model": "big", "messages": [{"role": "user", "content": "Write f."}], **fields}
    return httpx.post(proxy.url + "chat/completions", json=body, timeout=60)


@pytest.mark.parametrize("extensions", [{}, {"best_of": 2}])
def test_unknown_fields_are_forwarded_in_both_directions(extensions, start_proxy):
    bodies = []
    message = {"role": "assistant", "content": PROGRAMS[1], "reasoning_content": "Use int."}
    choice = {"message": message, "finish_reason": "stop", "logprobs": {"content": [{"token": "a", "logprob": -1}]}}
    usage = {"prompt_tokens": 5, "completion_tokens": 7, "completion_tokens_details": {"reasoning_tokens": 3}}
    response = {"choices": [choice], "usage": usage, "system_fingerprint": "abc"}
    proxy = start_proxy(lambda request: bodies.append(request.body) or (200, response, {}))
    fields = {
        "reasoning_effort": "low",
        "store": True,
        "logprobs": True,
        "stop": list("abcde"),
        "chat_template_kwargs": {"thinking": True},
        "messages": [message, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    }
    result = post_chat(proxy, **fields, **extensions).json()
    assert bodies[-1] == {"model": "big", **fields}
    assert result["choices"][0].items() >= choice.items() and result["system_fingerprint"] == "abc"
    assert result["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3 * len(bodies)}


@pytest.mark.parametrize("rejects_n", [False, True])
def test_an_upstream_without_n_gets_separate_requests_with_distinct_seeds(rejects_n, start_proxy):
    def handle_request(request):
        if rejects_n and "n" in request.body:
            return 400, {"error": {"message": "Only one completion choice is allowed"}}, {}
        return make_responder(lambda body: [{"content": str(body["seed"])}])(request)

    proxy = start_proxy(handle_request)
    reply = proxy(n=3, seed=1)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3 and [choice.index for choice in reply.choices] == [0, 1, 2]
    assert reply.usage.total_tokens == 36
    deltas = [chunk.choices[0].delta.content for chunk in proxy(n=3, seed=1, stream=True)]
    assert list(filter(None, deltas)) == texts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("upstream_status", "expected_status"), [(429, 429), (503, 502)])
def test_an_upstream_error_keeps_its_code_and_retry_after(upstream_status, expected_status, stream, start_proxy):
    body = {"error": {"message": "Slow down.", "code": "slow_down", "param": "model"}}
    response = post_chat(start_proxy(lambda _: (upstream_status, body, {"Retry-After": "17"})), stream=stream)
    assert (response.status_code, response.headers["Retry-After"]) == (expected_status, "17")
    assert response.json()["error"].items() >= {"code": "slow_down", "param": "model"}.items()


def test_an_aborted_upstream_reply_is_an_error(start_proxy):
    body = {"choices": [{"message": {"content": PROGRAMS[1]}, "finish_reason": "abort"}]}
    assert post_chat(start_proxy(lambda _: (200, body, {}))).status_code == 502


def test_best_of_has_no_winner_when_no_program_can_be_scored(start_proxy):
    [choice] = start_proxy(make_responder(lambda body: [{"content": PROGRAMS[3]}] * 2))({"best_of": 2}).choices
    assert choice.latentcode.items() >= {"ranked": False, "rank": None, "score": None}.items()
    assert "does not parse" in choice.latentcode["reason"]


def test_models_and_health_follow_the_upstream(start_proxy):
    responses = [(200, {"data": [{"id": "org/big", "owned_by": "org"}]}, {})]
    url = start_proxy(lambda _: responses[-1]).url
    assert httpx.get(url + "models/org/big").json() == {"id": "org/big", "owned_by": "org"}
    assert httpx.get(url + "models/absent").json()["error"]["code"] == "model_not_found"
    assert httpx.get(url.replace("v1/", "health")).status_code == 200
    responses.append((503, b"loading", {}))
    assert httpx.get(url.replace("v1/", "health")).status_code == 503


def test_mini_swe_agent_is_a_client(start_proxy, tmp_path, create_mini_swe_agent):
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel

    def get_next_turn(body):
        done = body["messages"][-1]["role"] == "tool" and "42" in body["messages"][-1]["content"]
        command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" if done else "echo 42"
        call = CALL | {"function": {"name": "bash", "arguments": json.dumps({"command": command})}}
        return [{"content": None, "tool_calls": [call]}] * body["n"]

    model_kwargs = {
        "api_base": start_proxy(make_responder(get_next_turn)).url,
        "api_key": "unused",
        "extra_body": {"best_of": 2},
    }
    model = LitellmModel(
        model_name="openai/big", model_kwargs=model_kwargs, cost_tracking="ignore_errors", context_window=100_000
    )
    agent = create_mini_swe_agent(model, LocalEnvironment(cwd=str(tmp_path)), step_limit=3)
    assert agent.run("Finish.")["exit_status"] == "Submitted" and agent.n_calls == 2
