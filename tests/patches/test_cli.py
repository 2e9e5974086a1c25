import json
from pathlib import Path

import pytest

from latentcode.cli import main


@pytest.fixture
def run_rank(project, capsys, tmp_path, monkeypatch, tiny_probe):
    monkeypatch.chdir(tmp_path)
    Path("fixed.patch").write_text(project.create_diff(project.fixed))
    Path("broken.patch").write_text(project.create_diff(project.broken))

    def run_main(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(["rank", *map(str, arguments), "--probe", str(tiny_probe)])
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return [json.loads(line) for line in captured.out.splitlines()] if "--json" in arguments else captured

    return run_main


def test_run_shows_the_matrix_in_the_terminal_the_page_and_the_evidence(run_rank, sandbox):
    options = ["--repo", "project", "--task", "Fix halve.", "--run", "--html", "page.html", "-o", "rows.jsonl"]
    stdout = run_rank("broken.patch", "fixed.patch", *options).out
    assert ["tests.test_core::test_add", "base", "pass", "pass", "FAIL"] in map(str.split, stdout.splitlines())
    assert "<td>FAIL</td>" in Path("page.html").read_text() and "weak evidence" not in stdout
    broken, fixed = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    assert (broken["path"], broken["rank"], fixed["rank"], fixed["probability"]) == ("broken.patch", 2, 1, None)
    assert (
        broken["evidence"]["tests"][0]["outcome"] == "fail" and "calibrated" in fixed["evidence"]["probability_reason"]
    )


def test_order_without_tests_is_called_weak_evidence(run_rank):
    assert "weak evidence" in run_rank("broken.patch", "fixed.patch", "--task", "Fix halve.").out


def test_predictions_are_ranked_by_issue_and_keep_their_order_and_fields(run_rank, write_jsonl):
    diff = Path("fixed.patch").read_text()
    issues = write_jsonl("issues.jsonl", [{"instance_id": name, "problem_statement": "Fix."} for name in "ab"])
    rows = [{"instance_id": "a", "model_patch": None, "cost": 1}, {"instance_id": "b", "model_patch": diff}]
    Path("preds.json").write_text(json.dumps({"a": {"model_patch": diff}}, indent=2))
    ranked = run_rank(write_jsonl("first.jsonl", rows), "preds.json", "--tasks", issues, "--json")
    assert [(row["instance_id"], row["rank"]) for row in ranked] == [("a", 2), ("b", 1), ("a", 1)]
    assert (ranked[0]["cost"], ranked[0]["reason"]) == (1, "empty")


def test_no_applicable_patch_is_a_failure_without_a_winner(run_rank, project):
    project.commit_files({project.core_path: "x = 1\n"})
    assert "no rank 1" in run_rank("fixed.patch", "--repo", "project", "--task", "Fix.", status=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--run"], "Add --repo"),
        (["--repo", "project", "--test-command", "true"], "needs --run"),
        (["--min-probability", "0.5"], "--min-probability is for programs"),
        (["-o", "fixed.patch"], "fixed.patch"),
    ],
)
def test_unusable_options_exit_with_status_2(run_rank, options, message):
    assert message in run_rank("fixed.patch", "--task", "Fix.", *options, status=2).err
