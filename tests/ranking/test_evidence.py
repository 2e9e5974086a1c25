import json
from pathlib import Path

import pytest

from latentcode import InputError, Ranker, RunOptions, Sample, Task, evaluate
from latentcode.cli import main
from latentcode.ranking.evidence import Confidence, assess_confidence
from latentcode.scorers import ConsensusScorer

PROMPT = "Write f(xs), the mean of a list of numbers. f([1, 3]) -> 2"
PROGRAMS = {
    "zero.py": "def f(xs):\n    return sum(xs) / len(xs) if xs else 0",
    "none.py": "def f(xs):\n    return sum(xs) / len(xs) if xs else None",
    "floor.py": "def f(xs):\n    return sum(xs) // len(xs) if xs else 0",
    "first.py": "def f(xs):\n    return xs[0]",
}


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys, tiny_probe, sandbox):
    monkeypatch.chdir(tmp_path)
    for name, text in {**PROGRAMS, "task.md": PROMPT}.items():
        Path(name).write_text(text)

    def run_main(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*arguments, "--spec", "task.md", "--probe", str(tiny_probe)])
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output

    return run_main


def read_rows_by_path(output):
    return {row["path"]: row for row in map(json.loads, output.out.splitlines())}


def test_rank_without_run_executes_nothing_and_gives_probabilities(tiny_probe, monkeypatch):
    monkeypatch.setattr("latentcode.sandbox.pool.Sandbox.__enter__", None)
    *scored, unscored = Ranker.load(tiny_probe).rank(PROMPT, [*PROGRAMS.values(), "def f(:"])
    probabilities = [result.probability for result in scored]
    assert probabilities == sorted(probabilities, reverse=True) and 0 < probabilities[-1] < probabilities[0] < 1
    assert unscored.probability is None and "consensus" in scored[0].evidence.terms


def test_run_reports_failed_examples_and_inputs_that_differ_from_the_pick(run_command):
    rows = read_rows_by_path(run_command("rank", *PROGRAMS, "--run", "--json"))
    assert rows["first.py"]["evidence"]["failed_examples"] == [
        {"input": "f([1, 3])", "expected": "2", "outcome": "returns 1"}
    ]
    for row in rows.values():
        differences = row["evidence"]["differences"]
        assert bool(differences) == (row["rank"] > 1) == ("confidence" not in row["evidence"])
        assert all(item["outcome"] != item["pick_outcome"] for item in differences)


@pytest.mark.parametrize(("expectation", "pick"), [("f([]) is None", "none.py"), ("f([1, 2]) == 1", "floor.py")])
def test_expectation_decides_the_pick(run_command, expectation, pick):
    rows = read_rows_by_path(run_command("rank", *list(PROGRAMS)[:3], "--run", "--expect", expectation, "--json"))
    assert rows.pop(pick)["rank"] == 1 and {row["probability"] for row in rows.values()} == {0}


def test_difference_is_shown_in_the_terminal_and_the_page_and_saved_as_tests(run_command):
    output = run_command("rank", "zero.py", "none.py", "--run", "--html", "page.html", "--save-tests", "test_f.py")
    assert "f([])" in output.out and "none.py returns None" in output.out
    assert "none.py returns None" in Path("page.html").read_text()
    rows = read_rows_by_path(run_command("rank", "zero.py", "none.py", "--tests", "test_f.py", "--json"))
    assert sorted(row["passed"] for row in rows.values()) == [False, True]
    assert "exists" in run_command("rank", "zero.py", "--run", "--save-tests", "test_f.py", status=2).err


def test_gates_fail_after_the_rows_are_written(run_command):
    output = run_command("rank", "first.py", "--run", "--min-probability", "0.5", "-o", "out.jsonl", status=1)
    assert "--min-probability is 0.5" in output.err and "Probably none is correct" in output.out
    assert json.loads(Path("out.jsonl").read_text())["rank"] == 1
    Path("tests.py").write_text("assert f([2]) == 3")
    assert "passes the tests" in run_command("rank", *PROGRAMS, "--tests", "tests.py", status=1).err
    assert "--expect" in run_command("rank", "zero.py", "--run", "--expect", "f([2]) == 3", status=1).err


def test_options_of_run_are_refused_without_it(run_command):
    assert "--expect needs --run" in run_command("rank", "zero.py", "--expect", "f([]) == 0", status=2).err
    with pytest.raises(InputError, match="checks nothing"):
        RunOptions(expectations=["f(("])


def test_model_inputs_reach_what_the_search_cannot(run_command, start_http_server):
    reply = "```python\ndef test_large():\n    assert f([2**70, 7]) == 123\n```"
    url = start_http_server(
        lambda _: (200, {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]}, {})
    )
    Path("rare.py").write_text(PROGRAMS["zero.py"].replace("if xs", "if xs and len(str(xs[0])) - 9 < 9"))
    arguments = "rank", "zero.py", "rare.py", "--run"
    assert "2 ** 70" not in run_command(*arguments).out
    assert "f([2 ** 70, 7])" in run_command(*arguments, "--endpoint", url, "--input-model", "m").out


def test_best_of_with_run_prints_the_reply_that_passes_the_example(run_command, start_http_server):
    def respond(request):
        content = PROGRAMS["zero.py" if next(request_numbers) == 2 else "first.py"]
        return 200, {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}, {}

    request_numbers = iter(range(4))
    output = run_command(
        "generate", "--best-of", "4", "--run", "--endpoint", start_http_server(respond), "--model", "m"
    )
    assert output.out.strip() == PROGRAMS["zero.py"] and "passes 1 of 1 examples" in output.err


@pytest.mark.parametrize(
    ("probability", "others", "expected"),
    [(0.9, [0.2], Confidence.CLEAR), (0.5, [0.45], Confidence.TOO_CLOSE), (0.1, [], Confidence.NONE_CORRECT)],
)
def test_confidence_follows_the_probability_and_its_margin(probability, others, expected):
    assert assess_confidence(probability, others) is expected


def test_consensus_prefers_the_typical_program_and_ignores_comments():
    texts = [*PROGRAMS.values(), f"# Correct.\n{PROGRAMS['zero.py']}", "def f(:"]
    zero, none, _, first, commented, broken = ConsensusScorer().score_samples(
        [Sample(Task("t", PROMPT), text) for text in texts]
    )
    assert zero == commented and zero.value > none.value > first.value and broken.value is None


def test_evaluate_reports_gap_closed_for_the_order_and_its_baselines(tiny_probe, sandbox):
    samples = [
        Sample(Task(f"e{n}", f"Write f(x). f(1) -> {n + 1}"), f"def f(x):\n    return {body}", body == f"x + {n}")
        for n in range(2, 5)
        for body in (f"x + {n}", f"x - {n}", f"-{n} + x")
    ]
    evaluation = evaluate(samples, Ranker.load(tiny_probe), run=RunOptions(sandbox))
    gaps = {name: evaluation.result(name).gap_closed.value for name in ("examples", "majority vote", "random")}
    assert gaps == pytest.approx({"examples": 1, "majority vote": -0.5, "random": 0})
    assert evaluation.result("rank", "all samples").gap_closed.value > 0
