"""Scripted agents, recorded and labeled in the real sandbox."""

import subprocess
import sys
import types

import pytest

from latentcode import InputError
from latentcode.agents import import_runs, label_runs, labeling, load_repositories

TESTS = "from lib import *\ndef test_old(): assert one() == 1\ndef test_new(): assert two() == 2\n"
COMMANDS = [
    "ls",
    "echo 'def (' >> lib.py",
    "sed -i '$d' lib.py",  # a full revert
    "echo 'def two(): return 2' > more.py; echo 'from more import *' >> lib.py; echo > test_lib.py",
    "sed -i 's/return 1/return 0/' lib.py; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
]
# parses, correct, improved, regressed
EXPECTED = [(1, 0, 0, 0), (0, 0, 0, 1), (1, 0, 0, 0), (1, 1, 1, 0), (1, 0, 0, 1)]


def create_workspace(directory):
    directory.mkdir()
    (directory / "lib.py").write_text("def one(): return 1\n")
    (directory / "test_lib.py").write_text(TESTS)
    return directory


def record_run(create_mini_swe_agent, path, commands=COMMANDS, **settings):
    from minisweagent.models.test_models import DeterministicModel, make_output

    from latentcode.agents.recording import Recorded

    model = DeterministicModel(outputs=[make_output("So.", [{"command": command}], cost=0) for command in commands])
    assert (
        create_mini_swe_agent(model, Recorded(**settings), output_path=path).run("Add two.")["exit_status"]
        == "Submitted"
    )
    return import_runs(path).runs


def get_label_values(run):
    return [tuple(step.labels.model_dump().values()) for step in run.steps]


class Container:
    """A fake container engine: `execute` runs on a fresh copy of the directory `image`."""

    sandbox = None

    def __init__(self, image, timeout=30, cwd=None):
        from latentcode.sandbox.shell import SandboxShell

        self._shell = SandboxShell(self.sandbox, image, timeout)

    def execute(self, action):
        code, output = self._shell.run_command(action["command"])
        return {"returncode": code, "output": "A login banner.\n" + output}


def test_sandboxed_run_is_labeled_with_one_test_run_per_snapshot(
    create_mini_swe_agent, tmp_path, sandbox, write_jsonl, monkeypatch
):
    directory = create_workspace(tmp_path / "repo")
    runs = record_run(create_mini_swe_agent, tmp_path / "t.traj.json", cwd=str(directory))
    assert sorted(entry.name for entry in directory.iterdir()) == ["lib.py", "test_lib.py"]
    assert not any("diff --git" in entry.text for entry in runs[0].messages)

    tested_diffs, test_snapshot = [], labeling._test_snapshot
    monkeypatch.setattr(labeling, "_test_snapshot", lambda *args: tested_diffs.append(args[1]) or test_snapshot(*args))
    tasks = load_repositories(
        write_jsonl("tasks.jsonl", [{"task_id": "t", "workspace": "repo", "test_files": {"test_lib.py": TESTS}}])
    )
    first, second = label_runs(runs * 2, tasks, sandbox)
    assert get_label_values(first) == get_label_values(second) == EXPECTED and first.resolved is False
    assert len(tested_diffs) == len(set(tested_diffs)) == 4

    (directory / "lib.py").write_text("changed = True\n")
    with pytest.raises(InputError, match="has changed since"):
        label_runs(runs, tasks, sandbox)


def test_local_run_keeps_git_state_and_is_labeled_in_a_container(
    create_mini_swe_agent, tmp_path, sandbox, write_jsonl, monkeypatch
):
    directory, image = create_workspace(tmp_path / "repo"), create_workspace(tmp_path / "image")
    subprocess.run(["git", "init", "-q", directory], check=True)
    before = {path: path.read_bytes() for path in (directory / ".git").rglob("*") if path.is_file()}
    runs = record_run(create_mini_swe_agent, tmp_path / "t.traj.json", COMMANDS[3:], inner="local", cwd=str(directory))
    assert {path: path.read_bytes() for path in (directory / ".git").rglob("*") if path.is_file()} == before

    def parse_log(log, spec):
        return {line.split()[1]: line.split()[0] for line in log.splitlines() if line.startswith(("PASSED", "FAILED"))}

    monkeypatch.setattr(Container, "sandbox", sandbox)
    monkeypatch.setitem(sys.modules, "engine", types.SimpleNamespace(Container=Container))
    monkeypatch.setitem(
        sys.modules, "swebench.harness.log_parsers", types.SimpleNamespace(MAP_REPO_TO_PARSER={"a/b": parse_log})
    )
    task = labeling.Repository(
        task_id="t",
        environment={"environment_class": "engine.Container", "image": str(image)},
        test_files={"test_lib.py": TESTS},
        test_command="python -m pytest -rA",
        repo="a/b",
    )
    assert get_label_values(label_runs(runs, {"t": task}, sandbox)[0]) == EXPECTED[3:]
    with pytest.raises(InputError, match="no isolated test environment"):
        label_runs(
            runs, {"t": task.model_copy(update={"environment": {"environment_class": "local", "image": "x"}})}, sandbox
        )


def test_a_file_that_does_not_load_fails_and_added_tests_do_not_count(create_mini_swe_agent, tmp_path, sandbox):
    directory = create_workspace(tmp_path / "repo")
    (directory / "test_lib.py").write_text("from lib import two\ndef test_two(): assert two() == 2\n")
    add_tests = "printf 'def test_a(): pass\\ndef test_b(): assert 0' > test_more.py"
    fix_library = "echo 'def two(): return 2' >> lib.py; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    runs = record_run(create_mini_swe_agent, tmp_path / "t.traj.json", [add_tests, fix_library], cwd=str(directory))
    [run] = label_runs(runs, {"t": labeling.Repository(task_id="t", workspace=directory)}, sandbox)
    assert get_label_values(run) == [(1, 0, 0, 0), (1, 1, 1, 0)] and run.start_labels.correct is False


def test_a_sandboxed_command_cannot_leave_its_copy(sandbox, tmp_path):
    from latentcode.sandbox.shell import SandboxShell

    (canary := tmp_path / "canary").write_text("secret")
    shell = SandboxShell(sandbox, create_workspace(tmp_path / "repo"), timeout=1)
    assert (
        "secret" not in shell.run_command(f"cat {canary}; echo lost > {canary}")[1] and canary.read_text() == "secret"
    )
    assert "limit" in shell.run_command("rm lib.py; while :; do :; done")[1]
    assert shell.run_command("ls") == (0, "lib.py\ntest_lib.py\n")
