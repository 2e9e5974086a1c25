"""Run a sequence of shell commands on one workspace, each in the sandbox."""

import io
import json
import tarfile
from pathlib import Path

from latentcode.data.io import PathLike
from latentcode.errors import InputError
from latentcode.sandbox.pool import Limits, Sandbox

_MAX_WORKSPACE_BYTES = 32 * 2**20
# The directory is passed in and out as an archive, which is never opened outside the sandbox.
_PROGRAM = """
import json, os, subprocess
subprocess.run(["tar", "-xm", "--no-same-owner"], check=True)
os.makedirs("tmp", exist_ok=True)
with open("output", "w+b") as output:
    code = subprocess.call(
        ["bash", "-c", {command!r}], cwd="work", stdin=subprocess.DEVNULL, stdout=output, stderr=output,
        env=dict(os.environ, TMPDIR=os.path.abspath("tmp")),
    )
    output.seek(0)
    print(json.dumps([code, output.read(2**23).decode(errors="replace")]), flush=True)
os.makedirs("work", exist_ok=True)
subprocess.run(["tar", "-c", "work", "tmp"], check=True)
"""


class SandboxShell:
    """Works on a copy of `directory`, with `timeout` for each command. Raises `InputError` if it is too large."""

    def __init__(self, sandbox: Sandbox, directory: PathLike, timeout: float = 30) -> None:
        if not (root := Path(directory)).is_dir():
            raise InputError(f"{directory}: no such directory. Check the workspace's path.")
        files = [path for path in root.rglob("*") if ".git" not in path.relative_to(directory).parts]
        if sum(path.lstat().st_size for path in files) > _MAX_WORKSPACE_BYTES:
            raise InputError(f"{directory} holds over {_MAX_WORKSPACE_BYTES // 2**20} MiB. Use a container.")
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            archive.add(root.resolve(), "work", filter=lambda entry: None if ".git" in entry.name.split("/") else entry)
        self._sandbox, self._archive = sandbox, buffer.getvalue()
        self._limits = Limits(timeout, timeout, file_bytes=4 * _MAX_WORKSPACE_BYTES)

    def run_command(self, command: str) -> tuple[int, str]:
        """Return the exit status and output of `command`. One that exceeds a limit leaves the workspace unchanged."""
        job = {"mode": "script", "program": _PROGRAM.format(command=command)}
        result = self._sandbox.run_job(job, self._limits, stdin=self._archive)
        status_line, _, archive = result.output.partition(b"\n")
        try:
            exit_code, output = json.loads(status_line)
        except ValueError, TypeError:
            exit_code = None
        if result.exceeded_limit:
            return -1, f"The command passed the limit on {result.exceeded_limit}."
        if result.exit_code or not isinstance(exit_code, int):
            return -1, "The command broke its shell."
        self._archive = archive
        return exit_code, str(output)
