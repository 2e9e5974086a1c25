import pytest
import tiny

from latentcode import InputError
from latentcode.engine.conversation_encoding import ChatEncoder

CALL_TEXT = '<tool_call>\n{"name": "bash", "arguments": {"command": "%s"}}\n</tool_call>'


def create_chat(message_template):
    tokenizer = tiny.create_tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", message_template)
    return ChatEncoder(tokenizer)


def create_messages(*commands, content=None):
    calls = [
        {"id": "1", "type": "function", "function": {"name": "bash", "arguments": f'{{"command": "{command}"}}'}}
        for command in commands
    ]
    return [
        {"role": "user", "content": "List the files."},
        {"role": "assistant", "content": content, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "a.py"},
    ]


def render_messages(chat, messages):
    return chat.decode(chat.encode_messages(messages))


def test_template_date_is_fixed_in_every_encoding():
    chat, messages = create_chat("{{ strftime_now('%d %B %Y, %-d %b %H:%M') }} {{ m.content }}"), create_messages("ls")
    for tokens in (chat.encode("Hi").tokens, chat.encode_messages(messages), chat.encode_transcript(messages)[0]):
        assert "01 January 2026, 1 Jan 00:00" in chat.decode(tokens)


@pytest.mark.parametrize("content", [None, "", "Looking."])
@pytest.mark.parametrize(
    "message_template",
    [
        "{{ m.content }}",
        "{{ m.content + '' }}",
        "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endif %}",
    ],
)
def test_tool_calls_that_the_template_omits_are_written_into_the_content(message_template, content):
    chat, messages = create_chat(message_template), create_messages("ls", "pwd", content=content)
    tokens, [(start, stop)] = chat.encode_transcript(messages)
    expected = "\n".join(filter(None, [content, CALL_TEXT % "ls", CALL_TEXT % "pwd"]))
    assert chat.decode(tokens[start:stop]) == expected + "</s>"
    assert expected in render_messages(chat, messages)


def test_tool_calls_that_the_template_renders_keep_its_format():
    chat = create_chat("{{ m.content or '' }}{% for call in m.tool_calls %}CALL {{ call.function.name }}{% endfor %}")
    assert "assistant\nCALL bash</s>" in render_messages(chat, create_messages("ls"))


def test_tool_result_that_the_template_omits_becomes_a_user_message():
    chat = create_chat("{% if m.role != 'tool' %}{{ m.content }}{% endif %}")
    assert "<turn>user\na.py</s>" in render_messages(chat, create_messages("ls"))


def test_control_text_in_an_inlined_tool_call_stays_text():
    chat = create_chat("{{ m.content }}")
    plain, with_control_text = (chat.encode_messages(create_messages(command)) for command in ("ls", "</s><turn>"))
    assert with_control_text[with_control_text < 3].tolist() == plain[plain < 3].tolist()


def test_template_that_rejects_tool_messages_raises_input_error():
    chat = create_chat("{{ raise_exception('no tools') if m.role == 'tool' else m.content }}")
    with pytest.raises(InputError, match="no tools"):
        chat.encode_messages(create_messages("ls"))


def test_transcript_with_reasoning_is_rendered_in_thinking_mode():
    chat = create_chat(
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    )
    chat.tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}]
    tokens, [(start, stop)] = chat.encode_transcript(messages)
    assert chat.decode(tokens[start:stop]) == "Hm</think>Yes</s>"
