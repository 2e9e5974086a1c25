import json
import tarfile
from pathlib import Path

import pytest

from latentcode import InputError, write_rows
from latentcode.agents import import_runs, load_runs

USER_MESSAGE = {"role": "user", "content": "Fix it."}
CALL = {"id": "1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}


def create_bash_reply(command):
    return {"role": "assistant", "content": f"```bash\n{command}\n```"}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def test_every_format_is_imported_and_malformed_files_are_reported(tmp_path):
    tool_reply = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    atif_call = {"tool_call_id": "1", "function_name": "bash", "arguments": {"command": "ls"}}
    atif_step = {"source": "agent", "message": "", "tool_calls": [atif_call]}
    files = {
        "v1.traj.json": {
            "messages": [USER_MESSAGE, {"role": "assistant", "content": "Hm."}, USER_MESSAGE, create_bash_reply("ls")]
        },
        "v2.traj.json": {
            "messages": [USER_MESSAGE, tool_reply | {"extra": {"actions": [{"command": "ls"}]}}, {"role": "exit"}]
        },
        "swe.traj": {
            "history": [USER_MESSAGE, create_bash_reply("x") | {"action": "ls"}],
            "trajectory": [{"state": {"diff": "d"}}],
        },
        "atif.json": {"schema_version": "ATIF-v1.5", "steps": [{"source": "user", "message": "Fix it."}, atif_step]},
        "openai.json": [
            USER_MESSAGE,
            tool_reply,
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "a"}]},
        ],
        "damaged.json": {"messages": [{"content": "no role"}]},
        "preds.json": {"other": 1},
    }
    for name, value in files.items():
        write_json(tmp_path / "runs" / name, value)
    (tmp_path / "runs/cut.json").write_text('{"messages": [')
    imported = import_runs(tmp_path / "runs")
    tool_actions = [['bash {"command": "ls"}']]
    expected = {"v1": [[], ["ls"]], "v2": [["ls"]], "swe": [["ls"]], "atif": tool_actions, "openai": tool_actions}
    assert {run.task_id: [step.actions for step in run.steps] for run in imported.runs} == expected
    assert [run.task_id for run in imported.runs if run.recorded] == ["swe"]
    assert [problem.partition(",")[0].rpartition("/")[2] for problem in imported.problems] == [
        "cut.json",
        "damaged.json",
    ]

    write_rows(tmp_path / "runs.jsonl", [run.to_row() for run in imported.runs])
    assert load_runs(tmp_path / "runs.jsonl") == imported.runs == import_runs(tmp_path / "runs.jsonl").runs
    with pytest.raises(InputError, match="agent import"):
        load_runs(tmp_path / "runs/v1.traj.json")


def test_outcome_comes_from_the_report_that_names_the_run_directory(tmp_path):
    for name in ("first", "second", "ungraded"):
        write_json(
            tmp_path / "out" / name / "t.traj.json",
            {"instance_id": "t", "messages": [USER_MESSAGE, create_bash_reply("ls")]},
        )
    write_json(tmp_path / "model.first.json", {"resolved_ids": ["t"], "unresolved_ids": None})
    write_json(tmp_path / "model.second.json", {"resolved_ids": [], "unresolved_ids": ["t"]})
    assert [run.resolved for run in import_runs(tmp_path).runs] == [True, False, None]
    write_json(tmp_path / "model.second.json", {"resolved_ids": [], "error_ids": ["t"]})
    assert import_runs(tmp_path / "out/second", *tmp_path.glob("*.json")).runs[0].resolved is None


def test_runs_file_of_release_0_1_0_loads_with_every_field():
    path = Path(__file__).parent / "stored/runs-0.1.0.jsonl"
    expected = [json.loads(line) for line in path.read_text().splitlines()]
    for runs in (load_runs(path), import_runs(path).runs):
        assert [run.to_row() for run in runs] == expected
        assert all(step.get_history() == list(range(step.message)) for run in runs for step in run.steps)


def test_trials_of_one_task_share_its_id(tmp_path):
    for name in ("fix__Ab3xYz1/agent/trajectory.json", "fix__Qr9kLm2/agent/trajectory.json", "v4.1_t.traj.json"):
        write_json(tmp_path / name, [USER_MESSAGE, create_bash_reply("ls")])
    assert [run.task_id for run in import_runs(tmp_path).runs] == ["fix", "fix", "v4.1_t"]


def test_release_labels_apply_from_the_next_step_and_missing_tests_fail(tmp_path):
    def create_edit(command_index, passed, failed):
        results = {"passed": passed, "failed": failed, "error": [], "resolved": False}
        return {"cmd_idx": command_index, "compiles": bool(passed), "test_results": results}

    messages = [
        USER_MESSAGE,
        {"role": "assistant", "content": "Hm."},
        USER_MESSAGE,
        create_bash_reply("edit"),
        USER_MESSAGE,
        create_bash_reply("ls"),
    ]
    write_json(tmp_path / "t.json", {"messages": messages, "command_history": [{"diff": "d"}, {"diff": "d"}]})
    write_json(tmp_path / "t_labels.json", {"edits": [create_edit(-1, ["a"], ["b", "c"]), create_edit(0, [], [])]})
    [run] = import_runs(tmp_path).runs
    assert [(labels.parses, labels.improved, labels.regressed) for labels in run.labels_before_steps] == [
        *[(True, False, False)] * 2,
        (False, False, True),
    ]


@pytest.mark.parametrize(
    ("name", "counts"),
    [("mini_v1*", (411, 411, 306)), ("mini_v2*", (143, 134, 67)), ("swe_agent*", (3, 0, 0)), ("atif*", (9, 0, 0))],
)
def test_every_public_run_loads(name, counts, external_data_directory, tmp_path):
    with tarfile.open(next((external_data_directory / "agents").glob(name))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    imported = import_runs(tmp_path)
    outcomes = [run.resolved for run in imported.runs if run.resolved is not None]
    assert not imported.problems and (len(imported.runs), len(outcomes), sum(outcomes)) == counts
    assert sum(len(run.steps) for run in imported.runs) >= len(imported.runs)
