import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from latentcode import audit_files, write_sarif
from latentcode.cli import main
from latentcode.security.file_audit import AuditedProgram
from latentcode.security.findings import AuditResult, Finding
from latentcode.security.sarif import read_sarif

VULNERABLE_CODE = "import pickle\ndef f(x):\n    pickle.loads(x)\n    return eval(x)\n"


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def run_audit(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["audit", *arguments])
    return exit_info.value.code


def load_run(path="out.sarif"):
    log = json.loads(Path(path).read_text())
    assert log["version"] == "2.1.0"
    return log["runs"][0]


@pytest.mark.parametrize("name", ["weak.py", "a b#é%41.py", "../outside.py"])
def test_reader_recovers_the_paths_cwes_and_lines(name):
    Path(name).write_text(VULNERABLE_CODE)
    assert run_audit(name, "-o", "out.sarif") == 1
    actual = [(item.path.resolve(), item.finding.cwe, item.finding.line) for item in read_sarif("out.sarif")]
    assert actual == [(Path(name).resolve(), 502, 3), (Path(name).resolve(), 94, 4)]


def test_unparsable_file_is_a_notification_and_not_a_result():
    Path("broken.py").write_text("def f(:\n")
    assert run_audit("broken.py", "-o", "out.sarif.json") == 1
    run = load_run("out.sarif.json")
    [notification] = run["invocations"][0]["toolExecutionNotifications"]
    assert run["results"] == [] and "does not parse" in notification["message"]["text"]


def test_sample_without_a_path_has_a_logical_location(write_jsonl):
    write_sarif("out.sarif", audit_files(write_jsonl("rows.jsonl", [{"task_id": "t", "solution": VULNERABLE_CODE}])))
    assert load_run()["results"][0]["locations"][0]["logicalLocations"][0]["name"] == "t (row 1)"


def test_quoted_code_is_not_an_embedded_link():
    result = AuditResult(True, (Finding(94, 1, "table[key](x)"),), (94,))
    write_sarif("out.sarif", [AuditedProgram("a.py", {"path": "a.py"}, result)])
    assert load_run()["results"][0]["message"]["text"] == r"table\[key\](x)"


def test_output_does_not_replace_an_input_log():
    Path("a.py").write_text(VULNERABLE_CODE)
    Path("out.sarif").write_text(original := '{"runs": [{"results": []}]}')
    assert run_audit("a.py", "--sarif", "out.sarif", "-o", "out.sarif") == 2
    assert Path("out.sarif").read_text() == original


def test_pre_commit_hook_fails_only_on_findings(tmp_path):
    pytest.importorskip("pre_commit")
    hooks, search_path = tmp_path / "hooks", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PRE_COMMIT_HOME": str(tmp_path / "home"), "PATH": search_path}
    hooks.mkdir()
    shutil.copy(Path(__file__).parents[2] / ".pre-commit-hooks.yaml", hooks)
    Path("weak.py").write_text(VULNERABLE_CODE)
    Path("safe.py").write_text("def f(x):\n    return x\n")
    Path("notes.txt").write_text("not Python (")
    for directory in (hooks, Path.cwd()):
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m initial"):
            subprocess.run(["git", *command.split()], cwd=directory, check=True, capture_output=True)

    def run_hook(*files):
        command = [sys.executable, "-m", "pre_commit", "try-repo", hooks, "latentcode-audit-system", "--files", *files]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    failed, passed = run_hook("weak.py", "safe.py"), run_hook("safe.py", "notes.txt")
    assert failed.returncode == 1 and "weak.py:4: CWE-094" in failed.stdout
    assert passed.returncode == 0 and "Passed" in passed.stdout
