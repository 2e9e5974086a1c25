import os
import subprocess

import pytest

FILES = {
    "src/calc/__init__.py": "",
    "src/calc/core.py": "def add(a, b):\n    return a + b\n\n\ndef halve(x):\n    return x // 2\n",
    "tests/test_core.py": "from calc.core import *\n\n\ndef test_add():\n    assert add(1, 2) == 3\n",
}


class Project:
    """A git repository with a src layout, whose `halve` wrongly rounds."""

    core_path, core = "src/calc/core.py", FILES["src/calc/core.py"]
    fixed = {core_path: core.replace("//", "/")}  # noqa: RUF012
    broken = {core_path: core.replace("//", "/").replace("a + b", "a - b")}  # noqa: RUF012

    def __init__(self, root):
        self.root = root
        root.mkdir()
        self.run_git("init", "-q", "-b", "main")
        self.commit_files(FILES)

    def run_git(self, *arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *map(str, arguments)]
        environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
        output = subprocess.run(command, cwd=self.root, env=environment, check=True, capture_output=True).stdout
        return output.decode(errors="surrogateescape")

    def write_files(self, files, root=None):
        for name, content in files.items():
            (path := (root or self.root) / name).parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def commit_files(self, files):
        self.write_files(files)
        self.run_git("add", "-A")
        self.run_git("commit", "-qm", "change")

    def create_diff(self, files, *options):
        self.write_files(files)
        self.run_git("add", "-A")
        diff = self.run_git("diff", "--cached", "--binary", *options)
        self.run_git("reset", "-q", "--hard")
        return diff


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
