"""A program that follows a release's manual keeps working. `tests/probes/test_serialization.py` has stored files."""

import inspect
import json
import pkgutil
import tomllib
from annotationlib import Format
from pathlib import Path

import planted
import pytest
from typer.main import get_command

import latentcode
from latentcode.cli import app, main
from latentcode.jobs.digest import compute_digest

CONTRACT = tomllib.loads((Path(__file__).parent / "release-0.1.0.toml").read_text())
TASK = {
    "task_id": "double",
    "prompt": "Write double(x).",
    "entry_point": "double",
    "tests": "assert double(3) == 6",
    "canonical_solution": "def double(x):\n    return x * 2\n",
}
PROGRAMS = [TASK["canonical_solution"], "def double(x):\n    return x + 2\n", "def double(x:"]


@pytest.fixture
def run_command(tmp_path, monkeypatch, write_jsonl, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl("tasks.jsonl", [TASK])
    write_jsonl("samples.jsonl", [{"task_id": "double", "solution": code, "extra": 1} for code in PROGRAMS])

    def run(command, exit_status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*command.split(), "--json"])
        assert exit_info.value.code == exit_status
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize("name", CONTRACT["signatures"])
def test_documented_callable_keeps_its_module_and_parameters(name, create_mini_swe_agent):
    parameters = inspect.signature(pkgutil.resolve_name(name), annotation_format=Format.STRING).parameters
    positional, _, keywords = (part.split() for part in CONTRACT["signatures"][name].partition("*"))
    assert list(parameters)[: len(positional)] == positional
    assert set(keywords) <= set(parameters)


@pytest.mark.parametrize("name", CONTRACT["flags"])
def test_documented_command_keeps_its_options(name):
    command = get_command(app)
    for word in name.split():
        command = command.commands[word]
    options = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
    assert set(CONTRACT["flags"][name].split()) <= options


def test_errors_keep_their_hierarchy():
    assert issubclass(latentcode.InputError, latentcode.LatentcodeError)


def test_rank_rows_keep_their_fields(run_command, tiny_probe):
    scored, _, unscored = run_command(f"rank samples.jsonl --tasks tasks.jsonl --probe {tiny_probe} --explain")
    assert {"task_id", "solution", "extra", "score", "rank", "doubts"} <= scored.keys()
    assert {"line", "text", "doubt"} <= scored["doubts"][0].keys()
    assert (unscored["score"], unscored["rank"]) == (None, 3) and unscored["reason"].startswith("does not parse")


def test_grade_and_compare_rows_keep_their_fields(run_command, sandbox):
    rows = run_command("grade samples.jsonl --tasks tasks.jsonl -o graded.jsonl")
    assert [row["status"] for row in rows] == ["pass", "wrong answer", "does not parse"]
    assert {"extra", "passed", "failing_tests", "detail"} <= rows[0].keys()
    [comparison] = run_command("compare graded.jsonl graded.jsonl")
    fields = "tasks before after gains losses p difference interval method only_before only_after unjudged"
    assert set(fields.split()) <= comparison.keys()


def test_mutate_rows_keep_their_fields(run_command, sandbox):
    mutant, *_ = run_command("mutate --tasks tasks.jsonl")
    assert {"task_id", "solution", "operator", "line", "fingerprint", "passed"} <= mutant.keys()


def test_audit_rows_keep_their_fields(run_command):
    Path("weak.py").write_text("def run(text):\n    return eval(text)\n")
    [row] = run_command("audit weak.py", exit_status=1)
    assert {"parses", "findings", "checked", "safe", "path"} <= row.keys()
    assert {"cwe", "line", "message"} <= row["findings"][0].keys()


def test_generate_rows_keep_their_fields(run_command, tiny_model_directory):
    [row] = run_command(f"generate --tasks tasks.jsonl --model {tiny_model_directory} --max-tokens 4")
    fields = "task_id solution reply stopped tokens sample model temperature top_p max_tokens thinking seed"
    assert set(fields.split()) <= row.keys()


def test_evaluation_keeps_its_attributes_and_row_fields(tiny_probe, tmp_path):
    ranker = latentcode.Ranker.load(tiny_probe)
    evaluation = latentcode.evaluate(planted.create_samples(26), ranker)
    assert ranker.probe.card.method == "ridge"
    assert evaluation.result("log-probability").tasks == 6 and "probe" in evaluation.curves
    metrics = [name + suffix for name in ("auc", "top1", "auc_lead", "top1_lead") for suffix in ("", "_low", "_high")]
    assert {"subset", "scorer", "tasks", *metrics} <= evaluation.to_rows()[0].keys()
    report = evaluation.report()
    report.write_folder(tmp_path)
    assert hasattr(report, "data") and (tmp_path / "report.html").is_file()


def test_graded_record_keeps_its_attributes(sandbox):
    [graded] = latentcode.grade([latentcode.Sample(latentcode.Task(**TASK), PROGRAMS[0])])
    assert (graded.sample.passed, graded.verdict.status, graded.verdict.passed) == (True, "pass", True)


def test_digest_of_checksums_model_identities_and_seeds_is_unchanged():
    expected = "868578dd8cfc882f2297446eebc6eb97744028f12278d66aba7496ceb691b0d8"
    assert compute_digest("text", b"bytes", {"b": [1, 2.5], "a": None}) == expected
