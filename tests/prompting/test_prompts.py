import ast
import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentcode import Sampling, Task, load_tasks
from latentcode.backends.base import Completion
from latentcode.generation.test_cases import generate_tests, get_callee
from latentcode.grading.runner import judge_programs
from latentcode.languages.python.assertions import Example
from latentcode.prompting import conditions
from latentcode.prompting.benchmark_tests import extract_examples, infer_entry_point, remove_tests
from latentcode.prompting.conditions import MAIN, build_prompts, shuffle_outputs
from latentcode.prompting.descriptions import format_description
from latentcode.prompting.selection import compute_kill_matrices, select_examples

DOCSTRING = '''def f(n):
    """SECRET words.
    >>> f(701)
    801

    For example:
    f(702) == 802

    Note: n is whole.
    """
'''


def build_contest_row(number, starter=""):
    tests = [{"input": f"{number}0{n}", "output": f"{number + 1}0{n}"} for n in (1, 2, 3, 4)]
    sample = "Example 1:\n\nInput: n = 701\nOutput: 801\n\nAs 701 grows.\n\n" if starter else ""
    content = f"SECRET words {number}.\n\n{sample}Constraints:\nn is whole."
    content += "" if starter else "\n\nSample Input 1\n\n701\n\nSample Output 1\n\n801\n\nAs 701 grows."
    row = {"question_id": number, "question_content": content, "starter_code": starter}
    return row | {"public_test_cases": json.dumps(tests)}


def build_evalplus_row(task_id, number, prompt):
    row = {"task_id": task_id, "prompt": prompt, "entry_point": "f", "plus_input": [[5]]}
    reference = "def f(n):\n    return n + 100\n"
    return row | {"canonical_solution": reference, "base_input": [[100 * number + n] for n in (1, 2, 3)]}


def build_custom_row(number, prompt):
    tests = "".join(f"assert f({number}0{n}) == {number + 1}0{n}\n" for n in (1, 2, 3, 4))
    return {"task_id": number, "prompt": prompt, "tests": tests}


ROWS_BY_SCHEMA = {
    "humaneval+": [
        build_evalplus_row("HumanEval/7", 7, DOCSTRING),
        build_evalplus_row("HumanEval/3", 3, 'def f(n):\n    "Other."\n'),
    ],
    "mbpp+": [
        build_evalplus_row("Mbpp/7", 7, '"""\nSECRET words; n is whole.\nassert f(701) == 801\n"""'),
        build_evalplus_row("Mbpp/3", 3, "Other."),
    ],
    "standard input": [build_contest_row(7), build_contest_row(3)],
    "method": [
        build_contest_row(number, "class Solution:\n    def f(self, n: int) -> int:\n        ") for number in (7, 3)
    ],
    "prose": [
        build_custom_row(7, "SECRET words, e.g. 701 gives 801.\n\nExamples:\n\nf(702) -> 802\n\nMind that n is whole."),
        build_custom_row(3, "Other."),
    ],
    "fenced": [build_custom_row(7, f"Finish this.\n```python\n{DOCSTRING}```\nThanks."), build_custom_row(3, "Other.")],
}


@pytest.mark.parametrize("schema", ROWS_BY_SCHEMA)
def test_prompts_omit_what_their_condition_withholds(schema, write_jsonl, sandbox):
    tasks = [infer_entry_point(task) for task in load_tasks(write_jsonl("tasks.jsonl", ROWS_BY_SCHEMA[schema]))]
    shown = {task: examples[:3] for task, examples in extract_examples(tasks, sandbox).items()}
    texts = {prompt.condition.name: prompt.text for prompt in build_prompts({MAIN: shown}) if prompt.task is tasks[0]}
    assert set(texts) == set(conditions.CONDITION_NAMES)

    def find_pairs(condition):
        numbers = list(map(int, re.findall(r"\d{3}", texts[condition])))
        return list(zip(numbers[::2], numbers[1::2], strict=True))

    expected = [(701, 801), (702, 802), (703, 803)]
    assert find_pairs(conditions.TESTS) == find_pairs(conditions.ASSERTIONS) == expected
    assert find_pairs(conditions.DESCRIPTION) == find_pairs(conditions.NAMES) == []
    assert find_pairs(conditions.IRRELEVANT) == [(301, 401), (302, 402), (303, 403)]
    assert [argument for argument, _ in find_pairs(conditions.SHUFFLED)] == [701, 702, 703]
    assert not set(find_pairs(conditions.SHUFFLED)) & set(expected)
    for condition, text in texts.items():
        assert ("SECRET" in text) == ("n is whole" in text) == (condition != conditions.ASSERTIONS)
        assert "def f(" in text or "standard input" in text


@pytest.mark.parametrize("file", ["HumanEvalPlus-v0.1.10", "MbppPlus-v0.2.0", "LiveCodeBench-v6new-public"])
def test_descriptions_of_published_tasks_have_no_examples(file, external_data_directory):
    for task in load_tasks(external_data_directory / f"tasks/{file}.jsonl.gz"):
        name = (get_callee(task) or "?").rpartition(".")[2]
        example = rf">>>|➞|==>|^\s*assert|Sample Input|^Input:|(?<!def )\b{re.escape(name)}\([-\d\[\"']"
        description = format_description(task)
        base_cases = task.task_id in ("HumanEval/46", "HumanEval/63", "HumanEval/130")  # of a recurrence
        assert base_cases or not re.search(example, description, re.MULTILINE), task.task_id
        assert len(description.split()) >= 10


@pytest.mark.parametrize(
    "prompt",
    [
        "Given a path (e.g. 701.txt), KEPT its extension.",
        "Examples in a dataset are KEPT. So f(701) == 801.",
        "For example, 701 gives 801. KEPT the rest.",
        "Use this.\n```python\nRATES = {'a': 1}\nKEPT = []\n```",
        "Complete this.\n```python\ndef f(n):\n    # KEPT modulo 7\n    # Example: 701 -> 801\n```",
        "# f(n) returns KEPT\n# f(701) -> 801\ndef f(n):\n    pass",
        "Add.\nInput: a=701, b=2\nOutput: 801\n\nThen the rule is KEPT as it is.",
        "Add.\n## Examples\n\n701, 2 gives 801\n\n## Notes\nKEPT",
        "KEPT.\n\n| n | expected |\n|---|---|\n| 701 | 801 |",
        "It starts with\nf(0) = KEPT\nf(n) = f(n - 1) + 2\n>>> f(701)\n801",
    ],
)
def test_description_drops_examples_and_keeps_requirements(prompt):
    description = format_description(Task("t", prompt, entry_point="f"))
    assert "KEPT" in description and not re.search("701|801", description)


def test_signature_comes_from_prompt_without_starter_code():
    assert "def f(a, b=0):" in format_description(Task("t", "Write f(a, b=0), which adds.", entry_point="f"))


def test_deeply_nested_source_is_unparsed_without_recursion_error():
    expression = " + ".join(["1"] * 1500)
    task = Task("t", "Add.", f"x = {expression}\nassert f(1) == 2", "f", f"def f(n={expression}): return n")
    assert f"def f(n={expression}):" in format_description(task)
    assert remove_tests(task, {"1"}).tests == f"x = {expression}\npass"


def test_extract_examples_ignores_method_calls(sandbox):
    task = infer_entry_point(Task("t", "Write a class.", "s = S()\nassert s.f(1) == 2\nassert s.f(2) == 3"))
    assert extract_examples([task], sandbox)[task] == []


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=5))
def test_shuffle_outputs_minimizes_correct_outputs(outputs):
    examples = [Example(str(index), output) for index, output in enumerate(outputs)]
    shuffled = [example.expected for example in shuffle_outputs(examples)]
    assert sorted(shuffled) == sorted(outputs)
    unavoidable = max(0, 2 * max(Counter(outputs).values()) - len(outputs))
    assert sum(a == b for a, b in zip(outputs, shuffled, strict=True)) == unavoidable


@pytest.mark.parametrize("schema", ["humaneval+", "prose"])
def test_remove_tests_passes_program_that_fails_only_shown_tests(schema, write_jsonl, sandbox):
    task = infer_entry_point(next(iter(load_tasks(write_jsonl("tasks.jsonl", ROWS_BY_SCHEMA[schema])))))
    hidden_task = remove_tests(task, {"701", "702", "703"})
    wrong_on_shown, right_on_shown_only = (
        "def f(n): return n + 100 + (n == 702)",
        "def f(n): return n + 100 * (701 <= n <= 703)",
    )
    verdicts = judge_programs(
        [(task, wrong_on_shown), (hidden_task, wrong_on_shown), (hidden_task, right_on_shown_only)], sandbox
    )
    assert [verdict.passed for verdict in verdicts] == [False, True, False]


def test_extract_examples_hides_last_unittest_assertion(sandbox):
    tests = "class T(unittest.TestCase):\n  def test(self):\n    self.assertEqual([2], g(1, k='a'))\n"
    task = infer_entry_point(
        Task("t", "Do.", tests + "    self.assertTrue(g(5))\n    self.assertIs(g(2), False)\n    assert g(3) is None\n")
    )
    assert extract_examples([task], sandbox)[task] == [Example("1, k='a'", "[2]"), Example("2", "False")]
    assert ast.parse(remove_tests(task, {"2"}).tests)


class ScriptedBackend:
    name = identity = "scripted"
    engine = None

    def __init__(self, text):
        self.text = text

    def generate_completions(self, requests, sampling):
        return [(index, Completion(self.text, "end", 1)) for index in range(len(requests))]


@pytest.fixture
def generated(sandbox):
    reference = "def f(n):\n    if n > 100:\n        return 100\n    return 10 // n\n"
    task = Task("t", "Divide ten.", "", "f", reference)
    lines = ["f(5) == 2", "f(5) == 2", "f(0) == 0", "f(4) == 3", "f(6", "f(x) == 1", "f(20) == 0", "f(-1) == -10"]
    completion = "```python\n" + "".join(f"assert {line}\n" for line in [*lines, "f(500) == 100"]) + "```"
    return generate_tests({task: []}, format_description, ScriptedBackend(completion), Sampling(), sandbox)


def test_generate_tests_counts_each_filter(generated):
    assert generated.outcome_counts == {"kept": 4, "duplicate": 1, "fails the reference": 2, "bad syntax": 2}


def test_select_examples_follows_each_rule(generated, sandbox):
    [(task, examples)] = generated.examples.items()
    kills = compute_kill_matrices(generated.examples, sandbox)[task]
    assert [select_examples(name, examples, kills)[0].input for name in ("high1", "low1")] == ["-1", "20"]
    assert "500" in [
        example.input for example in select_examples("mutants2", examples, kills)
    ]  # no other reaches that branch
    assert len(select_examples("diverse5", examples, kills)) == 4
    assert len({tuple(select_examples("random2", examples, kills, seed)) for seed in range(8)}) > 1


def test_generate_tests_checks_only_format_without_reference(write_jsonl, sandbox):
    script, method = load_tasks(write_jsonl("tasks.jsonl", [build_contest_row(7), ROWS_BY_SCHEMA["method"][1]]))
    completion = (
        '{"input": "1\\n", "output": "9"}\n{"input": 2}\nassert Solution().f(1) == 9\nassert Solution().f([]) == 9'
    )
    generated = generate_tests(
        extract_examples([script, method], sandbox),
        format_description,
        ScriptedBackend(completion),
        Sampling(),
        sandbox,
    )
    assert generated.examples == {script: [Example("1\n", "9")], method: [Example("1", "9")]}
    assert generated.outcome_counts == {"kept": 2, "bad syntax": 1, "wrong format": 1}
