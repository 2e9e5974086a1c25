"""Build the repositories and patches of patches/*.toml. Run it to label the patches with the hidden tests.

A file is one repository, with a module for each task. A patch replaces the task's `old` text with `new`. It may add
`tests`, remove existing ones by index, and leave a `scratch` script. A test is one expression or line of statements.
"""

import difflib
import json
import random
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

from latentcode import Patch, Sandbox
from latentcode.sandbox.pool import Limits

DIRECTORY = Path(__file__).parent / "patches"
LABELS_PATH = DIRECTORY / "labels.json"
RAISES_HELPER = """
def raises(error_type, function, *arguments):
    try:
        function(*arguments)
    except error_type:
        return True
    return False
"""


@dataclass(frozen=True)
class PatchTask:
    task_id: str
    prompt: str
    files: dict[str, str]  # the repository
    patches: list[Patch]  # in a seeded random order; each name is a key of labels.json
    label_programs: dict[str, str]  # by patch name: the patched module, then the existing and hidden tests


def format_statement(test):
    return test.strip() if "assert " in test else f"assert {test.strip()}"


def format_test_module(module, tests, imports=None):
    header = f"from {module} import *\n" + (f"from {module} import {imports}\n" if imports else "")
    functions = (f"\n\ndef test_{name}():\n    {format_statement(test)}\n" for name, test in tests.items())
    return f"{header}\n{RAISES_HELPER}{''.join(functions)}"


def format_diff(old_files, new_files):
    lines = []
    for path, text in new_files.items():
        old_name = f"a/{path}" if path in old_files else "/dev/null"
        lines += difflib.unified_diff(
            old_files.get(path, "").splitlines(True), text.splitlines(True), old_name, f"b/{path}"
        )
    return "".join(lines)


def load_patch_tasks(split):
    """Yield the tasks whose `split` is "development" or "test"."""
    for path in sorted(DIRECTORY.glob("*.toml")):
        repository = tomllib.loads(path.read_text())
        if repository["split"] != split:
            continue
        package = repository["package"]
        root = f"{repository['directory']}/{package}".lstrip("/")
        files = {f"{root}/__init__.py": "", "pyproject.toml": f'[project]\nname = "{package}"\nversion = "1"\n'}
        for task in repository["task"]:
            name = task["module"]
            files[f"{root}/{name}.py"] = task["code"]
            files[f"tests/test_{name}.py"] = format_test_module(f"{package}.{name}", dict(enumerate(task["tests"])))
        yield from (build_task(task, package, root, files) for task in repository["task"])


def build_task(task, package, root, files):
    name, module = task["module"], f"{package}.{task['module']}"
    assert task["code"].count(task["old"]) == 1, module
    patches, programs = [], {}
    for number, patch in enumerate(task["patch"], start=1):
        code = task["code"].replace(task["old"], patch["new"])
        tests = {index: test for index, test in enumerate(task["tests"]) if index not in patch.get("removes", ())}
        new_tests = {f"issue_{index}": test for index, test in enumerate(patch.get("tests", ()))}
        changed = {f"{root}/{name}.py": code}
        if number % 2 and new_tests:  # agents add tests both to new and to existing files
            changed[f"tests/test_{name}_issue.py"] = format_test_module(module, new_tests, patch.get("imports"))
            new_tests = {}
        imports = patch.get("imports") if new_tests else None
        changed[f"tests/test_{name}.py"] = format_test_module(module, tests | new_tests, imports)
        if "scratch" in patch:
            changed["reproduce.py"] = f"from {module} import *\n\n{patch['scratch']}\n"
        patches.append(Patch(f"{module}/{number}", format_diff(files, changed)))
        checks = map(format_statement, (*task["tests"], *task["hidden"]))
        programs[patches[-1].name] = "\n".join([code, RAISES_HELPER, *checks, "print('passed')"])
    random.Random(module).shuffle(patches)
    return PatchTask(module, task["prompt"], files, patches, programs)


def write_labels():
    labels = {}
    with Sandbox() as sandbox:
        for task in (*load_patch_tasks("development"), *load_patch_tasks("test")):
            for name, program in task.label_programs.items():
                result = sandbox.run_job({"mode": "script", "program": program}, Limits(), stdin=b"")
                labels[name] = result.output.endswith(b"passed\n")
            if len({labels[name] for name in task.label_programs}) < 2:
                sys.exit(f"{task.task_id} needs both a correct and an incorrect patch.")
    LABELS_PATH.write_text(json.dumps(labels, indent=0) + "\n")
    print(f"{sum(labels.values())} of {len(labels)} patches are correct.")


if __name__ == "__main__":
    write_labels()
