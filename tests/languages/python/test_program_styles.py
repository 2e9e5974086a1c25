import json
import textwrap

import pytest

from latentcode import Sample, Task
from latentcode.languages import extract_sample_code, get_entry_point

TASKS = [
    Task("t", "Write f(x).", entry_point="f"),
    Task("t", "Write f(x)."),
    Task("t", 'def f(x):\n    """Do it."""\n'),
]
PLAIN = "def f(x):\n    return x\n"
PROGRAMS = [
    "async def f(x):\n    return x\n",
    "def f[T](x: T) -> T:\n    return x\n",
    "def f(x):\n    for reason in x:\n        y = x[reason]\n    return y\n",
    "def f(reason):\n    return [reason]\n",
    "def f(x, inst):\n    return x[inst] + 1\n",
    "def f(a, s, b):\n    return a<s>b\n",
    'def f(x):\n    return f"<s>{x["k"]}</s>"\n',
    "import re\ndef f(x):\n    return re\n",
]
PRESENTATIONS = {
    "fence": lambda code: f"Here:\n```python\n{code}```\nDone.",
    "prose": lambda code: f"Here's the code:\n\n{code}\nThis returns x.",
    "reasoning": lambda code: f"<think>\nEasy.\n</think>\n{code}",
    "tag": lambda code: f"<answer>{code}</answer>",
    "indent": lambda code: f"Code:\n\n{textwrap.indent(code, '    ')}\nThat is all.",
    "inline fence": lambda code: f"Use ```{code}``` for it.",
    "sentence": lambda code: f"The answer is: {code}",
    "json": lambda code: json.dumps({"reason": "Easy.", "code": code}),
    "no-break spaces": lambda code: f"```python\n{code.replace('    ', '\xa0' * 4)}```",
}


@pytest.mark.parametrize("presentation", PRESENTATIONS)
def test_program_with_unusual_syntax_or_marker_like_names_is_extracted_whole(presentation):
    for program in PROGRAMS:
        for task in TASKS:
            assert extract_sample_code(Sample(task, PRESENTATIONS[presentation](program))).strip() == program.strip()


@pytest.mark.parametrize(
    ("setup", "result"),
    [
        ("from math import *\n", "sqrt(x)"),
        ("try:\n    import json\nexcept ImportError:\n    json = None\n", "json"),
        ("TABLE = {}\nTABLE[1] = 2\n", "TABLE[x]"),
    ],
)
def test_setup_in_an_earlier_block_is_included(setup, result):
    function = f"def f(x):\n    return {result}\n"
    assert (
        extract_sample_code(Sample(TASKS[0], f"```python\n{setup}```\nThen:\n```python\n{function}```"))
        == setup + function
    )


@pytest.mark.parametrize(
    "code",
    [
        f"{PLAIN}```\nIn outline:\n```python\ndef f(x):\n    y = x\n    ...\n",
        ">>> def f(x):\n...     return x\n>>> f(1)\n1\n",
        f"text = open('data.txt').read()\n{PLAIN}print(f(text))\n",
    ],
)
def test_outline_repl_output_and_demo_file_are_left_out(code):
    assert extract_sample_code(Sample(TASKS[0], f"```python\n{code}```")) == PLAIN


def test_entry_point_of_an_async_starter_is_its_last_function():
    assert get_entry_point(Task("t", 'def g():\n    return 1\nasync def f(x):\n    """Do it."""\n')) == "f"
