"""How the `latentcode` process starts and ends."""

import subprocess
import sys

import pytest

INTERRUPT_IMPORT = """
import signal, sys
from latentcode.__main__ import main

class InterruptingFinder:
    def find_spec(self, name, *_):
        if name == "typer":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise {error}

sys.meta_path.insert(0, InterruptingFinder())
main()
"""


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "ImportError"])
def test_interrupt_during_import_exits_without_traceback(error):
    result = subprocess.run([sys.executable, "-c", INTERRUPT_IMPORT.format(error=error)], capture_output=True)
    assert (result.returncode, result.stderr) == (130, b"")


def test_entry_point_imports_no_library_before_it_handles_interrupts():
    code = "import sys; old = set(sys.modules); import latentcode.__main__; print(*set(sys.modules) - old)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in imported} <= {"latentcode", "atexit", "__future__"}


def test_successful_rank_prints_nothing_on_stderr(tiny_probe, tmp_path):
    (tmp_path / "task.md").write_text("Add one.")
    (tmp_path / "a.py").write_text("x = 1")
    command = [sys.executable, "-m", "latentcode", "rank", "a.py", "--spec", "task.md", "--probe", tiny_probe]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "") and "a.py" in result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_exit_status_is_1_when_stdout_cannot_be_flushed():
    with open("/dev/full", "w") as full:
        result = subprocess.run([sys.executable, "-m", "latentcode", "--version"], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1 and b"No space left" in result.stderr and b"Traceback" not in result.stderr
