"""Render a model's chat template deterministically, without losing tool calls or their results."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

Message = dict[str, Any]
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError)
# Templates that ask for the current date get this one, so that token ids and cache keys are the same every day.
TEMPLATE_DATE = datetime(2026, 1, 1)
_DATE_DIRECTIVES = {f"%{code}": TEMPLATE_DATE.strftime(f"%{code}") for code in "aAbBcCdDeFgGhHIjmMprRSTuUVwWxXyYzZ"}
_DATE_DIRECTIVES |= {f"%-{code}": str(int(_DATE_DIRECTIVES[f"%{code}"])) for code in "deHIjmMSy"}
# Shadows the `strftime_now` of transformers, which accepts only plain data as template variables.
_DATE_MACRO = """{% macro strftime_now(format) %}
{% set result = namespace(text=format) %}
{% for directive, value in date_directives.items() %}
{% set result.text = result.text.replace(directive, value) %}
{% endfor %}
{{- result.text -}}
{% endmacro %}
"""
_SENTINEL = "LATENTCODExSENTINEL"


class ChatTemplate:
    """The chat template of `tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._render_tool_exchange = lru_cache(self._render_tool_exchange_uncached)

    def render(self, messages: list[Message], tools: Any, *, thinking: bool, add_generation_prompt: bool) -> str:
        """Return the prompt text for `messages` and the definitions in `tools`.

        Tool calls that the template would omit become `<tool_call>` JSON in the message's content, and tool results
        that it would omit become user messages. Raises one of `TEMPLATE_ERRORS` if the template rejects the messages.
        """
        messages = [self._preserve_tool_use(message) for message in messages]
        return self._apply_template(messages, tools, thinking, add_generation_prompt)

    def _apply_template(self, messages: list[Message], tools: Any, thinking: bool, add_generation_prompt: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=_DATE_MACRO + self._tokenizer.get_chat_template(tools=tools),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            enable_thinking=thinking,
            date_directives=_DATE_DIRECTIVES,
        )

    def _preserve_tool_use(self, message: Message) -> Message:
        if message["role"] == "tool" and self._omits_part("result", 1, ""):
            return {"role": "user", "content": message.get("content") or ""}
        calls, content = message.get("tool_calls"), message.get("content")
        # Some templates render only the first call, or calls only in a message without content.
        if calls and self._omits_part("call", min(len(calls), 2), "text" if content else content):
            text = "\n".join(filter(None, [content, *map(_format_tool_call, calls)]))
            return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": text}
        return message

    def _omits_part(self, part: str, call_count: int, content: str | None) -> bool:
        """Return whether the template silently omits a "call" or a "result" from an exchange of this shape."""
        text = self._render_tool_exchange(call_count, content)
        return text is not None and any(f"{_SENTINEL}{part}{index}" not in text for index in range(call_count))

    def _render_tool_exchange_uncached(self, call_count: int, content: str | None) -> str | None:
        calls, results = [], []
        for index in range(call_count):
            call_id, function = f"call{index:05}", {"name": f"{_SENTINEL}call{index}", "arguments": {"value": 1}}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "content": f"{_SENTINEL}result{index}"})
        # A template may print a result's function name, which would hide an omitted call, so results carry none.
        assistant = {"role": "assistant", "content": content, "tool_calls": calls}
        try:
            return self._apply_template([{"role": "user", "content": "text"}, assistant, *results], None, False, True)
        except TEMPLATE_ERRORS:
            if content is None:  # the template may need string content, and still ignore the calls
                return self._render_tool_exchange(call_count, "")
            return None  # rendering the real messages reports the error


def _format_tool_call(call: Message) -> str:
    function = {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
