"""Each fault leaves earlier results intact, and rerunning the command completes the job."""

import gzip
import hashlib
import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import planted
import pytest

from latentcode import Engine
from latentcode.data.json_rows import MAX_NESTING
from latentcode.jobs.cache import DiskCache

OLD_OUTPUT = '{"from": "an earlier run"}\n'


def start_command(*arguments, limit=None):
    command = [sys.executable, "-m", "latentcode", *map(str, arguments)]
    set_limit = (lambda: resource.setrlimit(limit[0], (limit[1], limit[1]))) if limit else None
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=set_limit)


def run_command(*arguments, status=0, limit=None):
    stderr = (process := start_command(*arguments, limit=limit)).communicate()[1]
    assert process.returncode == status and "Traceback" not in stderr, stderr
    return stderr


@pytest.fixture
def grade_command(write_jsonl, tmp_path, sandbox):
    """The arguments of a command that grades twelve slow programs into a file that already exists."""
    [task] = planted.create_tasks(1)
    slow = "import time\ntime.sleep(0.1)\ndef f(x):\n    return x + {}"
    rows = [{"task_id": task.task_id, "solution": slow.format(n), "note": "x" * 9000} for n in range(12)]
    (output := tmp_path / "graded.jsonl").write_text(OLD_OUTPUT)
    return (
        "grade",
        write_jsonl("s.jsonl", rows),
        "--tasks",
        write_jsonl("t.jsonl", planted.build_task_rows([task])),
        "-o",
        output,
    )


def is_graded(command):
    passed = [json.loads(line)["passed"] for line in command[-1].read_text().splitlines()]
    return passed == [n == 1 for n in range(12)] and not list(command[-1].parent.glob(".*"))


def read_cache_entries():
    with sqlite3.connect(DiskCache("results").path) as db:
        return set(db.execute("SELECT key, used FROM entries"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_interrupted_command_resumes_from_the_cache(grade_command, signal_number):
    process = start_command(*grade_command)
    while not len(DiskCache("results")) and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1] and grade_command[-1].read_text() == OLD_OUTPUT
    before = read_cache_entries()
    run_command(*grade_command)
    assert is_graded(grade_command) and before < read_cache_entries()


def test_full_disk_leaves_the_old_output_intact(grade_command):
    stderr = run_command(*grade_command, status=1, limit=(resource.RLIMIT_FSIZE, 10_000))
    assert "cannot be written" in stderr and "It is unchanged" in stderr and grade_command[-1].read_text() == OLD_OUTPUT
    run_command(*grade_command)
    assert is_graded(grade_command)


def test_command_warns_once_and_succeeds_when_cache_is_unwritable(grade_command, monkeypatch):
    monkeypatch.setenv("LATENTCODE_CACHE", str(grade_command[1] / "under a file"))
    assert run_command(*grade_command).count("new work is not saved") == 1 and is_graded(grade_command)


def test_read_only_cache_returns_its_entries(monkeypatch, caplog):
    DiskCache("results").put("old", b"value")
    connect = sqlite3.connect  # file modes do not restrict root
    monkeypatch.setattr(sqlite3, "connect", lambda path, timeout: connect(f"file:{path}?mode=ro", uri=True))
    monkeypatch.setattr(time, "time", lambda: 1e10)  # reading an old entry also writes its time of use
    DiskCache("results").put("new", b"value")
    assert dict(DiskCache("results").get_many(["old", "new"])) == {"old": b"value"} and "not saved" in caplog.text


@pytest.mark.parametrize("intact_bytes", [0, 5000])
def test_corrupt_cache_is_renamed_and_rebuilt(grade_command, intact_bytes):
    (store := DiskCache("results")).put("key", bytes(20_000))
    store.path.write_bytes(junk := store.path.read_bytes()[:intact_bytes] + b"junk" * 1000)
    assert "was damaged" in run_command(*grade_command) and is_graded(grade_command)
    assert len(store) == 12 and Path(f"{store.path}.damaged").read_bytes() == junk


def test_incomplete_download_is_never_used_as_the_model(start_http_server, tiny_model_directory, tmp_path, monkeypatch):
    files, commit = {path.name: path.read_bytes() for path in Path(tiny_model_directory).iterdir()}, "a" * 40
    dropped = {"chat_template.jinja"}  # the model would load without it, and format every prompt wrongly

    def respond_as_hub(request):
        name = request.path.rpartition("/")[2]
        if "/tree/" in request.path:
            return 200, [{"type": "file", "path": key, "size": len(files[key]), "oid": key} for key in files], {}
        if name not in files:
            return 200, {"id": "some/model", "sha": commit}, {}
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
        return (410, b"", {}) if name in dropped and request.command == "GET" else (200, files[name], headers)

    monkeypatch.setenv("HF_ENDPOINT", start_http_server(respond_as_hub))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    command = [sys.executable, "-c", "from latentcode import Engine; print(Engine('some/model').checkpoint.identity)"]
    for _ in range(2):
        assert "could not be downloaded" in subprocess.run(command, capture_output=True, text=True).stderr
    dropped.clear()
    assert subprocess.check_output(command, text=True).strip() == Engine(tiny_model_directory).checkpoint.identity


def test_oversized_input_is_refused_under_a_memory_limit(tmp_path):
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(bytes(2**26)) * 33)
    for name in ("huge.jsonl", "huge.py"):
        with open(tmp_path / name, "w") as file:
            file.truncate(3 * 2**30)
    (tmp_path / "deep.jsonl").write_text('{"task_id": 1, "extra": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}")
    for name in os.listdir(tmp_path):
        assert "limit of" in run_command("audit", tmp_path / name, status=2, limit=(resource.RLIMIT_DATA, 2**29))


def test_repeated_rank_imports_no_torch(tiny_probe, tmp_path):
    from latentcode import Ranker

    rank = "Ranker.load(probe).rank('Add one.', ['x = 1', 'x = -1', 'x ='])"
    scores = [result.score for result in eval(rank, {"Ranker": Ranker, "probe": tiny_probe})]
    script = f"import sys; from latentcode import Ranker; probe = {str(tiny_probe)!r}; ranked = {rank}\n"
    script += f"assert [result.score for result in ranked] == {scores} and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
