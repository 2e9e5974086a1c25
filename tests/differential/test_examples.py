import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentcode.differential.examples import find_examples, parse_expectation


def list_checks(text, entry_point="f"):
    examples = find_examples(text, entry_point)
    return [(step.source, step.expected) for steps in examples for step in steps if step.expected is not None]


@pytest.mark.parametrize(
    "text",
    [
        'def f(x):\n    """Sort.\n    >>> f([2, 1])\n    [1, 2]\n    """',
        '>>> f([2, 1]) == [1, 2]\n"""',
        "assert f([2, 1]) == [1, 2]",
        "f([2, 1]) -> [1, 2]",
        "* f([2, 1]) ➞ [1, 2]",
        "f([2, 1]) ==> [1, 2]  # sorted",
        "f([2, 1]) = [1, 2]",
        "f([2, 1])   # [1, 2]",
        "f([2, 1])\n# returns [1, 2]",
        "For example, `f([2, 1])` returns `[1, 2]`.",
        "So f([2, 1]) should return [1, 2], as expected.",
        "Input: items = [2, 1]\nOutput: [1, 2]\nExplanation: sorted.",
        "**Input:** [2, 1]\r\n**Output:** [1, 2]",
        "For items = [2, 1] the output should be [1, 2]",
        "Write f(items): [2, 1] -> [1, 2].",
        "f([2,\n   1]) == [1,\n 2]",
        "Fix this: f([2, 1]) returns [2, 1] instead of [1, 2].\n```python\ndef f(x):\n    return x\n```",
    ],
)
def test_example_is_found_in_each_notation(text):
    assert list_checks(text) == [("f([2, 1])", "[1, 2]")]


@pytest.mark.parametrize(
    "text",
    [
        "f(-1) raises ValueError.",
        ">>> f(-1)\nTraceback (most recent call last):\nValueError: no",
        "f(-1)  # ValueError",
    ],
)
def test_expected_exception_is_found(text):
    assert list_checks(text) == [("f(-1)", "!ValueError")]


@pytest.mark.parametrize(
    "text",
    [
        "Write f(a, b), which returns None if a is empty.",
        "f(n) returns 0 for even n.",
        "def f(x=1) -> int:",
        "If a.txt exists, f('a.txt') returns True.",
        "Fix the bug: f(1) returns 0.\n```python\ndef f(x):\n    return 0\n```",
    ],
)
def test_signature_condition_or_symptom_is_no_example(text):
    assert list_checks(text) == []


def test_usage_lines_share_their_variables():
    [steps] = find_examples("s = Stack()\ns.push(1)\ns.pop()  # 1\nlen(s) -> 0", "Stack")
    assert [(step.source, step.expected) for step in steps] == [
        *[("s = Stack()", None), ("s.push(1)", None)],
        *[("s.pop()", "1"), ("len(s)", "0")],
    ]


def test_comment_on_a_changed_argument_is_checked():
    assert list_checks("items = [2, 1]\nf(items)  # items is now [1, 2]") == [("items", "[1, 2]")]


def test_sample_input_and_output_become_a_script_run():
    [[step]] = find_examples("Add.\n\nSample Input 1\n\n2\n1 2\n\nSample Output 1\n\n3\n\nBecause.", "")
    assert (step.kind, step.code, step.expected) == ("script", "2\n1 2\n", "3")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("f([]) == 0", "0"),
        ("f(-1) raises KeyError", "!KeyError"),
        ("not f(1)", "True"),
        ("x = [1]; f(x) is None", "None"),
    ],
)
def test_expectation_checks_its_last_statement(source, expected):
    assert parse_expectation(source)[-1].expected == expected


@given(
    st.lists(
        st.sampled_from([*"f()[]'\"\n#=,.1x\\:", ">>> ", "->", " returns ", "Input:", "Output:", "assert ", "    "])
    )
)
def test_any_text_gives_only_inputs_that_have_a_check(pieces):
    for entry_point in ("f", ""):
        assert all(
            any(step.expected is not None for step in steps) for steps in find_examples("".join(pieces), entry_point)
        )


@pytest.mark.parametrize(
    "text",
    [
        "A value less than 0 raises ValueError.",
        "Write f(n): n < 0 raises ValueError, and a score below 60 gives 'F'.",
        "A name ending in '.txt' returns True.",
        "The list is 1 -> 2 -> 3.",
        "Write f(n=3) -> list[str].",
        "Write it so that f(date) returns True on weekends.",
        "So f(1) + f(2) == 3.",
        "f(10) -> 2**10",
        "f(3) -> 'ab' * 3",
        "f(2) -> 1.41...",
        "f(1) -> 50%",
        "f(9) -> [1, 2, ...]",
        "f(2) -> [1, 2] or [2, 1]",
        "f(2) -> [1, 2] (in any order)",
        "f('a b c')  # 3 items",
        "f(1)  # none of the rules apply",
        "Input: n = 3\nOutput: 1 2 3",
    ],
)
def test_bound_type_or_partial_value_is_no_example(text):
    assert list_checks(text) == []


@pytest.mark.parametrize(
    ("text", "check"),
    [
        (">>> f(3)\n1\n2\n3", ("f(3)", "1\n2\n3")),
        (">>> f(3)\n[1]\nNote: sorted.", ("f(3)", "[1]")),
        (">>> f(3)\nTrue story", ("f(3)", "True story")),
        (">>> f(3)\nValueError: odd", ("f(3)", "!ValueError")),
        (">>> f(3)\nTraceback (most recent call last):\n...\na.Bad: odd\nThat is all.", ("f(3)", "!Bad")),
        ("f(7) -> 3, 1", ("f(7)", "(3, 1)")),
        ("Input: s = 'a = 1, b: 2', k = 1\nOutput: true", ("f('a = 1, b: 2', 1)", "True")),
    ],
)
def test_example_keeps_its_whole_input_and_result(text, check):
    assert list_checks(text) == [check]


def test_format_sections_and_empty_outputs_are_no_script_examples():
    text = "Input\n\nThe first line has N.\n\nOutput\n\nPrint it.\n\n" + "".join(
        f"Sample Input {number}\n{number}\nSample Output {number}\n{output}\n"
        for number, output in enumerate(["a", "", "c"], start=1)
    )
    assert [(step.code, step.expected) for [step] in find_examples(text, "")] == [("1\n", "a"), ("3\n", "c")]


@pytest.mark.parametrize(
    "text", ["f(1)" + " " * 19_000 + "x", "Input:" + "\n" * 19_000, "Input: a" + " " * 19_000], ids=len
)
def test_long_whitespace_is_searched_without_backtracking(text):
    assert find_examples(text, "f") == find_examples(text, "") == []


def test_last_row_of_a_grid_is_not_read_as_a_heading_marker():
    [[step]] = find_examples("Sample Input\n.#\n##\n\nSample Output\n#.\n##\n\nExample 2", "")
    assert (step.code, step.expected) == (".#\n##\n", "#.\n##")
