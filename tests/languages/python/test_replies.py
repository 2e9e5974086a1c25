"""Model-written reply formats, and the program to extract from each."""

import time

import pytest

from latentcode import Sample, Task
from latentcode.languages import extract_code, extract_sample_code
from latentcode.languages.python.normalization import normalize_code

FUNCTION_TASK = Task("t", 'def size(x):\n    """Count."""\n', entry_point="size", kind="humaneval")
SCRIPT_TASK = Task("s", "Square the sum.", kind="livecodebench", starter="")
CODE = "def size(x):\n    return len(x)"
BLOCK = f"```python\n{CODE}\n```"
DRAFT = "```python\ndef size(x):\n    return 0\n```"
SCRIPT = "a, b = map(int, input().split())\nprint((a + b) ** 2)"
REASONING_MARKERS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
    ("analysisWe count.", "assistantfinal"),
]
WRAPPERS = [
    "{}\n\nThis returns the result.",
    "Here's the code:\n{}\nIt's O(1) (see above.\n\n- `len` counts\n- done",
    "## Solution\n\n{}\n\n**Explanation**\n1. It counts.\nComplexity: O(n)",
    "代码如下\uff1a\n{}\n希望有帮助。",
    "Sure!\n{}\nThanks",
    "python\n{}",
    "<answer>{}</answer>",
    "<think>easy\n<answer>\n{}\n</answer>",
    "<solution>\n```python\n{}\n```\n</solution>",
    "Use <code>len</code>:\n<code>\n{}\n</code>",
    "[PYTHON]\n{}\n[/PYTHON]\n[TESTS]\nassert False\n[/TESTS]",
    "The answer is \\boxed{{{}}}.",
    "<|begin_of_box|>{}<|end_of_box|>",
    "{}<|im_end|>\n<|im_start|>user\n" + DRAFT,
    "<s> {}</s>",
    "{}<\uff5cend▁of▁sentence\uff5c>",
    "<|im_start|>user\n" + DRAFT + "<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>",
    "```python\n{}\n``` This counts.",
    "````python\n{}\n```\nThat is all.",
    "```python\n{}\n`````",
    "Here: ```python {}``` Done.",
    "```{}```",
    "~~~ {{.python}}\n{}\n~~~",
    '```python title="a.py"\n{}\n```',
    "````markdown\nText\n```python\n{}\n```\n````\nOutput:\n```\n3\n```",
    "```python\n```python\n{}\n```\n```",
    "```python\n{}\n\nThis is the whole program.",
    "```text\n{}\n```",
    "I put it in a ```python block as asked.\n```\n{}\n```",
    "{}\n```\nThat is all.",
    "{}\n\nThe output is:\n```\n3\n```",
    "{}\n<reasoning>\n" + DRAFT + "\n</reasoning>",
]


def extract_normalized_code(text, task=FUNCTION_TASK, continues=False):
    return normalize_code(extract_sample_code(Sample(task, text, is_completion=continues))).code


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapper_is_removed_from_function_and_script(wrapper):
    assert extract_normalized_code(wrapper.format(CODE)) == CODE
    assert extract_normalized_code(wrapper.format(CODE), continues=True) == CODE
    assert extract_normalized_code(wrapper.format(SCRIPT), SCRIPT_TASK) == SCRIPT


@pytest.mark.parametrize(
    "reply",
    [
        "Use this:\n\n    def size(x):\n        return len(x)\n\nDone.",
        "> ```python\n> def size(x):\n>\n>     return len(x)\n> ```",
        "Simply `def size(x): return len(x)` will do.",
        f"The function is: {CODE}",
        f"{CODE}\n\nsize('abc') returns 3",
        f'<pre><code class="language-python">{CODE}</code></pre>',
        f"<think>a</think>\n{BLOCK}\nI removed the </think> tag.",
        f"```python\ntext = input()\n{CODE}\nprint(size(text))\n```",
        f"def size(x):\n    return 0\nWait, that is wrong.\n{CODE}",
        f"<answer>{CODE}</answer>\nA wrong version is\n{DRAFT}",
        f'{CODE}\n\n\ndef other(x):\n    """cut',
        f"```python\n{CODE}\n\n>>> size('a')\n1\n```",
        f"{BLOCK}\n```python\nassert size('a') == 2\n```",
    ],
)
def test_function_is_found_in_irregular_reply(reply):
    assert extract_normalized_code(reply) == CODE


@pytest.mark.parametrize(("start", "end"), REASONING_MARKERS)
def test_draft_in_reasoning_is_never_the_program(start, end):
    for ending in ('I say "done"', "I'm done", 'It starts with """', "x = 1  # fine", "ok\n"):
        assert extract_normalized_code(f"{start}\n{DRAFT}\n{ending}{end}\n{CODE}") == CODE
    assert extract_normalized_code(f"{DRAFT}\nIt's 'done'{end}Here's it:\n{CODE}") == CODE
    assert extract_code(f"{start}\n{BLOCK}\nwait", FUNCTION_TASK) == ""


@pytest.mark.parametrize(
    "literal",
    ["'```'", "'a </think> b'", "'<|im_end|> <answer>'", "'''\n```python\n</think>\n```\n<think>\nHi there.\n'''"],
)
@pytest.mark.parametrize("wrapper", ["```python\n{}\n```", "Here it is:\n{}\nAll done.", "<think>a</think>\n{}"])
def test_markers_inside_string_literals_are_preserved(wrapper, literal):
    code = f"def size(x):\n    return x.count({literal})"
    assert extract_code(wrapper.format(code), FUNCTION_TASK).strip() == code


@pytest.mark.parametrize(
    "demo",
    [
        "assert size('abc') == 4",
        "# Example\nx = input()\nprint(size(x))",
        "data = open('missing').read()\nresult = size(data)\nopen('missing').close()",
        "for x in ['a']:\n    assert size(x) == 2",
        "if __name__ == '__main__':\n    print(size(input()))",
    ],
)
def test_demo_is_removed_from_reply_but_not_from_whole_program(demo):
    program = f"{CODE}\n\n{demo}\n"
    for task in (FUNCTION_TASK, Task("t", "Write size(x)."), Task("t", "Count.", "assert size('') == 0")):
        assert extract_sample_code(Sample(task, f"```python\n{program}```")) == CODE + "\n"
        assert extract_sample_code(Sample(task, program)) == program
    for task in (SCRIPT_TASK, Task("t", "Write a script that prints size(x).")):
        assert extract_code(f"```python\n{program}```", task) == program


def test_setup_after_function_survives_demo_removal():
    program = (
        "def size(x):\n    return TABLE[x] + OFFSET\nTABLE = {}\ndef fill():\n    TABLE['a'] = 1\nfill()\n"
        "for key in 'bc':\n    TABLE[key] = 2\nOFFSET = 1\nsize = staticmethod(size)\nsys.setrecursionlimit(9999)\n"
    )
    assert extract_code(f"```\n{program}print(size('a'))\n```", FUNCTION_TASK) == program


@pytest.mark.parametrize(
    "overrun",
    [
        'def other(x):\n    """cut',
        "def size(x):\n    return 0",
        "import missing\nfrom solution import size\ndef check(f):\n    assert f('') == 1\ncheck(size)",
        "print(size(input()))",
        f"This counts. Next problem:\n{DRAFT}",
        "<|endoftext|>import missing",
    ],
)
def test_base_model_overrun_is_removed(overrun):
    assert extract_normalized_code(f"    return len(x)\n\n\n{overrun}", continues=True) == CODE


def test_helper_after_completion_body_is_kept():
    completion = "    return count(x)\ndef count(x):\n    return len(x)\ndef other(:"
    assert extract_normalized_code(completion, continues=True).endswith("def count(x):\n    return len(x)")


def test_import_inside_starter_is_kept_when_completion_redefines_function():
    task = Task("t", 'def f(x):\n    import math\n    """Round."""\n', entry_point="f", kind="humaneval")
    assert "\nimport math\n" in extract_sample_code(
        Sample(task, "def f(x):\n    return math.ceil(x)\n", is_completion=True)
    )


@pytest.mark.parametrize(
    "reply",
    [
        f"```python\n{SCRIPT}\n```\nIt reads:\n```python\na, b = map(int, input().split())\n```",
        f"```python\n{SCRIPT}\n```\nTest:\n```python\nimport io, sys\nsys.stdin = io.StringIO('1 2')\n{SCRIPT}\n```",
        "First read:\na, b = map(int, input().split())\nThen print it:\nprint((a + b) ** 2)",
    ],
)
def test_script_is_complete_when_reply_has_fragments(reply):
    assert extract_normalized_code(reply, SCRIPT_TASK) == SCRIPT


@pytest.mark.parametrize(
    "reply",
    ["I can't help with that.", "Sorry", "Sorry, no", "N/A", "No.\n\n- It is unsafe\n- Try `len`", "抱歉\uff0c不行。"],
)
@pytest.mark.parametrize("task", [FUNCTION_TASK, SCRIPT_TASK])
def test_refusal_gives_empty_program(reply, task):
    assert extract_code(reply, task) == extract_sample_code(Sample(task, reply, is_completion=True)) == ""


@pytest.mark.parametrize(
    "code",
    [
        "def size(x):\n    y = 1\n    if x\n        return y",
        "def size(x):\n    y = 1\nreturn y",
        "def size(x):\n    return g(x)\ndef g(x:",
    ],
)
def test_invalid_function_is_not_repaired_by_truncation(code):
    assert extract_code(f"```python\n{code}\n```", FUNCTION_TASK).strip() == code


def test_expression_without_call_has_no_normal_form():
    assert normalize_code("import os\nnot possible").error == "empty: it holds no code"


def test_bare_solution_with_truncated_test_stays_invalid():
    assert not extract_normalized_code(f"{CODE}\nassert size([1, 2,")


def test_users_file_with_syntax_error_after_function_stays_invalid():
    assert not extract_normalized_code(f"{CODE}\ndef other(:\n", Task("t", "Count.", entry_point="size"))


@pytest.mark.parametrize(
    "unit", ["`", "```\n", '"""\n```\n', "<think>", "</think>\n", "Some text.\nx = 1\n", " ", "\n", "'\\", "a"]
)
def test_extraction_of_long_repetitive_reply_is_fast(unit):
    start_time = time.process_time()
    assert "len(x)" in extract_code(f"{BLOCK}\n" + unit * (60_000 // len(unit)) + f"\n{BLOCK}", FUNCTION_TASK)
    assert time.process_time() - start_time < 3
