import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import planted
import pytest

import latentcode
from latentcode.cli import main

CORRECT, WRONG = "def f(x):\n    return 1 + x + 2\n", "def f(x):\n    return 1 - x - 2\n"


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"task.md": "Add to x.", "right one.py": CORRECT, "wrong.py": WRONG}.items():
        Path(name).write_text(text)

    def run_main(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return [json.loads(line) for line in captured.out.splitlines()] if "--json" in arguments else captured

    return run_main


def test_rank_orders_files_and_escapes_control_characters_in_their_names(run_command, tiny_probe):
    Path("[red]\x1b.py").write_text("def f(:")
    arguments = ["rank", "wrong.py", "[red]\x1b.py", "right one.py", "--spec", "task.md", "--probe", tiny_probe]
    rows = run_command(*arguments, "--json", "-o", "ranked.jsonl")
    assert [(row["path"][:5], row["rank"]) for row in rows] == [("wrong", 2), ("[red]", 3), ("right", 1)]
    assert rows == [json.loads(line) for line in Path("ranked.jsonl").read_text().splitlines()]
    stdout = run_command(*arguments, "--explain", "--html", "why.html").out
    assert "[red]\\x1b.py" in stdout and "\x1b" not in stdout and "#### |" in stdout
    assert "return 1 - x - 2" in Path("why.html").read_text()


def test_commands_chain_from_generate_to_rank_with_a_new_model(run_command, write_jsonl, tiny_model_directory, sandbox):
    tasks = write_jsonl(
        "tasks.jsonl", planted.build_task_rows(planted.create_tasks(12) + planted.create_tasks(4, "new"))
    )
    generated = run_command(
        "generate", "--tasks", tasks, "-n", 2, "--model", tiny_model_directory, "--max-tokens", 4, "--json"
    )
    assert len(generated) == 32
    candidates = [
        {"task_id": task.task_id, "solution": task.canonical_solution.replace("+", sign), "sign": sign}
        for task in latentcode.load_tasks(tasks)
        for sign in "+-"
    ]
    assert (
        "pass@1: 0.250"
        in run_command("grade", write_jsonl("s.jsonl", generated + candidates), "--tasks", tasks, "-o", "g.jsonl").out
    )
    graded = [json.loads(line) for line in Path("g.jsonl").read_text().splitlines()]
    assert [(row["sign"], row["status"]) for row in graded[-2:]] == [("+", "pass"), ("-", "wrong answer")]
    run_command(
        "fit",
        write_jsonl("old.jsonl", graded[32:56]),
        "--tasks",
        tasks,
        "--model",
        tiny_model_directory,
        "-o",
        "my.probe",
    )
    rows = run_command("evaluate", "g.jsonl", "--tasks", tasks, "--probe", "my.probe", "--html", "e.html", "--json")
    assert (rows[0]["scorer"], rows[0]["tasks"]) == ("probe", 4) and "Best of N" in Path("e.html").read_text()
    ranked = run_command("rank", "g.jsonl", "--tasks", tasks, "--probe", "my.probe", "--json")
    assert all(before.items() <= after.items() for before, after in zip(graded, ranked, strict=True))
    [row] = run_command(
        "compare", write_jsonl("before.jsonl", graded[33::2]), write_jsonl("after.jsonl", graded[32::2]), "--json"
    )
    assert (row["gains"], row["losses"]) == (16, 0) and row["interval"][0] > 0.5
    assert run_command("cache", "info", "--json")[0]["entries"] > 0
    run_command("cache", "clear")
    assert not any(row["entries"] for row in run_command("cache", "info", "--json"))


def test_generate_best_of_prints_only_the_winning_program(run_command, tiny_probe, start_http_server, sandbox):
    replies = [CORRECT, WRONG]
    url = start_http_server(lambda _: (200, {"choices": [{"message": {"content": f"```\n{replies.pop()}```"}}]}, {}))
    arguments = [
        "generate",
        "--spec",
        "task.md",
        "--best-of",
        2,
        "--endpoint",
        url,
        "--model",
        "big",
        "--probe",
        tiny_probe,
    ]
    assert run_command(*arguments).out == CORRECT
    Path("tests.py").write_text("assert f(0) == -1")
    assert run_command(*arguments, "--tests", "tests.py").out == WRONG


@pytest.mark.parametrize("options", [(), ("-n", 2), ("--json",)])
def test_generate_fails_when_the_reply_is_a_refusal(run_command, start_http_server, options):
    url = start_http_server(lambda _: (200, {"choices": [{"message": {"content": "I can't help with that."}}]}, {}))
    result = run_command("generate", "--spec", "task.md", "--endpoint", url, "--model", "big", *options, status=1)
    if "--json" in options:
        assert result[0]["reply"] == "I can't help with that."
    else:
        assert not result.out and "No reply holds a program" in result.err


def test_rank_fails_and_keeps_all_rows_when_one_task_has_no_winner(run_command, write_jsonl, tiny_probe):
    tasks = write_jsonl("t.jsonl", [{"task_id": name, "prompt": "Add to x."} for name in "ab"])
    samples = write_jsonl(
        "s.jsonl", [{"task_id": "a", "solution": "def f(:"}, {"task_id": "b", "solution": CORRECT}] * 2
    )
    captured = run_command(
        "rank", samples, "--tasks", tasks, "--probe", tiny_probe, "-o", "r.jsonl", "--explain", status=1
    )
    assert "no rank 1 for task 'a' (does not parse" in captured.err
    assert [json.loads(line)["rank"] for line in Path("r.jsonl").read_text().splitlines()] == [None, 1, None, 2]


def test_mutate_accepts_a_program_file_with_its_tests(run_command, sandbox):
    Path("test_it.py").write_text("from wrong import f\ndef test_f():\n    assert f(5) == -6")
    rows = run_command("mutate", "wrong.py", "--tests", "test_it.py", "--json")
    assert rows and all(
        row.keys() >= {"task_id", "solution", "operator", "fingerprint"} and row["line"] == 2 for row in rows
    )


def test_study_writes_a_report_for_the_bundled_tasks(run_command, tiny_model_directory):
    captured = run_command(
        "study",
        "directions",
        "--tasks",
        "synthetic",
        "--model",
        tiny_model_directory,
        "--framing",
        "neutral",
        "-o",
        "out",
    )
    assert "control" in captured.out and {"report.html", "sweep.csv", "settings.json"} < {
        p.name for p in Path("out").iterdir()
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rank wrong.py", "--spec FILE"),
        ("rank absent.py --spec task.md", "absent.py: No such file"),
        ("rank wrong.py --spec task.md --probe task.md", "task.md is damaged"),
        ("rank wrong.py --spec task.md -o wrong.py", "also an input"),
        ("rank wrong.py --spec task.md -o task.md/out", "cannot be written"),
        ("rank wrong.py --tasks synthetic -o ranked.jsonl", "wrong.py: this is a program"),
        ("grade wrong.py --tasks humaneval++", "no such file or benchmark"),
        ("generate --spec task.md --endpoint localhost --model big", "must be a URL"),
        ("study directions -o out", "no 'tasks'"),
    ],
)
def test_bad_input_prints_one_error_line_and_changes_no_file(run_command, arguments, message):
    captured = run_command(*arguments.split(), status=2)
    assert message in captured.err and len(captured.err.splitlines()) == 1 and not captured.out
    assert (Path("wrong.py").read_text(), Path("task.md").read_text()) == (WRONG, "Add to x.")


def test_help_and_grading_start_without_heavy_imports():
    check = (
        "import sys, latentcode.cli; assert 'numpy' not in sys.modules; from latentcode import grade, compare, mutate"
    )
    subprocess.run([sys.executable, "-c", check + "; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    "package", ["", ".scorers", ".rewards", ".steering", ".agents", ".prompting", ".ranking.studies"]
)
def test_every_public_name_exists_and_is_in_the_manual(package):
    module, manual = import_module(f"latentcode{package}"), (Path(__file__).parents[2] / "docs/library.md").read_text()
    assert module.__all__
    for name in module.__all__:
        assert callable(getattr(module, name)) and re.search(rf"\b{name}\b", manual), name
