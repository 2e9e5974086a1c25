import json

import openai
import pytest

from latentcode.server.service import Service
from latentcode.server.tool_code import find_tool_code

CODE = "def f(x):\n    return x + 1"


def build_message(name="write", **arguments):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    "arguments",
    [
        {"command": "create", "path": "a.py", "file_text": CODE},
        {"file_path": "a.py", "edits": [{"old_string": "def f(x):\n    pass", "new_string": CODE}]},
        {"path": "a.py", "new_str": "    def f(x):\n        return x + 1"},
        {"code": CODE},
        {"command": f"mkdir -p src && cat <<'EOF' > src/a.py\n{CODE}\nEOF\nls"},
        {"command": ["bash", "-lc", f"python3 - <<PY\n{CODE}\nPY"]},
        {"command": f"python -c '{CODE}'"},
        {"input": "*** Begin Patch\n*** Add File: a.py\n+def f(x):\n+    return x + 1\n*** End Patch"},
    ],
)
def test_code_is_found_in_tool_arguments(arguments):
    assert find_tool_code(build_message(**arguments)).code.strip() == CODE


@pytest.mark.parametrize(
    "arguments",
    [
        {"command": "ls"},
        {"command": "view", "path": "a.py"},
        {"path": "README.md", "content": CODE},
        {"pattern": "def f(x): pass", "path": "a.py"},
        {"command": "cat <<EOF > notes.txt\nhello\nEOF"},
    ],
)
def test_other_tool_arguments_hold_no_code(arguments):
    assert find_tool_code(build_message(**arguments)) is None


@pytest.fixture
def select_choice(start_http_server, start_server, tiny_probe):
    def select_from(*messages):
        upstream = start_http_server(lambda _: (200, {"choices": [{"message": item} for item in messages]}, {}))
        client = openai.OpenAI(base_url=start_server(Service.load(upstream=upstream, probe=tiny_probe)), api_key="-")
        request = {"model": "big", "messages": [{"role": "user", "content": "Write f."}]}
        return client.chat.completions.create(**request, extra_body={"best_of": len(messages)}).choices[0]

    return select_from


def test_best_of_ranks_only_calls_with_the_same_tool_and_path(select_choice):
    broken, expected = build_message(path="a.py", text="def f(:"), build_message(path="a.py", text=CODE)
    others = [build_message(path="b.py", text=CODE), build_message("run", code=CODE), {"content": CODE}]
    choice = select_choice(broken, *others, expected)
    assert choice.message.tool_calls[0].model_dump() == expected["tool_calls"][0]
    assert choice.latentcode["ranked"] and len(choice.latentcode["scores"]) == 2


def test_call_without_code_is_not_replaced_by_one_with_code(select_choice):
    choice = select_choice(build_message("bash", command="ls"), build_message(path="a.py", text=CODE))
    assert choice.message.tool_calls[0].function.name == "bash" and not choice.latentcode["ranked"]
