"""Write a copy of a repository into the scratch directory, and run test suites on it one after another."""

from __future__ import annotations

import gc
import json
import marshal
import os
import re
import shlex
import stat
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

_PYTEST_OPTIONS = ["--continue-on-collection-errors", "--maxfail=0"]
_ENDS_IN_PYTEST = re.compile(r"(?:^|/|(?:-m|run|[;&]|=\S*) )pytest(?: [^;&|<>#\n]*)?\Z")
_MAX_REPORT_BYTES = 2**24
_OUTPUT_TAIL_BYTES = 600


def main() -> None:
    """Read the files and the request from standard input, and print one JSON line for each suite as it ends."""
    with open(0, "rb", closefd=False) as stdin:
        files, request = map(marshal.loads, marshal.loads(stdin.read()))
    scratch = os.getcwd()
    os.mkdir("tmp")
    os.mkdir("work")
    os.chdir("work")
    files.update(request["changes"])
    _write_files(files)
    options = [*_PYTEST_OPTIONS, *_disable_unused_plugins(request["test_words"])]
    # Only the files that suites replace stay in memory, which keeps each fork cheap.
    files = {path: files.get(path) for suite in request["suites"] for path in suite["files"]}
    gc.freeze()
    _configure_imports(request["import_roots"], request["repository"])
    os.environ.update(request["environment"], TMPDIR=f"{scratch}/tmp", JUNIT=f"{scratch}/junit.xml")
    os.environ.pop("PYTEST_DISABLE_PLUGIN_AUTOLOAD", None)  # a repository's configuration may need its plugins
    for suite in request["suites"]:
        _replace_files(suite["files"])
        arguments = [*options, *(f"./{path}" for path in suite["targets"])]
        print(json.dumps(_run_suite(request["command"], arguments, f"{scratch}/output")), flush=True)
        _replace_files({path: files[path] for path in suite["files"]})


def _write_files(files: dict[str, Any]) -> None:
    for directory in {os.path.dirname(path) for path, file in files.items() if file} - {""}:
        os.makedirs(directory, exist_ok=True)
    for path, file in files.items():
        if file and stat.S_ISLNK(file[1]):
            os.symlink(file[0], path)
        elif file:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o755 if file[1] & 0o100 else 0o644)
            os.write(descriptor, file[0])  # `open` would add three system calls for each file
            os.close(descriptor)


def _replace_files(files: dict[str, Any]) -> None:
    for path in files:
        with suppress(FileNotFoundError):
            os.unlink(path)
    _write_files(files)


def _configure_imports(import_roots: list[str], repository: str) -> None:
    """Put the copy before any installed version, and redirect an editable install's path entries to it."""
    editable = [path for path in sys.path if f"{path}/".startswith(f"{repository}/")]
    relative = [*import_roots, *(os.path.relpath(path, repository) for path in editable)]
    roots = list(dict.fromkeys(os.path.abspath(path) for path in relative if os.path.isdir(path or ".")))
    sys.path[:0] = roots
    os.environ["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], *roots])


def _disable_unused_plugins(words: set[str]) -> list[str]:
    """Return options that disable the plugins which ship with a library not among `words`. They are slow to load."""
    options = []
    for entry in entry_points(group="pytest11"):
        library = entry.dist.name.lower() if entry.dist else "pytest"
        if "pytest" not in library and not words.issuperset(re.findall("[a-z]+", library)):
            options += ["-p", f"no:{entry.name}"]
    return options


def _is_preloaded_module_shadowed() -> bool:
    roots = os.environ["PYTHONPATH"].split(os.pathsep)[1:]
    return any(name.removesuffix(".py") in sys.modules for root in roots for name in os.listdir(root))


def _run_suite(command: str | None, pytest_arguments: list[str], output_path: str) -> dict[str, Any]:
    report_path = os.environ["JUNIT"]
    with suppress(FileNotFoundError):
        os.unlink(report_path)
    if not (pid := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(output_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            os.dup2(1, 2)
            _execute_tests(command, [f"--junitxml={report_path}", *pytest_arguments])
        finally:
            os._exit(1)
    exit_code, report = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), ""
    with suppress(OSError), open(report_path, encoding="utf-8", errors="replace") as report_file:
        report = report_file.read(_MAX_REPORT_BYTES)
    with open(output_path, "rb") as output:
        output.seek(max(0, os.path.getsize(output_path) - _OUTPUT_TAIL_BYTES))
        return {"exit_code": exit_code, "report": report, "output": output.read().decode(errors="replace")}


def _execute_tests(command: str | None, pytest_arguments: list[str]) -> None:
    """Run the tests in this process, and never return. A fork of a preloaded pytest saves its start-up time."""
    if command is not None:
        if _ENDS_IN_PYTEST.search(command):  # its own -x or --junitxml would override PYTEST_ADDOPTS
            command += ' --maxfail=0 --junitxml="$JUNIT"'
        os.execvpe("bash", ["bash", "-c", command], {**os.environ, "PYTEST_ADDOPTS": shlex.join(pytest_arguments)})
    arguments = ["-q", "--tb=short", "--rootdir=.", *pytest_arguments]
    if "pytest" not in sys.modules or _is_preloaded_module_shadowed():
        os.execv(sys.executable, [sys.executable, "-m", "pytest", *arguments])
    sys.argv = ["pytest", *arguments]
    exit_code = sys.modules["pytest"].main(arguments)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)
