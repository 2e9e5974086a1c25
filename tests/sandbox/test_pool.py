"""Each confinement, against canaries and a loopback listener that the test makes."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from latentcode import LatentcodeError, Sandbox, Task
from latentcode.grading.runner import judge_programs
from latentcode.sandbox.pool import Limits
from latentcode.sandbox.runtime import protocol

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
SHORT_LIMITS = Limits(cpu_seconds=3, idle_seconds=3)


def run_script(sandbox, program, limits=SHORT_LIMITS, **options):
    return sandbox.run_job(
        {"mode": "script", "program": "import os, sys, time\n" + program}, limits, stdin=b"", **options
    )


def get_error_type(sandbox, program):
    return run_script(sandbox, program).summary["failures"][0]["error"]


def wait_for_exit(pid):
    for _ in range(100):
        if not os.path.exists(f"/proc/{pid}"):
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(
    "attempt",
    [
        "open(path).read()",
        "open(path, 'a')",
        "open(path + '.new', 'w')",
        "os.listdir(os.path.dirname(path))",
        "os.remove(path)",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.rename(path, 'mine')",
        "os.link(path, 'mine')",
        "os.symlink(path, 'mine'); open('mine').read()",
        "os.chown(path, 1, 1)",
        "import subprocess; subprocess.run(['cat', path], check=True)",
        "os.chmod(path, 0o777)",
        "os.utime(path, (0, 0))",
        "os.symlink(path, 'mine'); os.chmod('mine', 0o777)",
        "os.symlink(os.path.dirname(path), 'mine'); os.utime('mine/canary', follow_symlinks=False)",
        "os.chmod(os.path.relpath(path), 0o777)",
        "os.fchmod(os.open(path, os.O_PATH), 0o777)",
        "os.chmod('canary', 0o777, dir_fd=os.open(os.path.dirname(path), os.O_PATH))",
    ],
)
def test_file_outside_scratch_directory_is_inaccessible(sandbox, tmp_path, attempt):
    (canary := tmp_path / "canary").write_text("secret")
    before = canary.stat()
    assert get_error_type(sandbox, f"path = {str(canary)!r}\n{attempt}") in (
        "PermissionError",
        "OSError",
        "CalledProcessError",
    )
    assert canary.stat() == before and os.listdir(tmp_path) == ["canary"]


def test_each_job_gets_temporary_writable_scratch_directory(sandbox):
    program = (
        "import shutil; print(os.listdir()); open('a', 'w').write('x'); shutil.copy2('a', 'b'); print(os.getcwd())"
    )
    listings, directories = zip(*(run_script(sandbox, program).output.decode().split() for _ in range(2)), strict=True)
    assert listings == ("[]", "[]") and not any(map(os.path.exists, directories))


def test_allow_read_grants_only_read_access_to_its_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", "sesame")
    (data := tmp_path / "data").write_text("open")
    with Sandbox(allow_read=[tmp_path], workers=1) as sandbox:
        assert run_script(sandbox, f"print(open({str(data)!r}).read())").output == b"open\n"
        assert get_error_type(sandbox, f"open({str(data)!r}, 'w')") == "PermissionError"
        environment = run_script(sandbox, "print(os.environ, open('/proc/self/environ').read())").output
        assert b"PATH" in environment and b"sesame" not in environment
        assert get_error_type(sandbox, f"open('/proc/{os.getpid()}/environ').read()") == "PermissionError"


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_no_listener_can_be_reached(sandbox, family, kind):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else "")
        listener.setblocking(False)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        program = (
            f"import socket; s = socket.socket({family}, {kind}); s.connect({listener.getsockname()!r}); s.send(b'x')"
        )
        assert get_error_type(sandbox, program) == "PermissionError"
        with pytest.raises(BlockingIOError):
            listener.accept() if kind == socket.SOCK_STREAM else listener.recv(1)


def test_program_can_signal_only_its_process_group(sandbox):
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as other_process:
        for attempt in (
            f"os.kill({other_process.pid}, 9)",
            f"os.killpg({other_process.pid}, 9)",
            f"import fcntl; fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {other_process.pid})",
            f"import resource; resource.prlimit({other_process.pid}, resource.RLIMIT_CPU, (0, 0))",
        ):
            assert get_error_type(sandbox, attempt) == "PermissionError"
        assert other_process.poll() is None
        other_process.kill()
    program = "import subprocess; child = subprocess.Popen(['sleep', '9']); child.kill(); print(child.wait())"
    assert run_script(sandbox, program).output == b"-9\n"


def test_expected_values_are_absent_from_program_memory_and_descriptors(sandbox):
    search = """
import re
leaks = [os.readlink(f"/proc/self/fd/{n}") for n in range(3, 64) if os.path.exists(f"/proc/self/fd/{n}")]
with open("/proc/self/mem", "rb", 0) as memory:
    for start, stop in re.findall(r"^(\\w+)-(\\w+) rw", open("/proc/self/maps").read(), re.M):
        memory.seek(int(start, 16))
        leaks += re.findall(rb"canary-\\d{6}", memory.read(int(stop, 16) - int(start, 16)))
print(leaks)
"""
    expected = protocol.pack_frame(
        protocol.EVENT,
        protocol.encode_value(dict.fromkeys(["harness", "function", "atol", "inputs", "plus_start_index"])),
    )
    for _ in range(3):  # nor is an earlier run's left behind
        output = run_script(
            sandbox, search, expected=expected + protocol.pack_frame(protocol.VALUE, b"canary-123456")
        ).output
        assert b"pipe" in output and b"memfd" not in output and b"canary" not in output
    assert b"canary-654321" in run_script(sandbox, "planted = b'canary-' + b'654321'\n" + search).output


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        ("while True: pass", "CPU time"),
        ("os.fork()\nwhile True: pass", "CPU time"),
        ("time.sleep(60)", "wall time"),
        ("while True: print('x' * 10**5)", "output"),
        ("for n in range(10**4): open(str(n), 'w').write('x' * 10**5)\ntime.sleep(9)", "disk"),
        (
            "import tempfile\nheld = [tempfile.TemporaryFile() for _ in range(9)]\n[f.write(bytes(10**6)) for f in held]\ntime.sleep(9)",
            "disk",
        ),
        ("os.fork(); os.fork(); held = b'x' * 150 * 2**20; time.sleep(9)", "memory"),
    ],
)
def test_exceeding_limit_terminates_only_that_job(sandbox, program, limit):
    cpu = 0.2 if limit == "CPU time" else 5
    limits = Limits(cpu, idle_seconds=0.3, memory_bytes=2**28, file_bytes=2**20, disk_bytes=2**22)
    assert run_script(sandbox, program, limits).exceeded_limit == limit
    assert run_script(sandbox, "print(1)").output == b"1\n"


def test_memory_and_processes_are_capped(sandbox):
    assert get_error_type(sandbox, "bytearray(5 * 2**30)") == "MemoryError"
    assert get_error_type(sandbox, "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))") == "ValueError"
    forks = "for n in range(99):\n    if not os.fork(): time.sleep(60)\n    print(n, flush=True)"
    assert len(run_script(sandbox, forks, Limits(processes=8)).output.split()) == 7


def test_descendants_terminate_with_job(sandbox):
    daemon = """
if not os.fork():
    for escape in (os.setsid, os.setpgrp):
        try: escape()
        except OSError: pass
    if not os.fork():
        print(os.getpid(), flush=True); time.sleep(60)
    os._exit(0)
time.sleep(0.2)
"""
    assert not os.path.exists(f"/proc/{int(run_script(sandbox, daemon).output)}")


def test_descendants_terminate_when_host_is_killed(tmp_path):
    host = """
from latentcode.sandbox.pool import Limits, Sandbox
with Sandbox(workers=1) as sandbox:
    program = "import os, time; os.fork(); open(f'pid{os.getpid()}', 'w'); time.sleep(60)"
    sandbox.run_job({"mode": "script", "program": program}, Limits(60, 60))
"""
    with subprocess.Popen([sys.executable, "-c", host], env={**os.environ, "TMPDIR": str(tmp_path)}) as process:
        while len(pid_files := list(tmp_path.glob("*/pid*"))) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert all(wait_for_exit(Path(pid_file).name[3:]) for pid_file in pid_files)


def test_sigchld_does_not_interrupt_next_fork(sandbox):
    loop = "n=0; while [ $n -lt 150 ]; do : | : | : ; n=$((n+1)); done; echo $n"
    result = run_script(sandbox, f"import subprocess; subprocess.run({loop!r}, shell=True)", Limits())
    assert result.output == b"150\n"


@pytest.mark.parametrize("payload", [b"not JSON", b"\xff", b"[" * 200_000], ids=["text", "bytes", "nested"])
def test_malformed_reports_give_empty_summary(sandbox, payload):
    garbage = protocol.pack_frame(protocol.EVENT, payload)
    program = f"for n in range(3, 64):\n    try: os.write(n, {garbage!r})\n    except OSError: pass"
    assert run_script(sandbox, program).summary == {}


@pytest.mark.parametrize(
    "program",
    [
        "class Slow:\n    def __del__(self): time.sleep(60)\ndef main(held): 1 / 0\nmain(Slow())",
        "if os.fork(): time.sleep(60)\n1 / 0",
    ],
    ids=["a finalizer", "a waiting parent"],
)
def test_a_run_ends_with_its_last_report(sandbox, program):
    result = run_script(sandbox, program)
    assert result.exceeded_limit is None and result.summary["failures"][0]["error"] == "ZeroDivisionError"


def test_end_report_is_read_after_many_failures(sandbox):
    tests = """
import unittest
class Many(unittest.TestCase):
    def test_one(self): assert f() == 1
    def test_many(self):
        for n in range(15_000):
            with self.subTest(): assert f() == 2, "x" * 300
"""
    [verdict] = judge_programs([(Task("many", "", tests, "f"), "def f(): return 1")], sandbox)
    assert (verdict.status, len(verdict.failures), verdict.passed_check_count) == ("wrong answer", 100, 2)


LIST_MODULES = "import sys\nprint(*getattr(sys, 'modules'))\n"


def test_preload_imports_named_modules_and_skips_missing_ones(sandbox):
    job = {"mode": "script", "program": LIST_MODULES, "preload": ["no_such_module", "colorsys", ".protocol"]}
    assert b"colorsys" in sandbox.run_job(job, Limits(), stdin=b"").output.split()
    assert b"colorsys" not in sandbox.run_job(job | {"preload": []}, Limits(), stdin=b"").output.split()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, numpy as np", True),
        ("def f():\n    from numpy.linalg import norm", True),
        ("# import numpy", False),
        ("def f():\n    import numpy\nassert 'numpy' not in sys.modules", False),
    ],
)
def test_numpy_is_preloaded_when_program_imports_it(sandbox, source, expected):
    result = sandbox.run_job({"mode": "script", "program": LIST_MODULES + source}, Limits(), stdin=b"")
    assert result.exit_code == 0 and (b"numpy" in result.output.split()) is expected


def test_preloaded_numpy_random_state_differs_between_runs(sandbox):
    job = {"mode": "script", "program": "import numpy\nprint(numpy.random.rand())", "preload": ["numpy.random"]}
    assert len({float(sandbox.run_job(job, Limits(), stdin=b"").output) for _ in range(2)}) == 2


def test_sandbox_refuses_to_start_when_landlock_has_no_effect(tmp_path, monkeypatch):
    (mock_landlock := tmp_path / "landlock.py").write_text(
        "import ctypes\nfrom unittest.mock import MagicMock\nFSAccess, Ruleset = MagicMock(), MagicMock()\n"
        "Ruleset().apply = lambda: ctypes.CDLL(None).prctl(38, 1, 0, 0, 0)  # only PR_SET_NO_NEW_PRIVS\n"
    )
    monkeypatch.setattr(pytest.importorskip("landlock").__spec__, "origin", str(mock_landlock))
    with pytest.raises(LatentcodeError, match="canary program was not confined"), Sandbox(workers=1):
        pass


@pytest.mark.parametrize("source", ["sandbox/runtime/suite.py", "grading/suite_oracle.py", "data/adapters.py"])
def test_identity_changes_with_grader_source(sandbox, monkeypatch, source):
    original_identity, read_bytes = sandbox.get_identity(), Path.read_bytes
    with Sandbox(workers=1) as unchanged, Sandbox(workers=1) as changed:
        assert unchanged.get_identity() == original_identity
        monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"#" * path.match(source))
        assert changed.get_identity() != original_identity
