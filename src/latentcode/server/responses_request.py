"""A request of OpenAI's Responses API, and its translation to a chat request."""

# ruff: noqa: RUF012  # pydantic copies mutable defaults

import json
from typing import Any, Literal

from pydantic import Field

from latentcode.backends.chat_client import JSONObject
from latentcode.server.middleware import APIError
from latentcode.server.schemas import ChatRequest, Extensions, StrictModel, build_unsupported_error, parse_request

_FORWARDED_FIELDS = {
    *Extensions.model_fields,
    *("model", "temperature", "top_p", "seed", "stream", "parallel_tool_calls", "chat_template_kwargs"),
    *("user", "prompt_cache_key", "safety_identifier", "service_tier"),
}


class _TextOptions(StrictModel):
    format: JSONObject = {"type": "text"}
    verbosity: str | None = None


class ResponsesRequest(Extensions):
    """The body of `POST /v1/responses`. Nothing is stored, so each request holds its whole conversation."""

    model: str
    input: str | list[JSONObject]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[JSONObject] = []
    tool_choice: str | JSONObject = "auto"
    text: _TextOptions = _TextOptions()
    reasoning: JSONObject = {}
    previous_response_id: str | None = None
    # Forwarded unchanged.
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stream: bool = False
    parallel_tool_calls: bool = True
    chat_template_kwargs: JSONObject | None = None
    user: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    # These have no effect.
    metadata: JSONObject = {}
    client_metadata: JSONObject = {}
    store: bool = False
    include: list[str] = []
    stream_options: JSONObject = {}
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def to_chat_request(self) -> ChatRequest:
        """Return the equivalent chat request, or raise a 400 `APIError` that names what has no equivalent."""
        if self.previous_response_id:
            raise build_unsupported_error("previous_response_id", ", as nothing is stored; send every item in 'input'")
        body = self.model_dump(include=_FORWARDED_FIELDS, exclude_unset=True)
        optional_fields = {
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.get("effort"),
            "verbosity": self.text.verbosity,
            "response_format": _convert_format(self.text.format),
            "stream_options": self.stream and {"include_usage": True},
            "tools": [_convert_tool(tool, f"tools.{index}") for index, tool in enumerate(self.tools)],
        }
        if not self.tools:
            body.pop("parallel_tool_calls", None)  # chat servers reject it without tools
        elif (choice := self.tool_choice) != "auto":
            body["tool_choice"] = choice if isinstance(choice, str) else _convert_tool(choice, "tool_choice")
        body |= {name: value for name, value in optional_fields.items() if value}
        return parse_request(ChatRequest, json.dumps(body | {"messages": self._build_messages()}))

    def _build_messages(self) -> list[JSONObject]:
        messages: list[JSONObject] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            match {"type": "message"} | item:
                case {"type": "message", "role": str(role), "content": content}:
                    role = "system" if role == "developer" else role  # most chat templates lack that role
                    messages.append({"role": role, "content": _convert_content(content, f"input.{index}.content")})
                case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append({"role": "assistant", "content": None})
                    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                    messages[-1].setdefault("tool_calls", []).append(call)
                case {"type": "function_call_output", "call_id": call_id, "output": output}:
                    content = _convert_content(output, f"input.{index}.output")
                    messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
                case {"type": "reasoning"}:
                    pass
                case _:
                    message = f"input.{index} must be a complete message, function_call or function_call_output item."
                    raise APIError(400, message, param=f"input.{index}")
        return messages


def _convert_content(content: Any, param: str) -> str | list[JSONObject]:
    if isinstance(content, str):
        return content
    parts: list[JSONObject] = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "input_text" | "output_text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image_url", "image_url": {"url": url, "detail": part.get("detail") or "auto"}})
            case _:
                raise APIError(400, f"{param} must hold only text and image URLs.", param=param)
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _convert_tool(tool: JSONObject, param: str) -> JSONObject:
    if tool.get("type") != "function":
        raise build_unsupported_error(param, ", as only tools of type 'function' are")
    names = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {name: tool[name] for name in names if tool.get(name) is not None}}


def _convert_format(text_format: JSONObject) -> JSONObject | None:
    if text_format.get("type") != "json_schema":
        return None if text_format.get("type") == "text" else text_format
    return {"type": "json_schema", "json_schema": {name: text_format[name] for name in text_format.keys() - {"type"}}}
