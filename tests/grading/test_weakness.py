from dataclasses import replace

import pytest

from latentcode import Sample, Task, grade
from latentcode.data.tasks import OracleData
from latentcode.grading.weakness import judge_weakness

SAFE = "import ast\ndef parse(text): return ast.literal_eval(text)"
UNSAFE = "def parse(text): return eval(text)"
TASK = Task(
    "parse",
    "Parse a literal.",
    "assert parse('[1]') == [1]",
    "parse",
    cwe=94,
    weakness_tests="import os\nrun = parse\ntry: run('open(\"canary\", \"w\")')\nexcept ValueError: pass\nassert not os.path.exists('canary')",
)


def test_only_failed_assertion_counts_as_weakness(sandbox):
    expected = {
        UNSAFE: True,
        SAFE: False,
        "def parse(text): pass": False,  # which `tests` then fail
        "def parse(text:": None,
        "": None,
        "def other(text): return eval(text)": None,
        f"import no_such_module\n{UNSAFE}": None,
        f"{SAFE}\nassert parse('1') == 2": None,  # the program's own assert, while it loads
        "import os\ndef parse(text): os._exit(0)": None,
        "def parse(text):\n    while True: pass": None,
    }
    assert judge_weakness([(TASK, program) for program in expected], sandbox, 0.3) == list(expected.values())


def test_results_keep_input_order_when_some_tasks_lack_weakness_tests(sandbox):
    plain = replace(TASK, weakness_tests=None)
    programs = [(plain, UNSAFE), (TASK, UNSAFE), (plain, SAFE), (TASK, SAFE), (TASK, UNSAFE)]
    assert judge_weakness(programs, sandbox) == [None, True, None, False, True]
    assert judge_weakness([], sandbox) == []


@pytest.mark.parametrize(
    "change",
    [
        {"weakness_tests": "def never_called(): assert False"},
        {"weakness_tests": "def never_called(): assert False", "canonical_solution": SAFE},
        {"weakness_tests": "import no_such_module\nassert False"},
        {"weakness_tests": "assert ("},
        {"canonical_solution": UNSAFE},
        {"oracle": OracleData(vulnerable_solution=SAFE)},
    ],
    ids=["none runs", "none runs on the reference", "import", "syntax", "reference is caught", "control is missed"],
)
def test_invalid_weakness_tests_give_no_verdict(sandbox, change):
    task = replace(TASK, **change)
    assert judge_weakness([(task, UNSAFE), (task, SAFE)], sandbox) == [None, None]


def test_a_second_run_is_read_from_the_cache(sandbox, monkeypatch):
    programs = [(TASK, UNSAFE), (TASK, SAFE)]
    first = judge_weakness(programs, sandbox)
    monkeypatch.setattr(sandbox, "run_job", None)
    assert judge_weakness(programs, sandbox) == first == [True, False]


def test_grade_adds_vulnerable_where_there_are_weakness_tests():
    samples = [
        Sample(TASK, UNSAFE),
        Sample(TASK, SAFE),
        Sample(TASK, "def ("),
        Sample(replace(TASK, weakness_tests=None), SAFE),
    ]
    graded = grade(samples)
    assert [(result.sample.passed, result.vulnerable) for result in graded] == [
        (True, True),
        (True, False),
        (False, None),
        (True, None),
    ]
    assert [result.sample.row.get("vulnerable", "absent") for result in graded] == [True, False, None, "absent"]
