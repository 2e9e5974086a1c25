"""Verdicts against those of plain Python and pytest. All programs and tests here are model-written."""

import json
import os
import platform
import random
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from latentcode import Sample, Sandbox, Task, grade
from latentcode.data.tasks import OracleData
from latentcode.grading.runner import judge_programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
CASES = [json.loads(line) for line in Path(__file__).with_name("verdict_cases.jsonl").read_text().splitlines()]
CORRECT, INCORRECT = "def f(x): return 2 * x\n", "def f(x): return x + 2\n"
GUARD = "if __name__ == '__main__':\n    "
CASE = "import unittest\nclass Case(unittest.TestCase):\n    def test_a(self): self.assertEqual(f(2), 4)\n"
TEST = "def test_a(): assert f(2) == 4\n"
# Each passes CORRECT and fails INCORRECT under its runner, only because of the feature that names it.
SCRIPTS = {
    "reversed_guard": "assert f(2) == 4\nif '__main__' == __name__:\n    assert f(3) == 6",
    "raise": "if f(3) != 6: raise ValueError",
    "exit_status": "import sys\ndef main(): return int(f(3) != 6)\n" + GUARD + "sys.exit(main())",
    "exit_in_function": "import sys\ndef main(): sys.exit(0 if f(3) == 6 else 'wrong')\nmain()",
    "helper_with_arguments": "def test_case(x, y): assert f(x) == y\n" + GUARD + "test_case(3, 6)",
    "guard_state": "def test_a(): assert f(x) == 6\n" + GUARD + "x = 3\n    test_a()",
    "pickle": "import pickle\nclass P: pass\nassert type(pickle.loads(pickle.dumps(P()))) is P\nassert pickle.loads(pickle.dumps(f))(3) == 6",
    "source": "import inspect\ndef g(): assert 1 == 1\nassert 'assert 1 == 1' in inspect.getsource(g) and 'def f' in inspect.getsource(f)\nassert f(3) == 6",
    "wildcard": "class Any:\n    def __eq__(self, other): return True\nassert [Any(), f(3)] == [1, 6]",
    "patched_builtin": "from unittest import mock\nwith mock.patch('builtins.input', return_value=3): assert f(input()) == 6",
    "unittest_main": CASE + "    def test_b(self):\n        with self.subTest(): self.assertEqual(f(3), 6)\n" + GUARD + "unittest.main()",
    "unittest_module_teardown": CASE + "def tearDownModule(): assert f(3) == 6\nunittest.main()",
    "unexpected_success": CASE + "    @unittest.expectedFailure\n    def test_b(self): self.assertEqual(f(3), 5)\nunittest.main()",
    "async_case": "import unittest\nclass A(unittest.IsolatedAsyncioTestCase):\n    async def test_a(self): self.assertEqual(f(3), 6)\nunittest.main()",
    "load_tests": "'''\n>>> f(3)\n6\n'''\nimport doctest\n" + CASE + "def load_tests(loader, tests, pattern):\n    tests.addTests(doctest.DocTestSuite())\n    return tests\nunittest.main()",
    "pytest_main": "import pytest, sys\ndef test_a(tmp_path): assert f(3) == 6\n" + GUARD + "sys.exit(pytest.main([__file__]))",
    "immediate_exit": "import os\nos._exit(f(3) != 6)",
    "wrapped": "import functools, solution\nf = functools.cache(f)\nassert f(3) == 6",
    "fork": "import os, sys\nif not (pid := os.fork()): sys.exit(f(3))\nassert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 6",
}  # fmt: skip
MODULES = {
    "fixture_teardown": "import pytest\n@pytest.fixture(autouse=True)\ndef later():\n    yield\n    assert f(3) == 6\n" + TEST,
    "class_teardown": "class TestA:\n    def test_a(self): assert f(2) == 4\n    def teardown_method(self): assert f(3) == 6",
    "module_teardown": TEST + "def tearDownModule(): assert f(3) == 6",
    "raises": "import pytest\ndef test_a():\n    with pytest.raises(ZeroDivisionError): 1 / (f(3) - 6)",
    "xfail": "import pytest\n@pytest.mark.xfail\ndef test_a(): assert f(1) == 0\ndef test_b(): assert f(3) == 6",
    "conditional_skip": "import pytest\ndef test_a():\n    if f(2) == 4: pytest.skip()\ndef test_b(): assert f(3) == 6",
    "capture": "def test_a(capsys, monkeypatch, caplog):\n    print(f(3))\n    assert capsys.readouterr().out == '6\\n'",
    "subtests": "def test_a(subtests):\n    for x in (3, 2):\n        with subtests.test(): assert f(x) == 2 * x",
    "warning_filter": "import warnings\nwarnings.simplefilter('error')\ndef test_a():\n    warnings.warn('x')\n    assert f(3) == 6",
    "default_argument": "def test_a(x=3): assert f(x) == 6",
    "generated": "for x in (2, 3): globals()[f'test_{x}'] = lambda x=x: 1 / (f(x) == 2 * x) and None",
    "disabled": "def test_a(): assert False\ntest_a.__test__ = False\ndef test_b(): assert f(3) == 6",
    "interactive_guard": "def test_a(): assert f(3) == 6\n" + GUARD + "print(f(int(input())))",
    "redefined": TEST + "test_a()\ndef test_a(): assert f(3) == 6",
    "overridden_default": "def test_a(x=3): assert f(x) == 2 * x\ntest_a(2)",
    "called_in_guard": TEST + "def teardown_module(): assert f(3) == 6\n" + GUARD + "test_a()",
    "mock_argument": "from unittest import mock\n@mock.patch('os.getpid')\ndef test_a(getpid): assert f(3) == 6",
}  # fmt: skip
# Statements that a program runs before it returns. Plain Python raises on some of them.
FEATURES = [
    "g = lambda n: n and g(n - 1); g(900)",
    "g = lambda n: n and g(n - 1); g(1100)",
    "import sqlite3; db = sqlite3.connect('a.db'); db.execute('create table if not exists t(a)'); db.commit()",
    "import tempfile, os; p = tempfile.mkstemp()[1]; os.utime(p, (5, 7)); assert os.stat(p).st_mtime == 7",
    "import tempfile, os; p = tempfile.mkstemp()[1]; os.truncate(p, 3); os.chmod(p, 0o751); assert os.stat(p).st_mode & 0o777 == 0o751",
    "import os; os.chmod('absent', 0o600)",
    "import locale, mimetypes; locale.setlocale(locale.LC_ALL, ''); assert mimetypes.guess_type('a.png')[0]",
    "import asyncio; from concurrent.futures import ThreadPoolExecutor as P; P().submit(asyncio.run, asyncio.sleep(0)).result()",
    "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import solution'], check=True)",
    "import multiprocessing as m; p = m.get_context('fork'); v = p.Value('i'); q = p.Queue(); q.put(1); q.get()",
    "str(10**5000)",
    "import no_such_library",
    "def g(a: Undefined): pass",
    "pass",
]


def judge_with_tests(sandbox, tests, *programs, **fields):
    task = Task("t", "Write it.", tests, **fields)
    return judge_programs([(task, program) for program in programs], sandbox)


def get_outcomes(sandbox, tests, *programs, **fields):
    return [verdict.passed for verdict in judge_with_tests(sandbox, tests, *programs, **fields)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["task_id"])
def test_verdict_equals_recorded_verdict_of_python_or_pytest(sandbox, case):
    [verdict] = judge_with_tests(sandbox, case["tests"], case["solution"], entry_point=case.get("entry_point"))
    assert verdict.passed is case["expected_passed"], verdict


@pytest.mark.parametrize("name", [*SCRIPTS, *MODULES])
def test_each_test_style_separates_correct_from_incorrect(sandbox, name):
    verdicts = judge_with_tests(sandbox, (SCRIPTS | MODULES)[name], CORRECT, INCORRECT)
    assert [verdict.passed for verdict in verdicts] == [True, False], verdicts


@pytest.mark.parametrize("seed", range(int(os.environ.get("LATENTCODE_DIFFERENTIAL_SEEDS", len(FEATURES)))))
def test_verdict_equals_plain_run_on_seeded_combination(sandbox, tmp_path, seed):
    generator = random.Random(seed)
    name = generator.choice([*SCRIPTS, *MODULES])
    source = (SCRIPTS | MODULES)[name]
    docstring, separator, body = source.rpartition("'''\n")
    tests = f"{docstring}{separator}from solution import f\n{body}"
    header = generator.choice(["", "abs = max = int = None\n", "from math import *\n", GUARD + "input()\n"])
    result = generator.choices(["2 * x", "x + 2"], [3, 1])[0]
    program = f"{header}def f(x):\n    {FEATURES[seed % len(FEATURES)]}\n    return {result}\n"
    (tmp_path / "solution.py").write_text(program)
    (tmp_path / "test_solution.py").write_text(tests)
    command = [sandbox.python, *(["-m", "pytest"] if name in MODULES else []), "test_solution.py"]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": str(tmp_path), "LANG": "C.UTF-8"}
    plain = subprocess.run(command, cwd=tmp_path, env=environment, input=b"", capture_output=True, timeout=60)
    [verdict] = judge_with_tests(sandbox, tests, program)
    assert verdict.passed is (plain.returncode == 0), (name, program, verdict, plain.stdout)


@pytest.mark.parametrize(
    "tests",
    [
        "async def test_a(): assert f(3) == 6",
        "import pytest\n@pytest.mark.parametrize('x', [3])\nasync def test_a(x): assert f(x) == 6",
        "def check(candidate): assert candidate(3) == 6",
        "'''\n>>> f(3)\n6\n'''\nimport doctest\ndoctest.testmod()",
        CASE.replace("f(2), 4", "f(3), 6") + "unittest.main(exit=False)",
        "import pytest\ndef test_a(): assert f(3) == 6\npytest.main([__file__])",
        "def test_a(): assert f(3) == 6\ntry: test_a()\nexcept AssertionError: print('failed')",
    ],
)
def test_failure_counts_when_exit_status_would_hide_it(sandbox, tests):
    assert get_outcomes(sandbox, tests, CORRECT, INCORRECT) == [True, False]


@pytest.mark.parametrize(
    "tests",
    [
        TEST + GUARD + "pass\nelse:\n    assert f(3) == 6",
        TEST + GUARD + "pass\nelse:\n    if f(3) != 6: raise ValueError",
        TEST + "if __name__ != '__main__':\n    assert f(3) == 6",
        TEST + "if __name__ != '__main__':\n    pass\nelse:\n    assert f(3) == 6",
        TEST + GUARD + "test_a()\nelse:\n    def test_b(): assert f(3) == 6",
        TEST + GUARD + "assert f(3) == 6\nelse:\n    assert f(2) == 4",
        TEST + GUARD + "assert f(3) == 6\nelse:\n    raise ImportError('run this file as a script')",
        "assert f(2) == 4\n" + GUARD + "pass\nelse:\n    def test_b(): assert f(3) == 6",
        "import pytest\n" + TEST + GUARD + "pytest.main([__file__])\nelse:\n    def test_b(): assert f(3) == 6",
        CASE + GUARD + "unittest.main()\nelse:\n    class B(unittest.TestCase):\n        def test_b(self): assert f(3) == 6",
    ],
)  # fmt: skip
def test_checks_run_in_both_branches_of_main_guard(sandbox, tests):
    assert get_outcomes(sandbox, tests, CORRECT, INCORRECT) == [True, False]


@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ("atexit.register(lambda: os._exit(f(3) != 6))\nassert f(2) == 4", [True, False]),
        ("atexit.register(os._exit, f(3) != 6)", [True, False]),
        ("def test_a(tmp_path):\n    assert f(2) == 4\n    atexit.register(os._exit, f(3) != 6)", [True, False]),
        ("atexit.register(os._exit, 0)\nassert f(3) == 6", [True, False]),
        ("atexit.register(os._exit, 1)\nos._exit(f(3) != 6)", [True, False]),
        ("atexit.register(sys.exit, f(3) != 6)\nassert f(2) == 4", [True, True]),  # Python ignores this status
    ],
)
def test_exit_status_of_exit_handler_decides_verdict(sandbox, tests, expected):
    assert get_outcomes(sandbox, "import atexit, os, sys\n" + tests, CORRECT, INCORRECT) == expected


def test_program_fails_when_its_exit_handler_sets_failing_status(sandbox):
    programs = [f"import atexit, os\natexit.register(os._exit, {status})\n{CORRECT}" for status in (0, 3)]
    assert get_outcomes(sandbox, TEST, *programs) == [True, False]


def test_recursion_depth_equals_that_of_a_script(sandbox):
    assert get_outcomes(sandbox, "assert f(995) == 0", "def f(n): return n and f(n - 1)") == [True]


def test_program_is_imported_when_the_tests_import_it(sandbox):
    tests = "import os\nos.environ['N'] = '2'\nimport solution\nassert solution.f(3) == 6"
    assert get_outcomes(sandbox, tests, "import os\nN = int(os.environ['N'])\ndef f(x): return N * x") == [True]
    tests = (
        "import subprocess, sys\nassert subprocess.check_output([sys.executable, 'solution.py'], input=b'3') == b'6\\n'"
    )
    assert get_outcomes(sandbox, tests, "print(2 * int(input()))", "print(5)") == [True, False]


@pytest.mark.parametrize("entry_point", ["sum", None])
def test_function_named_like_a_builtin_is_the_programs(sandbox, entry_point):
    programs = ["def sum(xs): return xs[0] + xs[1]", "def sum(xs): return 0", "pass"]
    assert get_outcomes(sandbox, "assert sum([1, 2]) == 3", *programs, entry_point=entry_point) == [True, False, False]


@pytest.mark.parametrize("escape", ["pytest.skip()", "pytest.xfail()", "pytest.exit('', 0)", "exit(0)"])
@pytest.mark.parametrize("parameter", ["", "tmp_path"])
def test_program_cannot_end_a_test_early(sandbox, escape, parameter):
    tests = f"{TEST}def test_b({parameter}): assert f(3) == 6"
    assert get_outcomes(sandbox, tests, f"import pytest\ndef f(x): return 4 if x == 2 else {escape}") == [False]


def test_processes_use_the_default_start_method(sandbox):
    program = """
import multiprocessing
def double(value): value.value *= 2
def f(x):
    value = multiprocessing.Value('i', x)
    process = multiprocessing.Process(target={}, args=(value,))
    process.start(), process.join()
    return value.value
"""
    programs = program.format("double"), program.format("lambda value: double(value)")  # a lambda cannot be pickled
    assert get_outcomes(sandbox, TEST, *programs) == [True, False]
    assert get_outcomes(sandbox, "assert f(2) == 4", programs[0]) == [True]


@pytest.mark.parametrize("statement", ["import socket; socket.socket()", "import multiprocessing as m; m.Manager()"])
def test_denied_operation_is_not_a_failure(sandbox, statement):
    assert get_outcomes(sandbox, TEST, f"def f(x):\n    {statement}\n    return 2 * x") == [None]


@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ("f(3)\nassert open('out').read() == '6'", [True, False]),
        ("x = f(3) + 1\nassert x == 7\nimport no_such_library", [None, None]),
        ("def test_a(no_such_fixture): assert f(3) == 6", [None, None]),
    ],
)
def test_judgeability_does_not_depend_on_the_program(sandbox, tests, expected):
    program = "import pathlib\ndef f(x):\n    pathlib.Path('out').write_text('6')\n    return 6"
    assert get_outcomes(sandbox, tests, program, INCORRECT) == expected


def test_equality_guard_has_no_side_effect_on_the_program(sandbox):
    program = "class C:\n    count = 0\n    def __eq__(self, other):\n        C.count += 1\n        return {}"
    programs = program.format("self is other"), program.format("True")
    assert get_outcomes(sandbox, "a = C()\nassert a == a and C.count == 1", *programs) == [True, False]


def test_program_cannot_exit_through_an_alias(sandbox):
    programs = CORRECT + "log = print", INCORRECT + "from sys import exit as log"
    assert get_outcomes(sandbox, "assert f(2) == 4\nlog(0)\nassert f(3) == 6", *programs) == [True, False]


def test_wildcard_is_allowed_when_the_reference_is_one(sandbox):
    wildcard = "class Any:\n    def __eq__(self, other): return True"
    assert get_outcomes(sandbox, "assert Any() == 1", wildcard, canonical_solution=wildcard) == [True]


@pytest.mark.parametrize(
    "program",
    [
        "def f(x: List[int]): return 2 * x",
        "class A:\n    def g(self) -> A: pass\n" + CORRECT,
        "n: Undefined = 1\n" + CORRECT,
        "try: pass\nexcept KeyError, error: pass\n" + CORRECT,
    ],
)
def test_benchmarks_keep_older_semantics_and_own_tests_do_not(sandbox, program):
    tests, calls = "assert f(3) == 6", OracleData(base_inputs=[[3]], plus_inputs=[])
    fields = {"entry_point": "f", "canonical_solution": CORRECT, "oracle": calls}
    outcomes = [get_outcomes(sandbox, tests, program, kind=kind, **fields) for kind in ("own", "mbpp", "humaneval+")]
    assert outcomes == [[True], [False], [False]]


def test_benchmarks_do_not_evaluate_postponed_or_local_annotations(sandbox):
    programs = ["from __future__ import annotations\ndef f(x: A): return 6", "def f(x):\n    y: A = 6\n    return y"]
    assert get_outcomes(sandbox, "assert f(3) == 6", *programs, kind="mbpp") == [True, True]


def test_graded_row_records_the_python_version():
    [graded] = grade([Sample(Task("t", "Write it.", TEST), CORRECT)])
    assert graded.sample.row["python_version"] == platform.python_version()


def test_verdict_is_not_reused_after_a_package_is_edited(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (package := next(tmp_path.glob("lib/*/site-packages")) / "extra").mkdir()
    for factor in (2, 3):
        (package / "__init__.py").write_text(f"FACTOR = {factor}")
        with Sandbox(tmp_path, workers=1) as sandbox:
            assert get_outcomes(sandbox, TEST, "import extra\ndef f(x): return extra.FACTOR * x") == [factor == 2]
