"""No command overwrites an input, another output, a redirected stream or a verdict."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from latentcode import InputError, write_rows
from latentcode.cli import main
from latentcode.reporting.document import Report

TASK = {"task_id": "t", "prompt": "Write f().", "tests": "assert f() == 1"}
SAMPLE = {"task_id": "t", "solution": "def f():\n    return 1\n", "passed": True}
COMPARE = [sys.executable, "-m", "latentcode", "compare", "g.jsonl", "g.jsonl"]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, write_jsonl):
    monkeypatch.chdir(tmp_path)
    write_jsonl("t.jsonl", [TASK])
    write_jsonl("g.jsonl", [SAMPLE])
    write_jsonl("prompts.jsonl", [{"task_id": "t", "prompt": "Write f()."}])
    write_jsonl("harness.jsonl", [{"question_id": "t", "code_list": [SAMPLE["solution"]], "output_list": ["kept"]}])
    Path("model").mkdir()
    for name in ("mine.py", "model/config.json", "settings.json"):
        Path(name).write_text("{}")
    os.link("t.jsonl", "hard.jsonl")
    for link, target in {"soft.jsonl": "t.jsonl", "dangling": "x", "program.jsonl": "mine.py"}.items():
        os.symlink(target, link)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_command(command):
    with pytest.raises(SystemExit) as exit_info:
        main(command.split())
    return exit_info.value.code


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("grade g.jsonl --tasks t.jsonl:instruct -o t.jsonl", "also an input"),
        ("grade g.jsonl --tasks g.jsonl:instruct -o g.jsonl", "also an input"),
        ("generate --tasks t.jsonl:instruct -o t.jsonl", "also an input"),
        ("audit g.jsonl --tasks soft.jsonl:instruct -o hard.jsonl", "also an input"),
        ("grade g.jsonl --tasks t.jsonl -o soft.jsonl", "also an input"),
        ("grade g.jsonl --tasks t.jsonl -o hard.jsonl", "also an input"),
        ("grade harness.jsonl --tasks t.jsonl -o harness.jsonl", "also an input"),
        ("fit g.jsonl --tasks t.jsonl --model model -o model/config.json", "also an input"),
        ("grade g.jsonl --tasks t.jsonl -o program.jsonl", "would not be a .py file"),
        ("rank g.jsonl --tasks t.jsonl -o x --html x", "overlap"),
        ("rank g.jsonl --tasks t.jsonl -o x --html dangling", "overlap"),
        ("rank g.jsonl --tasks t.jsonl -o x --html x/page.html", "overlap"),
        ("rank g.jsonl --tasks t.jsonl -o g.jsonl --html g.jsonl", "would be lost"),
        ("evaluate g.jsonl --tasks t.jsonl -o x --html model/../x", "overlap"),
        ("agent watch g.jsonl --probe p -o x --html x", "overlap"),
        ("rank g.jsonl --tasks t.jsonl --html /dev/stdout --json", "both write to standard output"),
        ("study directions --tasks t.jsonl -o .", "not from an earlier report"),
        ("compare g.jsonl g.jsonl -o /dev/fd/999", "cannot be written"),
    ],
)
def test_command_refuses_output_that_would_lose_data(command, message, capsys):
    expected_files = read_files()
    assert run_command(command) == 2
    assert message in capsys.readouterr().err and read_files() == expected_files


@pytest.mark.parametrize("samples", ["g.jsonl", "copy.jsonl"])
def test_grade_refuses_to_replace_verdict_with_null(samples, write_jsonl, sandbox, capsys):
    write_jsonl("copy.jsonl", [{"task_id": "t", "solution": SAMPLE["solution"]}])
    assert run_command(f"grade {samples} --tasks prompts.jsonl -o g.jsonl") == 2
    assert "g.jsonl, line 1: the verdict in 'passed' would be replaced by null" in capsys.readouterr().err
    assert json.loads(Path("g.jsonl").read_text()) == SAMPLE


def test_grade_updates_samples_in_place_when_no_verdict_is_lost(write_jsonl, sandbox):
    write_jsonl("t.jsonl", [TASK, {"task_id": "untested", "prompt": "Write g()."}])
    write_jsonl("g.jsonl", [SAMPLE | {"passed": False}, {"task_id": "untested", "solution": "x = 1"}])
    assert run_command("grade g.jsonl --tasks t.jsonl -o g.jsonl") == 0
    assert [json.loads(line)["passed"] for line in Path("g.jsonl").read_text().splitlines()] == [True, None]


@pytest.mark.parametrize("options", [["-o", "/dev/stdout"], ["-o", "/dev/fd/1", "--json"]])
def test_output_to_stdout_appends_only_the_rows_to_a_redirected_file(options):
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        subprocess.run([*COMPARE, *options], stdout=log, check=True)
    earlier, row = Path("log").read_text().splitlines()
    assert earlier == "earlier" and json.loads(row)["tasks"] == 1


def test_output_is_refused_when_stdout_is_redirected_to_it():
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        assert subprocess.run([*COMPARE, "-o", "log"], stdout=log).returncode == 2
    assert Path("log").read_text() == "earlier\n"


def test_write_rows_keeps_the_offset_of_a_descriptor():
    with open("log", "wb", buffering=0) as log:
        log.write(b"before\n")
        write_rows(f"/dev/fd/{log.fileno()}", [{}])
        log.write(b"after\n")
    assert Path("log").read_text() == "before\n{}\nafter\n"


def test_output_to_a_fifo_reaches_its_reader():
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert run_command("compare g.jsonl g.jsonl -o fifo") == 0
        assert json.loads(reader.read())["tasks"] == 1 and Path("fifo").is_fifo()


def test_report_replaces_only_an_earlier_report():
    report = Report("Title", [], [], data={"sweep": [{"auc": 1}]})
    assert report.write_folder("out") == report.write_folder("out")
    Path("model/sweep.csv").write_text("mine")
    with pytest.raises(InputError, match="not from an earlier report"):
        report.write_folder("model")
    assert Path("model/sweep.csv").read_text() == "mine"
