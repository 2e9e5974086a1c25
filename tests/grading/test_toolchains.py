import json
import shutil

import pytest

from latentcode import Sample, Sandbox, Task, grade
from latentcode.errors import InputError
from latentcode.grading.runner import judge_programs

requires_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
ADD = "function add(a, b) { return a + b; }"
NODE_TEST = """import { test } from 'node:test';
import assert from 'node:assert/strict';
import { add } from './add.js';
test('zero', () => assert.equal(add(0, 0), 0));
test('small', async () => assert.equal(add(1, 2), 3));
"""
CASES = json.dumps([{"input": "0 0\n", "output": "0"}, {"input": "1 2\n", "output": "3\n"}])
C_ADD = '#include <stdio.h>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d\\n", a + b); }'


def judge_all(sandbox, tests, programs, language="javascript", timeout=None):
    task = Task("add", "Write add(a, b).", tests, language=language)
    return judge_programs([(task, program) for program in programs], sandbox, timeout)


@requires_node
@pytest.mark.parametrize(
    "tests",
    [
        NODE_TEST,
        "const assert = require('assert');\nconst { add } = require('../src/add');\nassert.equal(add(0, 0), 0);\nassert.equal(add(1, 2), 3);",
        "console.assert(add(0, 0) === 0);\nconsole.assert(add(1, 2) === 3);",
    ],
)
def test_node_tests_reach_the_program_in_any_module_system(sandbox, tests):
    programs = [ADD, f"export {ADD}", f"{ADD}\nmodule.exports = add;", ADD.replace("+", "*")]
    verdicts = judge_all(sandbox, tests, programs)
    assert [verdict.status for verdict in verdicts] == ["pass", "pass", "pass", "wrong answer"]
    assert verdicts[-1].passed_check_count == 1


@requires_node
def test_node_program_cannot_pass_by_exiting_or_replacing_assert(sandbox):
    programs = {
        "function add() { process.exit(0); }": "error",
        "require('assert').strict.equal = () => {}; function add() { return 9; }": "wrong answer",
        "function add() { for (;;); }": "timeout",
        "function add( {": "does not parse",
        f"import test from 'node:test'; {ADD} test('own', () => {{ throw 1; }});": "pass",
    }
    assert [verdict.status for verdict in judge_all(sandbox, NODE_TEST, programs, timeout=1)] == list(programs.values())


@requires_node
def test_node_program_cannot_read_outside_the_sandbox(sandbox, tmp_path):
    (tmp_path / "answer").write_text("3")
    program = f"const add = (a) => a && Number(require('fs').readFileSync('{tmp_path}/answer'));"
    [verdict] = judge_all(sandbox, NODE_TEST, [program])
    assert verdict.status == "error" and "EACCES" in verdict.detail


@requires_node
def test_typescript_runs_with_enums_and_parameter_properties(sandbox):
    program = """enum Sign { Minus = -1, Zero, Plus }
class Sum { constructor(private readonly a: number, public b: number) {} get(): number { return this.a + this.b; } }
export const add = (a: number, b: number): number => Sign.Plus * new Sum(a, b).get();"""
    assert judge_all(sandbox, NODE_TEST, [program], "typescript")[0].status == "pass"


@requires_node
@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("add(1, 2);", "an empty stub passes"),
        ("test('a', () => expect(add(1, 2)).toBe(3));", "expect is not defined"),
        ("import { test } from 'vitest';", "Cannot find"),
    ],
)
def test_unusable_node_tests_cannot_judge(sandbox, tests, cause):
    [verdict] = judge_all(sandbox, tests, [ADD])
    assert verdict.status == "cannot judge" and cause in verdict.detail


def test_missing_node_cannot_judge(sandbox, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    [verdict] = judge_all(sandbox, NODE_TEST, [ADD])
    assert verdict.status == "cannot judge" and "'node' is not on PATH" in verdict.detail


@pytest.mark.parametrize(
    ("language", "build_command", "run_command", "program"),
    [
        ("cpp", "g++ -o main main.cpp", "./main", C_ADD),
        ("rust", "rustc {file}", "./{name}", 'fn main() { let line = std::io::stdin().lines().next().unwrap().unwrap(); println!("{}", line.split(\' \').map(|x| x.parse::<i32>().unwrap()).sum::<i32>()); }'),
        ("java", "javac {file}", "java {name}", "public class Adder { public static void main(String[] a) { var s = new java.util.Scanner(System.in); System.out.println(s.nextInt() + s.nextInt()); } }"),
        ("shell", None, "bash {file}", "read a b; echo $((a + b))"),
        ("perl", None, "perl {file}", "($a, $b) = split ' ', <STDIN>; print $a + $b;"),
    ],
)  # fmt: skip
def test_commands_build_and_run_a_program_in_the_sandbox(sandbox, language, build_command, run_command, program):
    if not shutil.which((build_command or run_command).split()[0]):
        pytest.skip(f"needs a {language} toolchain")
    sample = Sample(Task("add", "Add two numbers.", CASES, language=language), program)
    [graded] = grade([sample], build_command=build_command, run_command=run_command)
    assert (graded.verdict.status, graded.verdict.detail) == ("pass", "")


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_command_verdicts_distinguish_each_kind_of_failure(sandbox, tmp_path):
    (tmp_path / "private.h").write_text(C_ADD)
    programs = {
        C_ADD.replace("a + b", "a * b"): "wrong answer",
        "int main() { return missing; }": "error",
        "int main() { return 3; }": "error",
        "int main() { for (;;); }": "timeout",
        f'#include "{tmp_path}/private.h"': "cannot judge",  # the compiler is confined too
    }
    with Sandbox(build_command="gcc {file}", run_command="./a.out") as pool:
        verdicts = judge_all(pool, CASES, programs, "c", timeout=0.5)
    assert [verdict.status for verdict in verdicts] == list(programs.values())
    assert verdicts[0].passed_check_count == 1 and "missing" in verdicts[1].detail


@pytest.mark.parametrize(
    "commands", [("absent-compiler {file}", "./main"), (None, "absent-runtime {file}"), (None, None)]
)
def test_missing_toolchain_or_command_cannot_judge(sandbox, commands):
    with Sandbox(workers=1, build_command=commands[0], run_command=commands[1]) as pool:
        assert judge_all(pool, CASES, [C_ADD], "c")[0].status == "cannot judge"


def test_build_command_without_run_command_is_rejected():
    with pytest.raises(InputError, match="needs --run-command"):
        Sandbox(build_command="gcc {file}")
