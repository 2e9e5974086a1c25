import os
import subprocess
import sys

import pytest

from latentcode import RunOptions, Sample, Task, grade
from latentcode.differential.export import format_pytest_file
from latentcode.differential.model_inputs import parse_model_inputs
from latentcode.differential.steps import format_input
from latentcode.scorers import ExecutionScorer

# The task, a correct program, and the edit that gives it a bug.
CASES = {
    "type hints": ("Write f(xs), the median.", "def f(xs: list[int]):\n    s = sorted(xs)\n    return (s[len(s) // 2] + s[~(len(s) // 2)]) / 2", "sorted(xs)", "xs"),
    "records": ("Write f(rows), the total of the paid rows.", "def f(rows):\n    return sum(r['amount'] for r in rows if r['status'] == 'paid')", "== 'paid'", "!= 'void'"),
    "boundary": ("Write f(age).", "def f(age):\n    return age >= 4711", ">=", ">"),
    "regex": ("Write f(text).", "import re\ndef f(text):\n    return bool(re.fullmatch(r'v\\d+-[a-c]+', text))", "fullmatch", "match"),
    "dates": ("Write f(day), the day after.", "import datetime as d\ndef f(day):\n    return (day + d.timedelta(1)).month", "(day + d.timedelta(1))", "day"),
    "exception": ("Write f(n). Raise ValueError if n is negative.", "def f(n):\n    if n < 0:\n        raise ValueError\n    return n", "ValueError", "KeyError"),
    "changed argument": ("Write f(xs), the largest. Do not modify xs.", "def f(xs):\n    xs = list(xs)\n    xs.sort()\n    return xs[-1]", "list(xs)", "xs"),
    "output": ("Write f(n), which prints 1 to n.", "def f(n):\n    for i in range(1, n + 1):\n        print(i)", "n + 1", "n"),
    "generator": ("Write f(n), the even numbers below n.", "def f(n):\n    yield from range(0, n, 2)", "0, n", "2, n"),
    "methods": ("Write a class f with push(x) and pop(), None if empty.", "class f:\n    def __init__(self):\n        self._s = []\n    def push(self, x):\n        self._s.append(x)\n    def pop(self):\n        return self._s.pop() if self._s else None", "_s.pop()", "_s.pop(0)"),
    "callback": ("Write f(fn, attempts), which retries fn if it raises.", "def f(fn, attempts):\n    for _ in range(attempts):\n        try:\n            return fn()\n        except ValueError:\n            pass", "(attempts):\n        try", "(attempts - 1):\n        try"),
    "decorator": ("Write a decorator f that doubles the result.", "def f(fn):\n    def wrapper(x):\n        return fn(x) * 2\n    return wrapper", "fn(x) * 2", "fn(x * 2)"),
    "async": ("Write async f(items, fetch), the results in order.", "async def f(items, fetch):\n    return [await fetch(i) for i in items]", "in items", "in sorted(items)"),
    "file": ("Write f(path), the number of lines that are not blank.", "def f(path):\n    return sum(1 for line in open(path) if line.strip())", "line.strip()", "line"),
    "data frame": ("Write f(df). df has columns shop and sales. Return each shop's total.", "def f(df):\n    return df.groupby('shop')['sales'].sum()", ".sum()", ".max()"),
    "script": ("Print the largest.\n\nSample Input\n3\n1 2 3\n\nSample Output\n3", "input()\nprint(max(map(int, input().split())))", "max(map(int, input().split()))", "input().split()[-1]"),
}  # fmt: skip
NOT_EXPORTED = {"script"}


def execute_programs(sandbox, prompt, programs, **options):
    samples = [Sample(Task("t", prompt), program) for program in programs]
    executions = ExecutionScorer(RunOptions(sandbox, **options)).execute_samples(samples)
    return executions[0].report, [execution.program for execution in executions]


def list_logits(report, indices):
    return [report.programs[index].logit for index in indices]


@pytest.mark.parametrize("name", CASES)
def test_bug_is_outvoted_and_the_exported_test_catches_it(sandbox, name):
    prompt, correct, old, new = CASES[name]
    programs = [correct.replace(old, new), correct, f"import sys\n{correct}", f"import os\n{correct}"]
    report, indices = execute_programs(sandbox, prompt, programs)
    wrong_logit, *correct_logits = list_logits(report, indices)
    assert wrong_logit < min(correct_logits)
    assert report.find_difference(*indices[:2]) and not report.find_difference(*indices[1:3])
    if name not in NOT_EXPORTED:
        task = Task("t", prompt, format_pytest_file(report, indices[1]))
        assert [result.verdict.passed for result in grade([Sample(task, code) for code in programs[:2]])] == [
            False,
            True,
        ]


def test_example_outweighs_a_wrong_majority(sandbox):
    programs = ["def f(x):\n    return x * 2", "def f(x):\n    return x + x", "def f(x):\n    return x * x"]
    report, indices = execute_programs(sandbox, "Write f(x). f(3) -> 9", programs)
    *wrong_logits, correct_logit = list_logits(report, indices)
    assert correct_logit > max(wrong_logits)
    assert report.programs[indices[0]].failed_examples[0].outcome == "returns 6"


def test_input_that_the_task_excludes_is_no_difference(sandbox):
    programs = ["def f(xs):\n    return max(xs)", "def f(xs):\n    return max(xs, default=0)"]
    report, _ = execute_programs(sandbox, "Write f(xs), the largest of a non-empty list of integers.", programs)
    assert report.valid_input_count > 50 and not report.differences


def test_random_results_are_no_difference(sandbox):
    programs = [f"import random\ndef f(n):\n    return random.{call}" for call in ("random() * n", "uniform(1, n)")]
    assert not execute_programs(sandbox, "Write f(n), a random number.", programs)[0].differences


@pytest.mark.parametrize(
    "body",
    ["while True: pass", "import os; os._exit(0)", "import threading; threading.Event().wait()", "return [0] * 10**11"],
)
def test_program_that_hangs_or_crashes_ranks_last_and_the_others_are_compared(sandbox, body):
    programs = [f"def f(n):\n    {body}", "def f(n):\n    return n + 1", "def f(n):\n    return 1 + n"]
    report, indices = execute_programs(sandbox, "Write f(n), the next integer.", programs)
    broken_logit, *other_logits = list_logits(report, indices)
    assert broken_logit < min(other_logits) and report.valid_input_count > 20


def test_object_that_equals_everything_fails_the_example(sandbox):
    program = "class A:\n    def __eq__(self, other):\n        return True\ndef f(x):\n    return A()"
    assert execute_programs(sandbox, "assert f(1) == 2", [program])[0].programs[0].passed_example_count == 0


def test_report_is_the_same_in_any_process_and_candidate_order(tmp_path, sandbox):
    prompt, correct, old, new = CASES["records"]
    script = (
        "import sys\nfrom latentcode import Sample, Task\nfrom latentcode.scorers import ExecutionScorer\n"
        "samples = [Sample(Task('t', sys.argv[1]), code) for code in sys.argv[2:]]\n"
        "print(ExecutionScorer().execute_samples(samples)[0].report.model_dump_json())"
    )
    programs = [correct, correct.replace(old, new)]
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script, prompt, *programs[::step]],
            env=os.environ | {"PYTHONHASHSEED": str(step + 2), "LATENTCODE_CACHE": str(tmp_path / str(step))},
        )
        for step in (1, -1)
    }
    assert len(outputs) == 1 and b"amount" in outputs.pop()


def test_model_inputs_keep_calls_and_drop_expected_values_and_solutions():
    reply = (
        "```python\nfrom solution import f\ndef f(x):\n    return 0\ndef test_a():\n    assert f(1) == 777\n"
        "    with pytest.raises(KeyError):\n        f(-1)\ndef test_b():\n    x = [1]\n    assert not f(x)\n"
        "def test_cut_off():\n    assert f("
    )
    assert list(map(format_input, parse_model_inputs(reply, "f"))) == ["f(1)", "f(-1)", "x = [1]\nf(x)"]
