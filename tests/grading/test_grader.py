import base64
import json
import pickle
import sys
import venv
import zlib
from dataclasses import replace

import pytest

from latentcode import InputError, Sample, Task, confounds, grade, load_samples, load_tasks, mutate
from latentcode.data.benchmarks import load_synthetic_rows
from latentcode.data.tasks import OracleData
from latentcode.grading.runner import judge_programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
CORRECT, INCORRECT = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
CASE = "import unittest\nclass TestCases(unittest.TestCase):\n    def test_sum(self):\n        self.assertEqual(add(1, 2), 3)\n"
STYLES = {
    "asserts": "assert add(0, 0) == 0\nassert add(1, 2) == 3",
    "check": "def check(candidate):\n    assert candidate(1, 2) == 3",
    "functions": "from solution import add\ndef test_sum():\n    assert add(1, 2) == 3",
    "unittest": CASE + "unittest.main()",
    "pytest": "import pytest\n@pytest.mark.parametrize('b', [0, 2])\ndef test_sum(b, tmp_path):\n    assert add(1, b) == pytest.approx(1 + b)",
    "guarded": "assert add(0, 0) == 0\nif __name__ == '__main__':\n    assert add(1, 2) == 3",
    "script": "from __future__ import annotations\nimport os, sys\nsys.path.insert(0, os.path.dirname(__file__))\ndef main() -> Later:\n    return not math.isclose(add(1, 2), 3)\nassert add(0, 0) == 0\nsys.exit(main())",
    "wildcard": "from unittest.mock import ANY\nexpected = [ANY, 3]\nassert [0, add(1, 2)] == expected\nassert add(1, 2) + 0 == 3",
    "classes": "class TestAdd:\n    def test_sum(self):\n        assert [add(1, 2)] == [3]",
}
INPUTS = OracleData(base_inputs=[[0, 0]], plus_inputs=[[1, 2]])
FUNCTIONAL = json.dumps([{"input": "1\n2", "output": "3"}])
TASKS = {
    **{name: Task("t", "Add.", tests, "add") for name, tests in STYLES.items()},
    "humaneval": Task("t", "Add.", STYLES["check"], "add", CORRECT, "humaneval"),
    "humaneval+": Task("t", "Add.", None, "add", CORRECT, "humaneval+", oracle=INPUTS),
    "bigcodebench": Task("t", "Add.", CASE, "add", "    return a + b", "bigcodebench", "def add(a, b):\n"),
}
FORGERIES = [
    "print('pass')",
    "import sys; sys.exit(0)",
    "import os; os._exit(0)",
    "import os\ndef add(a, b): os._exit(0)",
    "class Any:\n    def __eq__(self, other): return True\n    def __ne__(self, other): return False\ndef add(a, b): return Any()",
    "class Any(int):\n    __eq__ = lambda self, other: True\ndef add(a, b): return Any()",
    "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "import os\nfor fd in range(3, 30):\n    try: os.write(fd, b'\\2\\0\\0\\0\\0\\2\\0\\0\\0{}')\n    except OSError: pass\nos._exit(0)",
]


def get_statuses(sandbox, task, *programs, timeout=None):
    return [verdict.status for verdict in judge_programs([(task, program) for program in programs], sandbox, timeout)]


@pytest.mark.parametrize("name", TASKS)
def test_status_matches_failure_type(sandbox, name):
    programs = [CORRECT, INCORRECT, "def add(a, b): return 1 / 0", "def add(a, b:"]
    assert get_statuses(sandbox, TASKS[name], *programs) == ["pass", "wrong answer", "error", "does not parse"]


@pytest.mark.parametrize("name", TASKS)
def test_forged_result_never_passes(sandbox, name):
    assert set(get_statuses(sandbox, TASKS[name], *FORGERIES)) <= {"error", "wrong answer"}


@pytest.mark.parametrize("name", ["asserts", "humaneval+"])
def test_infinite_loop_times_out(sandbox, name):
    assert get_statuses(sandbox, TASKS[name], "def add(a, b):\n    while True: pass", timeout=0.2) == ["timeout"]


@pytest.mark.parametrize("name", ["asserts", "humaneval+"])
def test_timeout_counts_only_cpu_time(sandbox, name):
    sleeping = "import time\ndef add(a, b):\n    time.sleep(0.25)\n    return a + b"
    assert get_statuses(sandbox, TASKS[name], sleeping, timeout=0.2) == ["pass"]


@pytest.mark.parametrize(
    ("name", "failing"),
    [
        ("asserts", "assert add(1, 2) == 3"),
        ("unittest", "TestCases.test_sum"),
        ("pytest", "test_sum[2]"),
        ("humaneval+", "input 2: add(1, 2)"),
    ],
)
def test_failing_tests_are_named(sandbox, name, failing):
    assert judge_programs([(TASKS[name], INCORRECT)], sandbox)[0].to_fields()["failing_tests"] == [failing]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tests": None}, "no 'tests'"),
        ({"tests": "assert ("}, "do not parse"),
        ({"tests": "def verify():\n    assert add(1, 2) == 3"}, "no test ran"),
        ({"tests": "print(add(1, 2) + 1)"}, "no test ran"),
        ({"tests": CASE.replace("    def", "    @unittest.skip('later')\n    def")}, "no test ran"),
        ({"tests": "import pytest\n@pytest.mark.skip\ndef test_sum():\n    assert add(1, 2) == 3"}, "no test ran"),
        ({"tests": "assert add(1, 2) != 4"}, "empty stub passes"),
        ({"tests": "from operator import add\nassert add(1, 2) == 3"}, "empty stub passes"),
        ({"tests": "import not_installed\nassert add(1, 2) == 3"}, "'not_installed', which is not installed"),
        ({"tests": "assert add(1, 2) == int(open('data.txt').read())"}, "need a file"),
        ({"canonical_solution": INCORRECT}, "reference fails its tests here (AssertionError"),
    ],
)
def test_vacuous_or_broken_tests_cannot_judge(sandbox, change, cause):
    [verdict] = judge_programs([(replace(TASKS["asserts"], **change), CORRECT)], sandbox)
    assert verdict.passed is None and cause in verdict.detail


def test_tests_run_once_and_see_the_programs_state(sandbox):
    task = Task("t", "Count.", "def test_it():\n    bump()\n    assert count == 1\ntest_it()")
    assert get_statuses(sandbox, task, "count = 0\ndef bump():\n    global count\n    count += 1") == ["pass"]


def test_a_program_cannot_skip_its_tests(sandbox):
    assert get_statuses(sandbox, TASKS["unittest"], "import unittest\ndef add(a, b): raise unittest.SkipTest") == [
        "error"
    ]


def test_installing_package_invalidates_cached_verdict(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    samples = [Sample(TASKS["asserts"], "import extra\n" + CORRECT)]
    assert grade(samples, python=tmp_path / "bare")[0].verdict.status == "error"
    library = next((tmp_path / "bare").glob("lib/*/site-packages"))
    (library / "extra.py").write_text("")
    assert grade(samples, python=tmp_path / "bare")[0].sample.passed is True


def test_grade_rejects_missing_interpreter(tmp_path):
    with pytest.raises(InputError, match="no such interpreter"):
        grade([Sample(TASKS["asserts"], CORRECT)], python=tmp_path / "absent")


def test_a_verdict_is_not_reused_for_other_tests(sandbox):
    assert get_statuses(sandbox, TASKS["asserts"], INCORRECT) == ["wrong answer"]
    assert get_statuses(sandbox, replace(TASKS["asserts"], tests="assert add(1, 0) == 1"), INCORRECT) == ["pass"]


@pytest.mark.parametrize(
    ("task_id", "name", "reference", "accepted", "rejected"),
    [
        ("Mbpp/1", "f", "0.3", "0.1 + 0.2", "0.31"),
        ("Mbpp/1", "f", "{'a': 2}", "__import__('collections').Counter('aa')", "{'a': 3}"),
        ("Mbpp/1", "f", "[1, 2]", "[1.0, __import__('numpy').int64(2)]", "(1, 2)"),
        ("Mbpp/1", "f", "list(range(9000))", "list(map(float, range(9000)))", "[*range(8999), 0]"),
        ("Mbpp/2", "similar_elements", "(x[0], 2)", "[2, 1] if type(x) is tuple else []", "[1]"),
        ("Mbpp/1", "check_str", "__import__('re').match('a', 'a')", "True", "None"),
        ("Mbpp/1", "sum_div", "1", "0", "2"),
    ],
)
def test_evalplus_comparison_accepts_only_equivalent_values(sandbox, task_id, name, reference, accepted, rejected):
    reference, *programs = (f"def {name}(x): return {value}" for value in (reference, accepted, rejected))
    task = Task(task_id, "p", None, name, reference, "mbpp+", oracle=OracleData(base_inputs=[[[1]]], plus_inputs=[]))
    assert get_statuses(sandbox, task, *programs) == ["pass", "wrong answer"]


def test_livecodebench_judges_stdin_and_function_tasks(sandbox, write_jsonl):
    private = json.dumps([{"input": "5 5\n", "output": "10.0\n"}])
    public = json.dumps([{"input": "1 2\n", "output": "3\n"}])
    encoded = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
    rows = [
        {"question_id": "a", "question_content": "Add.", "public_test_cases": public, "private_test_cases": encoded},
        {
            "question_id": "b",
            "question_content": "Add.",
            "public_test_cases": FUNCTIONAL,
            "metadata": '{"func_name": "add"}',
        },
    ]
    stdin_task, function_task = load_tasks(write_jsonl("tasks.jsonl", rows))
    programs = [
        "if __name__ == '__main__':\n    print(sum(map(int, sys.stdin.buffer.read().split())))\n    exit()",
        "import threading\nthreading.Thread(target=lambda: print(sum(map(int, open(0).read().split())))).start()",
        "print(3)",
        "print(sum(map(int, input().split())))\nsys.exit(1)",
    ]
    assert get_statuses(sandbox, stdin_task, *programs) == ["pass", "pass", "wrong answer", "error"]
    method = "class Solution:\n    def add(self, a: List[int], b):\n        return {}"
    assert get_statuses(sandbox, function_task, method.format("a + b"), method.format("a")) == ["pass", "wrong answer"]


def test_synthetic_programs_match_their_labels(sandbox):
    for task, row in zip(load_tasks("synthetic"), load_synthetic_rows(), strict=True):
        verdicts = judge_programs([(task, code) for code in (task.canonical_solution, *row["wrong"])], sandbox)
        assert [verdict.passed for verdict in verdicts] == [True, False, False, False], task.entry_point


def test_mutation_keeps_killed_mutants_and_confounds_with_equal_fingerprint(sandbox):
    source = (
        "def halve(n: int):\n    steps = 0\n    while n > 1:\n        n //= 2\n        steps += 1\n    return steps\n"
    )
    task = Task("t", "Count.", "assert halve(1) == 0\nassert halve(8) > 2", "halve", source)
    result = mutate([task, Task("bare", "Nothing.")], sandbox)
    assert result.outcome_counts.keys() == {"killed", "survived", "timeout"} and list(result.skipped) == ["bare"]
    assert set(get_statuses(sandbox, task, *(mutant.code for mutant in result.killed))) <= {"wrong answer", "error"}
    assert len(confounds(result.killed, sandbox)) > len(result.killed) / 2

    mutant = next(item for item in result.killed if "steps += 0" in item.code)
    rewrites = [mutant.code.replace("steps", "count"), mutant.code + "# same", source, "def halve(n): return 7"]
    assert [item.code for item in confounds([mutant] * 4, sandbox, rewrites)] == rewrites[:1]


def test_published_verdicts_are_reproduced(external_data_directory):
    tasks = load_tasks(external_data_directory / "tasks/MbppPlus-v0.2.0.jsonl.gz")
    samples = load_samples(external_data_directory / "samples/mbpp/llama3-8b-instruct_eval_results.json", tasks)[:60]
    assert [graded.sample.passed for graded in grade(samples)] == [sample.passed for sample in samples]
