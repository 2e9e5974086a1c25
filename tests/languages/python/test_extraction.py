import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentcode import Sample, Task
from latentcode.languages import extract_code, extract_sample_code
from latentcode.languages.python.normalization import normalize_code, returns_constant

STARTER_TASK = Task("t", 'def add(a, b):\n    """Add them."""\n', entry_point="add")
PROSE_TASK = Task("t", "Write add(a, b).")
PROGRAM = "def add(a, b):\n    return a + b"
REPLIES = [
    PROGRAM,
    "\ufeffdef add(a,b):  \r\n\t'''Correct and fully tested.'''\r\n\treturn (a+b)  # verified\r\n\r\n",
    f"Here it is:\n```python\n{PROGRAM}\n```\nUse it so:\n```python\nprint(add(1, 2))\n```",
    f"```bash\npip install x\n```\n```Python\n{PROGRAM}",
    "1. The code:\n   ```py\n   def add(a, b):\n       return a + b\n   ```\n",
    f"```\n{PROGRAM}```",
    f"Sure, here is the function:\n\n{PROGRAM}\n\nIt returns the sum.",
    f"This will\nreturn the sum:\n```\n{PROGRAM}\n```",
    f"```python\n{PROGRAM}  # not ''', nor '</think>'\n```\nDone.",
    f"~~~python\n{PROGRAM}\n~~~",
    f"{PROGRAM}\n```\nThat adds them.",
    f"<think>\n```python\ndef add(a, b):\n    return 0\n```\n</think>\n```python\n{PROGRAM}\n```",
    f"Wrong:\n```python\ndef add(a, b):\n    return a - b\n```\nFixed:\n```python\n{PROGRAM}\n```",
    f"```python\n{PROGRAM}\n```\n```python\ndef test_add():\n    assert add(1, 1) == 2\n```",
    f"```python\n{PROGRAM}\n```\n```python\ndef main():\n    print(add(1, 1))\n```",
    '```python\ndef add(a, b):\n    """Like so:\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b\n```',
]


def normalize_text(text, task, continues=False):
    return normalize_code(extract_sample_code(Sample(task, text, is_completion=continues)), task.entry_point)


@pytest.mark.parametrize("task", [STARTER_TASK, PROSE_TASK], ids=["started", "prose"])
@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("reply", REPLIES)
def test_reply_formats_normalize_to_same_code(reply, task, continues):
    assert normalize_text(reply, task, continues).code == PROGRAM


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("body", ["    return a + b\n", "return a + b", "```python\n    return a + b\n```"])
def test_body_is_appended_to_starter_code(body, continues):
    assert normalize_text(body, STARTER_TASK, continues).code == PROGRAM
    in_markdown = Task("t", f"# Adding\nComplete this:\n```python\n{STARTER_TASK.prompt}```\n")
    assert normalize_text(body, in_markdown, continues).code == PROGRAM


def test_extract_code_adds_only_used_helpers_and_imports():
    task = Task("t", "import os\nimport math\ndef half(x):\n    return math.floor(x / 2)\ndef f(x):\n    '''Go.'''")
    program = extract_code("```python\nimport re\n```\n```python\ndef f(x):\n    return half(x), re\n```", task)
    assert program.startswith("import math\ndef half(x):") and "import re" in program and "import os" not in program


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "empty"),
        ("# only a comment", "empty"),
        ("```python\n```", "empty"),
        ("def add(a, b):\n    raise NotImplementedError", "empty"),
        (f"<think>\n```python\n{PROGRAM}\n```\nHmm", "empty"),
        ("def add(a, b:\n    return", "does not parse: line"),
        ("I cannot help with that.", "empty"),
        ("x = " + "(" * 500, "does not parse"),
        ("x = 1" + "+1" * 100_000, "does not parse"),
        ("x = 1\n" * 200_000, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_unscorable_program_has_error(text, expected_error):
    assert normalize_text(text, STARTER_TASK).error.startswith(expected_error)


@pytest.mark.parametrize("kind", ["own", "humaneval"])
@pytest.mark.parametrize("continues", [False, True])
def test_fence_has_no_effect_when_program_uses_starter_import(kind, continues):
    task, code = Task("t", "import math\ndef f(x):\n    'Go.'", kind=kind), "def f(x):\n    return math.e"
    unfenced_code = normalize_text(code, task, continues).code
    assert unfenced_code == normalize_text(f"```python\n{code}\n```", task, continues).code
    assert ("import math" in unfenced_code) == (continues or kind == "own")


@pytest.mark.parametrize(
    ("blocks", "expected_indices"),
    [
        (["print(1)", "1\n" * 9], [0]),
        (["def gcd(a, b):\n    return a", "print(int(input()))"], [1]),
        (["def solve():\n    print(input())", "solve()"], [0, 1]),
        (["def f():\n    return 1", "def g():\n    return 2", "print(f(), g(input()))"], [0, 1]),
    ],
)
def test_extract_code_selects_blocks_without_entry_point(blocks, expected_indices):
    reply = "\nThen:\n".join(f"```\n{block}\n```" for block in blocks)
    assert extract_code(reply, PROSE_TASK) == "".join(blocks[index] + "\n" for index in expected_indices)


def test_returns_constant_is_true_for_at_most_one_result():
    assert returns_constant("def f(x):\n    return []", "f") and returns_constant("def f(x):\n    x.sort()", "f")
    assert not returns_constant("def f(x):\n    if x:\n        return True\n    return False", "f")


REPLY_FRAGMENTS = [
    "```",
    "```python",
    "def add(a, b):",
    "    return a",
    "text",
    '"""',
    "<think>",
    "</think>",
    "\0",
    "",
    "\ud800",
]


@given(st.lists(st.sampled_from(REPLY_FRAGMENTS) | st.text(max_size=8), max_size=10).map("\n".join))
def test_normalization_is_idempotent_or_has_error_for_any_reply(reply):
    normalized = normalize_text(reply, STARTER_TASK)
    assert bool(normalized.code) != bool(normalized.error)
    assert not normalized.code or normalize_code(normalized.code, "add") == normalized


def test_body_is_appended_to_starter_with_local_import():
    task = Task("t", 'def f(x):\n    import math\n    """Round up."""\n', entry_point="f")
    assert extract_sample_code(Sample(task, "    return math.ceil(x)\n", is_completion=True)).startswith(task.prompt)
