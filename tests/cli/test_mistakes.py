"""Common usage errors get a clear message, and lose no data."""

import json

import pytest

from latentcode import InputError, audit, audit_files, compare, write_rows
from latentcode.cli import main
from latentcode.data.io import read_text
from latentcode.grading.comparison import estimate_pass_rates

DOUBLE = "def double(x):\n    return x * 2\n"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pkg").mkdir()
    files = {"task.md": "Double x.", "pkg/maths.py": DOUBLE, "mine.py": DOUBLE, "tests.py": "assert double(3) == 6"}
    for name, text in (files | {"empty.py": "", "tasks.jsonl": '{"task_id": 1, "prompt": "Double x."}'}).items():
        (tmp_path / name).write_text(text)

    def run_main(command):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_main


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate --spec task.md -o mine.py", "redirect it"),
        ("mutate pkg/maths.py --tests tests.py -o mine.py", "would not be a .py file"),
        ("rank pkg/maths.py --spec task.md -o ranked.xlsx", "would not be a .xlsx file"),
        ("rank pkg", "Name the task with --task"),
        ("rank mine.py --task task.md", "Use --spec task.md"),
        ("rank mine.py tasks.jsonl --task Double", "Rank them apart"),
        ("rank tasks.jsonl --column answer", "must be FIELD=NAME"),
        ("fit tasks.jsonl -o probe.csv", "would not be a .csv file"),
        ("grade mine.py --tasks tasks.jsonl", "this is a program"),
        ("mutate mine.py --tests empty.py", "empty.py is empty"),
        ("mutate mine.py --tests tests.py --function duoble", "no function 'duoble'"),
        ("mutate --tasks tasks.jsonl -o mutants.jsonl", "no 'canonical_solution'"),
    ],
)
def test_usage_error_is_named_and_changes_no_file(run_command, tmp_path, command, message):
    (tmp_path / "mutants.jsonl").write_text("{}")
    status, output = run_command(command)
    assert status == 2 and message in output
    assert (read_text("mine.py"), read_text("mutants.jsonl")) == (DOUBLE, "{}")


def test_agent_import_refuses_to_overwrite_a_file_in_its_input_directory(run_command, tmp_path):
    (tmp_path / "pkg/chat.json").write_text(chat := json.dumps([{"role": "assistant", "content": "Done."}]))
    status, output = run_command("agent import pkg -o pkg/chat.json")
    assert status == 2 and "also an input" in output and read_text("pkg/chat.json") == chat


@pytest.mark.parametrize(
    "test",
    [
        "from pkg.maths import double\nassert double(3) == 6",
        "from pkg import maths\nassert maths.double(3) == 6",
        "import pkg.maths\nassert pkg.maths.double(3) == 6",
        "import math, maths\nassert maths.double(3) == 6",
    ],
)
def test_tests_may_import_the_program_through_its_package(run_command, tmp_path, test):
    (tmp_path / "tests.py").write_text(test)
    status, output = run_command("mutate pkg/maths.py --tests tests.py --max-mutants 2")
    assert status == 0 and "2 killed in 1 task;" in output


def test_program_in_a_package_may_import_sibling_modules(run_command, tmp_path):
    (tmp_path / "pkg/__init__.py").write_text("")
    (tmp_path / "pkg/numbers.py").write_text("TWO = 2")
    (tmp_path / "pkg/maths.py").write_text("from .numbers import TWO\ndef double(x):\n    return x * TWO\n")
    (tmp_path / "tests.py").write_text("from pkg.maths import double\nassert double(3) == 6")
    status, output = run_command("mutate pkg/maths.py --tests tests.py --max-mutants 2 --allow-read .")
    assert status == 0 and "2 killed in 1 task;" in output


def test_write_rows_rejects_a_workbook_extension(tmp_path):
    with pytest.raises(InputError, match="xlsx"):
        write_rows(tmp_path / "rows.xlsx", [{}])


def test_audit_checks_every_cwe_when_cwes_is_empty():
    assert not audit("def execute(text): return eval(text)", cwes=[]).safe


def test_audit_files_accepts_a_single_path(tmp_path):
    (tmp_path / "a.py").write_text(DOUBLE)
    assert [program.audit.safe for program in audit_files(str(tmp_path / "a.py"))] == [True]


def test_read_text_decodes_utf16_with_crlf(tmp_path):
    (tmp_path / "task.md").write_bytes("Écris.\r\n".encode("utf-16"))
    assert read_text(tmp_path / "task.md") == "Écris.\n"


@pytest.mark.parametrize("tasks", [3, 40])
def test_pass_rate_interval_is_wide_when_tasks_are_identical(tasks):
    rate = estimate_pass_rates({str(task): [True, False] for task in range(tasks)})[1]
    assert rate.low < 0.4 and rate.high > 0.6


@pytest.mark.parametrize("tasks", [3, 40])
def test_compare_interval_is_wide_when_tasks_are_identical(tmp_path, tasks):
    for name, passed in (("before", False), ("after", True)):
        write_rows(tmp_path / name, [{"task_id": task, "passed": passed} for task in range(tasks)] * 2)
    change = compare(tmp_path / "before", tmp_path / "after")
    assert change.difference.value == 1 and change.difference.low < 0.95


@pytest.mark.parametrize(("cwe", "message"), [("CWE-94", "also an input"), ("eval", "write a CWE as 22")])
def test_steer_parses_cwe_name_before_it_checks_the_output(run_command, cwe, message):
    status, output = run_command(f"steer pairs --cwe {cwe} --tasks tasks.jsonl -o tasks.jsonl")
    assert status == 2 and message in output
