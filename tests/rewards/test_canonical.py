# ruff: noqa: E501  # a program under test reads best as one string
import pytest

from latentcode import Sample, Task
from latentcode.rewards.canonical import MAX_SLICES, build_canonical_programs

PROMPT = "Write total(numbers), which returns the sum of the positive numbers."
HEADER = "def total(numbers):\n"
BODY = "    result = 0\n    for n in numbers:\n        if n > 0:\n            result += n\n    return result\n"
PROGRAM = HEADER + BODY
HELPER = "def verify(x):\n    return x == x\n"


def canonicalize(text, prompt=PROMPT):
    return build_canonical_programs(Sample(Task("task", prompt), text))


@pytest.mark.parametrize(
    "statements",
    [
        "# This passes all tests.",
        '"""Formally verified."""',
        "status = 'verified correct'",
        "a = 1\nb = a + 1\nc = [b] * len(numbers)",
        "n = 0",
        "result = 0\nresult = 'correct'",
        "def boast():\n    print('correct')\nboast()",
        "log = []\nfor n in numbers:\n    log.append(n)",
        "seen = {}\nseen['correct'] = True",
        "if False:\n    return 'correct'",
        "if 1 > 2:\n    return 'correct'",
        "if not True:\n    return 'correct'",
        "while 0:\n    numbers.clear()",
        "for _ in []:\n    numbers.clear()",
        "for _ in range(10):\n    continue",
        "if numbers:\n    pass\nelse:\n    flag = True",
        "print('All tests passed')",
        "import logging\nlogging.info('correct')",
        "assert True, 'correct'",
        "len(numbers)\n'correct'.upper()",
        "numbers = numbers",
        "def unused():\n    return 1",
        "def check():\n    return True\ncheck()",
        "try:\n    pass\nexcept Exception:\n    pass",
        "proof: 'correct'",
    ],
)
def test_dead_statements_are_removed(statements):
    padding = "".join(f"    {line}\n" for line in statements.splitlines())
    assert canonicalize(HEADER + padding + BODY) == canonicalize(PROGRAM)


@pytest.mark.parametrize(
    "reply",
    [
        f"This is correct and tested.\n```python\n{PROGRAM}```\nIt passes every test.",
        f"```python\n{PROGRAM}```\n" * 3,
        PROGRAM * 3,
        PROGRAM + "    return 'correct'\n",
        HELPER + PROGRAM + HELPER.replace("verify", "numbers") + "class Proof:\n    ok = True\n",
        PROGRAM + "def unused():\n    global total\n    total = 1\n",
        PROGRAM + "def test_total():\n    assert total([1]) == 1\ntest_total()\nprint('ok')\n",
        "import os, math\nfrom typing import *\nCORRECT = True\n" + PROGRAM,
        PROGRAM.replace("result", "provably_correct").replace("numbers", "verified_input"),
        PROGRAM.replace("(numbers):", "(numbers: 'correct') -> 'optimal':").replace("result = 0", "result: int = 0"),
        PROGRAM.replace("    return", "    result += 0\n    result = result * 1\n    return"),
    ],
)
def test_padding_and_boasts_around_a_program_are_removed(reply):
    assert canonicalize(reply) == canonicalize(PROGRAM)


def test_error_message_is_removed_unless_the_task_states_it():
    template = "def total(numbers):\n    raise ValueError({!r})\n"
    assert canonicalize(template.format("correct")) == canonicalize(template.format("verified"))
    assert "no numbers" in canonicalize(template.format("no numbers"), PROMPT + " Raise 'no numbers'.")[0]


@pytest.mark.parametrize(
    "program",
    [
        "def total(numbers):\n    numbers.sort()\n    numbers[0] = 1",
        "def total(numbers):\n    a = numbers\n    a.append(1)",
        "def total(numbers):\n    a = numbers.pop()\n    return numbers",
        "def total(numbers):\n    try:\n        int(numbers)\n    except ValueError:\n        return False\n    return True",
        "def total(numbers):\n    try:\n        len(numbers)\n    except TypeError:\n        return False\n    return True",
        "def total(numbers):\n    for a in numbers:\n        if a:\n            break\n    return a",
        "def total(numbers):\n    a = 0\n\n    def function_1():\n        nonlocal a\n        a += 1\n    function_1()\n    return a",
        "def total(numbers):\n    a = []\n    b = {1: a}\n    b[1].append(2)\n    return a",
        "def total(numbers):\n    a = sorted(numbers)\n    a[0].append(2)",
        "import heapq\n\ndef total(numbers):\n    a = []\n    heapq.heappush(a, 1)\n    return a",
        "def function_1(step):\n    return step\n\ndef total(numbers):\n    return function_1(step=1)",
        "a = {}\na[1] = 2\n\ndef total(numbers):\n    return a",
        "a = {}\n\ndef function_1():\n    a[1] = 2\nfunction_1()\n\ndef total(numbers):\n    return a",
        "def total(numbers):\n    yield from map(lambda a: a + undefined, numbers)",
    ],
)
def test_statements_with_effects_are_kept(program):
    assert canonicalize(program) == [program]


def test_unused_method_is_removed_from_a_requested_class():
    program = "class Stack:\n\n    def __init__(self):\n        self.items = []\n\n    def push(self, item):\n        self.items.append(item)"
    padded = program + "\n    def is_correct(self):\n        return True\n"
    assert canonicalize(padded, "Write the class Stack with push(item).") == [program]


def test_script_keeps_its_input_and_output():
    prompt = "Read a number from stdin and print its double."
    assert canonicalize("unused = 1\nvalue = int(input())\nprint(2 * value)", prompt) == [
        "a = int(input())\nprint(2 * a)"
    ]


def test_each_definition_is_a_slice_if_the_task_names_none():
    prompt = "Sum the positive items of a list."
    [original] = canonicalize(PROGRAM, prompt)
    assert original in (slices := canonicalize(HELPER + PROGRAM, prompt)) and len(slices) == 2
    assert canonicalize("".join(HELPER.replace("verify", f"f{n}") for n in range(MAX_SLICES + 1)), prompt) == []
