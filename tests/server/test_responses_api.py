import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from latentcode.server.service import Service

TOOL = {"type": "function", "name": "bash", "parameters": {"type": "object"}, "strict": False}
CALL = {"id": "call_1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
USAGE = {"prompt_tokens": 5, "completion_tokens": 7}


@pytest.fixture
def start_proxy(start_http_server, start_server, tiny_probe):
    """Return a function that gives a client, and the bodies received by an upstream that sends `response`."""

    def start_with_response(response):
        bodies = []
        upstream = start_http_server(lambda request: bodies.append(request.body) or (200, response, {}))
        url = start_server(Service.load(upstream=upstream, probe=tiny_probe))
        return openai.OpenAI(base_url=url, api_key="unused", max_retries=0).responses, bodies

    return start_with_response


def build_completion(*messages):
    choices = [{"message": {"role": "assistant", **message}, "finish_reason": "stop"} for message in messages]
    return {"choices": choices, "usage": USAGE}


def format_stream(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks).encode()


def build_chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def test_tool_conversation_round_trips_through_the_chat_api(start_proxy):
    responses, bodies = start_proxy(
        build_completion({"content": "Listing.", "reasoning_content": "Hm.", "tool_calls": [CALL]})
    )
    first = responses.create(model="big", input="Look.", tools=[TOOL])
    Response.model_validate(first.to_dict())
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert (first.output_text, first.status, first.usage.total_tokens) == ("Listing.", "completed", 12)
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "a.py"}
    responses.create(
        model="big",
        instructions="Be brief.",
        input=[{"role": "user", "content": [{"type": "input_text", "text": "Look."}]}, *first.output, result],
        tools=[TOOL],
        tool_choice={"type": "function", "name": "bash"},
        max_output_tokens=9,
        reasoning={"effort": "low"},
        text={"format": {"type": "json_schema", "name": "reply", "schema": {}}},
        store=False,
    )
    assert bodies[1] == {
        "model": "big",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": "Listing.", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "a.py"},
        ],
        "tools": [
            {"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}, "strict": False}}
        ],
        "tool_choice": {"type": "function", "function": {"name": "bash"}},
        "max_completion_tokens": 9,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": {}}},
    }


def test_upstream_deltas_become_valid_events(start_proxy):
    responses, _ = start_proxy(
        format_stream(
            build_chunk(reasoning="Hm."),
            build_chunk(content="Hé"),
            build_chunk(content="llo"),
            build_chunk(tool_calls=[{"index": 0, "id": "call_1", "function": {"name": "bash", "arguments": "{"}}]),
            build_chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": "}"}}]),
            {"choices": [], "usage": USAGE},
        )
    )
    events = list(responses.create(model="big", input="Hi", tools=[TOOL], stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.delta for event in events if event.type == "response.output_text.delta"] == ["Hé", "llo"]
    with responses.stream(model="big", input="Hi", tools=[TOOL]) as stream:
        final = stream.get_final_response()
    assert (final.output_text, final.output[2].arguments, final.usage.output_tokens) == ("Héllo", "{}", 7)


@pytest.mark.parametrize("ending", [[], [{"error": {"message": "Out of memory."}}], [build_chunk("abort")], [[1]]])
def test_broken_stream_fails_and_completes_no_item(ending, start_proxy):
    responses, _ = start_proxy(format_stream(build_chunk(tool_calls=[CALL]), *ending))
    *events, last = responses.create(model="big", input="Hi", stream=True)
    assert last.type == "response.failed" and last.response.error.message
    assert not any(event.type.endswith(".done") for event in events)


def test_best_of_selects_the_response_with_or_without_streaming(start_proxy):
    program = "def f(x):\n    return x"
    responses, bodies = start_proxy(build_completion({"content": "```python\ndef f(:\n```"}, {"content": program}))
    request = {"model": "big", "input": "Write f.", "extra_body": {"best_of": 2}}
    complete, streamed = responses.create(**request), list(responses.create(**request, stream=True))[-1].response
    assert complete.output_text == streamed.output_text == program and bodies[0]["n"] == 2
    assert complete.latentcode == streamed.latentcode and complete.latentcode["rank"] == 1


def test_unsupported_fields_are_refused_by_name(start_proxy):
    responses, bodies = start_proxy({})
    for fields, param in [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content"),
        ({"conversation": "conv_1"}, "conversation"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(**{"model": "big", "input": "Hi"} | fields)
        assert caught.value.param == param
    assert not bodies


def test_local_model_gives_the_same_text_as_the_chat_api(tiny_model_directory, tiny_probe, start_server):
    service = Service.load(tiny_model_directory, probe=tiny_probe)
    client, fields = openai.OpenAI(base_url=start_server(service), api_key="-"), {"model": service.provider.name}
    chat = client.chat.completions.create(
        **fields, messages=[{"role": "user", "content": "Hi"}], temperature=0, max_tokens=12
    )
    *_, last = client.responses.create(**fields, input="Hi", temperature=0, max_output_tokens=12, stream=True)
    assert last.type == "response.incomplete" and last.response.incomplete_details.reason == "max_output_tokens"
    assert last.response.output_text == chat.choices[0].message.content
