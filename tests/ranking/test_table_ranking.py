"""`rank` and the other commands on tables, directories and standard input, and `rank_table` on frames."""

import io
import json
import runpy
import sys
from pathlib import Path

import pandas
import planted
import pyarrow.parquet
import pytest

from latentcode import InputError, Ranker, load_samples, rank_file, rank_table, write_rows
from latentcode.cli import main
from latentcode.data import sample_table
from latentcode.data.io import read_rows

ROOT = Path(__file__).parents[2]
ANSWERS = ROOT / "examples/answers.csv"
PROGRAMS = ["def f(x):\n    return x + 1\n", "@cache\ndef f(x):\n    return x - 1\n"]


@pytest.fixture
def ranker(tiny_probe):
    return Ranker.load(tiny_probe)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys, tiny_probe):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATENTCODE_PROBE", str(tiny_probe))

    def run_main(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--json"])
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured.err if status else [json.loads(line) for line in captured.out.splitlines()]

    return run_main


@pytest.mark.parametrize("extension", ["csv", "tsv", "parquet", "jsonl.gz"])
def test_rank_matches_the_library_and_ranks_its_own_output_again(run_command, ranker, monkeypatch, extension):
    monkeypatch.setattr(sample_table, "_BATCH_SIZE", 1)
    rows = run_command("rank", ANSWERS, "-o", f"a.{extension}")
    expected = ranker.rank_samples(load_samples(ANSWERS))
    assert [(row["score"], row["rank"]) for row in rows] == [(result.score, result.rank) for result in expected]
    assert all(row["evidence"]["terms"] for _, row in read_rows(f"a.{extension}"))
    assert run_command("rank", f"a.{extension}") == rows


def test_rank_gives_lists_to_a_row_of_responses(run_command, sandbox):
    write_rows("a.jsonl", [{"prompt": "Add 1.", "responses": [*PROGRAMS, "x = ("], "tests": "assert f(1) == 2"}])
    [row] = run_command("rank", "a.jsonl", "--run-tests", "-o", "b.csv")
    assert (row["rank"], row["passed"], row["score"][2]) == ([1, 2, 3], [True, False, False], None)
    assert [sample.passed for sample in load_samples("b.csv")] == [True, False, False]
    assert run_command("rank", "b.csv", "--run-tests") == [row]


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet", "jsonl.gz"])
def test_rank_reads_a_table_from_standard_input(run_command, extension):
    write_rows(path := Path(f"a.{extension}"), [{"Response": program, "n": 1} for program in PROGRAMS])
    rows = run_command("rank", "--task", "Add 1.", stdin=path.read_bytes())
    assert [row["Response"] for row in rows] == PROGRAMS and sorted(row["rank"] for row in rows) == [1, 2]


@pytest.mark.parametrize("program", ["def f(a, code, b):\n    return 1", "import sys, code\nx = 1", "[x] = [1]"])
def test_rank_reads_a_program_from_standard_input(run_command, program):
    [row] = run_command("rank", "-", "--task", "Add 1.", stdin=program.encode())
    assert (row["path"], row["rank"]) == ("-", 1)


def test_rank_takes_only_the_programs_of_a_directory(run_command):
    for name in ("a.py", "b/main.py", "test_a.py", "notes.md", "task.txt", ".git/c.py", "__pycache__/a.pyc"):
        (path := Path("answers", name)).parent.mkdir(exist_ok=True)
        path.write_text(PROGRAMS[0])
    for _ in range(2):  # the second run meets the first one's output
        rows = run_command("rank", "answers", "--spec", "answers/task.txt", "-o", "answers/ranked.csv")
        assert [row["path"] for row in rows] == ["answers/a.py", "answers/b/main.py"]


def test_rank_counts_tasks_without_a_winner_in_every_batch(run_command, monkeypatch):
    monkeypatch.setattr(sample_table, "_BATCH_SIZE", 1)
    write_rows("a.csv", [{"prompt": f"Add {n}.", "solution": "x = ("} for n in range(5)])
    assert "and 4 more" in run_command("rank", "a.csv", "-o", "b.csv", status=1)
    assert len(list(read_rows("b.csv"))) == 5


def test_rank_refuses_to_overwrite_its_table(run_command, ranker):
    Path("a.csv").write_bytes(ANSWERS.read_bytes())
    assert "also an input" in run_command("rank", "a.csv", "-o", "a.csv", status=2)
    with pytest.raises(InputError, match="also an input"):
        rank_file("a.csv", "a.csv", ranker)
    assert Path("a.csv").read_bytes() == ANSWERS.read_bytes() and rank_file("a.csv", "b.parquet", ranker) == 4


def test_grade_runs_each_rows_tests_and_keeps_the_users_status(run_command, sandbox):
    write_rows("a.csv", [{"Ask": "Add 1.", "Code": p, "Tests": "assert f(1) == 2", "status": "new"} for p in PROGRAMS])
    rows = run_command("grade", "a.csv", "--column", "prompt=Ask", "-o", "b.parquet")
    assert [(row["passed"], row["status"]) for row in rows] == [(True, "new"), (False, "new")]
    assert (
        rows[0]["latentcode_status"] == "pass" and run_command("grade", "b.parquet", "--column", "prompt=Ask") == rows
    )


def test_fit_and_evaluate_need_no_task_file(run_command, tiny_model_directory):
    rows = [{"prompt": s.task.prompt, "response": s.text, "ok": s.passed} for s in planted.create_samples(26)]
    write_rows("a.csv", rows[: len(rows) * 20 // 26])
    write_rows("b.csv", rows)
    run_command("fit", "a.csv", "--column", "passed=ok", "--model", tiny_model_directory, "-o", "a.probe")
    metrics = run_command("evaluate", "b.csv", "--column", "passed=ok", "--probe", "a.probe", "-o", "metrics.csv")
    assert metrics[0]["tasks"] == 6 == pandas.read_csv("metrics.csv")["tasks"][0]


def test_rank_table_keeps_the_index_and_types_of_a_data_frame(ranker):
    frame = pandas.read_csv(ANSWERS).set_axis([7, 7, 3, 1]).astype({"prompt": "category", "passed": "boolean"})
    frame = frame.assign(score=pandas.array([1, None, 2, 3], "Int8"), time=pandas.Timestamp("2024-01-02", tz="UTC"))
    ranked = rank_table(frame, ranker)
    pandas.testing.assert_frame_equal(ranked[frame.columns], frame)
    assert list(ranked["latentcode_score"]) == [result.score for result in ranker.rank_samples(load_samples(ANSWERS))]
    pandas.testing.assert_frame_equal(rank_table(ranked, ranker), ranked)


def test_rank_table_returns_the_type_that_it_is_given(ranker):
    datasets = pytest.importorskip("datasets")
    rows = [{"prompt": f"Add {n}.", "responses": PROGRAMS[n:], "label": n} for n in range(2)]
    expected = [row["score"] for row in rank_table(rows, ranker)]
    dataset = datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=["a", "b"]))
    ranked = rank_table(rank_table(dataset.select([1, 0]), ranker), ranker)
    assert list(ranked["score"]) == expected[::-1] and ranked.features["label"] == dataset.features["label"]
    assert rank_table(table := pyarrow.Table.from_pylist(rows), ranker)["score"].to_pylist() == expected
    assert list(rank_table(table.to_pandas(), ranker)["score"]) == expected
    with pytest.raises(InputError, match="call rank_file"):
        rank_table("a.csv", ranker)


@pytest.mark.parametrize(("name", "expected"), [("rank_table", "probability"), ("research", "[0 1 2 3] [0 1 1 0]")])
def test_example_script_prints_its_result(name, expected, run_command, tiny_model_directory, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", [name, str(tiny_model_directory)])
    runpy.run_path(f"examples/{name}.py")
    assert expected in capsys.readouterr().out
