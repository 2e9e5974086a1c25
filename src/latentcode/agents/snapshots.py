"""Workspace snapshots, taken by shell commands so that they work in any environment where the agent's commands do."""

import base64
import secrets
import shlex
from collections.abc import Callable

from latentcode.errors import LatentcodeError

Shell = Callable[[str], tuple[int, str]]  # maps a command to its exit status and output
_CHUNK_LENGTH = 60_000  # base64 characters per command; Linux limits an argument to 128 KiB
_OUTPUT_MARKER = "LATENTCODE-OUTPUT"


class SnapshotStore:
    """Snapshots of the working directory of `shell`, kept in a git directory outside the repository."""

    def __init__(self, shell: Shell) -> None:
        self.shell, self.directory = shell, f'"${{TMPDIR:-/tmp}}/latentcode-{secrets.token_hex(8)}"'
        self.start_tree = self._run_git(
            f"mkdir -m 700 {self.directory} && git init -q --template= && git config core.fileMode false && "
            f"mkdir {self.directory}/info && printf '__pycache__\\n.pytest_cache\\n' > {self.directory}/info/exclude"
            " && git add -A",
            "git write-tree",
        ).strip()

    def compute_diff(self) -> str:
        """Return the diff from the initial workspace, new files included. It is empty after a full revert."""
        encoded = self._run_git("git add -A", f"git diff --cached --binary --no-ext-diff {self.start_tree} | base64")
        return base64.b64decode(encoded).decode(errors="surrogateescape")

    def restore_snapshot(self, diff: str) -> list[str]:
        """Reset the workspace to its initial state plus `diff`. Return the files that `diff` adds or changes."""
        self._run_git(f"git add -A && git read-tree -u --reset {self.start_tree}")
        if diff.strip():
            self.write_file(f"{self.directory}/patch", diff)
            self._run_git(f"git apply --whitespace=nowarn {self.directory}/patch && git add -A")
        names = self._run_git(":", f"git diff --cached --name-only -z --diff-filter=d {self.start_tree}")
        return names.split("\0")[:-1]

    def write_file(self, quoted_path: str, text: str) -> None:
        """Write `text` to `quoted_path`, which is already quoted for the shell."""
        encoded = base64.b64encode(text.encode(errors="surrogateescape")).decode()
        for start in range(0, len(encoded) or 1, _CHUNK_LENGTH):
            chunk = shlex.quote(encoded[start : start + _CHUNK_LENGTH])
            target = f"{'>>' if start else '>'} {quoted_path}"
            self.run_commands(f'mkdir -p "$(dirname {quoted_path})" && printf %s {chunk} | base64 -d {target}')

    def close(self) -> None:
        """Delete the git directory."""
        self.shell(f"rm -rf {self.directory}")

    def run_commands(self, setup: str, command: str = ":") -> str:
        """Run `setup`, then return the output of `command` alone. Raises `LatentcodeError` if either fails."""
        exit_status, output = self.shell(f"{{ {setup}; }} && echo {_OUTPUT_MARKER} && {command}")
        if exit_status:
            raise LatentcodeError(f"A snapshot failed ({output.strip()[-300:]}). The workspace needs git and base64.")
        return output.partition(f"{_OUTPUT_MARKER}\n")[2]

    def _run_git(self, setup: str, command: str = ":") -> str:
        settings = f"GIT_DIR={self.directory} GIT_WORK_TREE=. GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1"
        return self.run_commands(f"unset GIT_INDEX_FILE GIT_OBJECT_DIRECTORY; export {settings}; {setup}", command)
