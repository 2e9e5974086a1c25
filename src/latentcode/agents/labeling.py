"""`agent label`: run a task's tests once on each distinct snapshot of its runs."""

import logging
import shlex
import subprocess
import xml.etree.ElementTree as xml
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from latentcode.agents.snapshots import SnapshotStore
from latentcode.agents.trajectories import AgentRun, Labels, PassedByTest
from latentcode.data.io import PathLike, read_rows, validate_row
from latentcode.errors import InputError, LatentcodeError, require_extra
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.runner import Job
from latentcode.sandbox.junit import parse_junit
from latentcode.sandbox.pool import Sandbox
from latentcode.sandbox.shell import SandboxShell

log = logging.getLogger(__name__)
_SYNTAX_CHECK_SCRIPT = "import ast, sys; [ast.parse(open(name, 'rb').read()) for name in sys.argv[1:]]"
_Snapshot = tuple[AgentRun, str]  # a run, and a diff from its initial workspace


class Repository(BaseModel):
    """The settings for testing one task's snapshots."""

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="forbid")

    task_id: str
    workspace: Path | None = None  # the initial directory; it is tested in the sandbox
    environment: dict[str, Any] = {}  # otherwise, mini-swe-agent settings; by default, the run's Docker image
    test_command: str = 'python -m pytest -q --continue-on-collection-errors --junitxml="$JUNIT"'
    test_files: dict[str, str] = {}  # by path; they overwrite the agent's files
    required_tests: list[str] = []  # by default, every test
    repo: str | None = None  # read the command's output with SWE-bench's parser for this repository
    timeout: int = 300


def load_repositories(path: PathLike) -> dict[str, Repository]:
    """Return the rows of `path` by task id. Raises `InputError` for an invalid row or a missing `swebench` package."""
    repositories = [validate_row(Repository, row, location) for location, row in read_rows(path)]
    for repo in repositories:
        repo.workspace = repo.workspace and Path(path).parent / repo.workspace
        if repo.repo and not find_spec("swebench"):
            raise InputError(f"{path}: task '{repo.task_id}' names a SWE-bench 'repo'. Run: pip install swebench")
    return {repo.task_id: repo for repo in repositories}


def label_runs(runs: Sequence[AgentRun], repositories: Mapping[str, Repository], sandbox: Sandbox) -> list[AgentRun]:
    """Return `runs` with step labels, testing each snapshot as its task's entry in `repositories` specifies.

    Workspaces are tested in `sandbox`. Runs without snapshots, and snapshots that cannot be tested, get no labels.

    Raises:
        InputError: A task is not in `repositories`, its workspace has changed, or its container does not start.
    """
    recorded = [run for run in runs if run.recorded]
    if unknown := [run.task_id for run in recorded if run.task_id not in repositories]:
        raise InputError(f"Task '{unknown[0]}' has no test settings. Add a row for it to the --tasks file.")

    @cache
    def compute_task_digest(task_id: str) -> str:
        root = repositories[task_id].workspace
        paths = root.rglob("*") if root else ()
        files = sorted(path for path in paths if path.is_file() and ".git" not in path.parts)
        contents = (part for path in files for part in (str(path), path.read_bytes()))
        return compute_digest(repositories[task_id].model_dump_json(), bool(root) and sandbox.identity, *contents)

    def compute_key(snapshot: _Snapshot) -> str:
        run, diff = snapshot
        return compute_digest("tests", compute_task_digest(run.task_id), run.image, run.start_tree, diff)

    def test_snapshots(pending: list[_Snapshot]) -> Iterator[tuple[int, Any]]:
        def test_group(indexes: list[int]) -> Iterator[tuple[int, Any]]:
            run, _ = pending[indexes[0]]
            with _open_workspace(run, repository := repositories[run.task_id], sandbox) as snapshots:
                yield from ((index, _test_snapshot(snapshots, pending[index][1], repository)) for index in indexes)

        sandboxed, containerized = (defaultdict[tuple[str | None, ...], list[int]](list) for _ in range(2))
        for index, (run, _) in enumerate(pending):
            groups = sandboxed if repositories[run.task_id].workspace else containerized
            groups[run.task_id, run.image, run.start_tree].append(index)
        for _, results in sandbox.map(lambda group: list(test_group(group)), list(sandboxed.values())):
            yield from results
        for group in containerized.values():  # serially, as each container may use much of the machine
            yield from test_group(group)

    requested = [(run, diff) for run in recorded for diff in _list_diffs(run)]
    job = Job[_Snapshot, Any]("Testing", compute_key, test_snapshots, should_cache=lambda out: bool(out and out[1]))
    outputs = iter(job.run(requested))
    return [_apply_labels(run, outputs, repositories[run.task_id]) if run.recorded else run for run in runs]


def _list_diffs(run: AgentRun) -> Iterator[str]:
    """Yield the empty diff of the start, then the diff after each step. A step without one changed nothing."""
    return accumulate((step.diff for step in run.steps), lambda last, diff: last if diff is None else diff, initial="")


def _apply_labels(run: AgentRun, all_outputs: Iterator[Any], repository: Repository) -> AgentRun:
    """Return `run` with labels from its results, which are the next ones of `all_outputs`."""
    outputs = list(islice(all_outputs, len(run.steps) + 1))
    if not (outputs[0] and outputs[0][1]):
        log.warning("No test of %s runs at the start, so its run is not labeled. Check 'test_command'.", run.task_id)
        return run
    start, *after = (
        output and Labels.from_results(output[0], output[1], outputs[0][1], repository.required_tests)
        for output in outputs
    )
    steps = [step.model_copy(update={"labels": labels}) for step, labels in zip(run.steps, after, strict=True)]
    final = [start, *after][-1]
    resolved = final.correct if run.resolved is None and final else run.resolved
    return run.model_copy(update={"steps": steps, "start_labels": start, "resolved": resolved})


@contextmanager
def _open_workspace(run: AgentRun, repository: Repository, sandbox: Sandbox) -> Iterator[SnapshotStore]:
    environment = None
    if repository.workspace:
        shell: Any = SandboxShell(sandbox, repository.workspace, repository.timeout).run_command
    else:
        # A run file is untrusted, so only its image and working directory are used.
        settings = {"environment_class": "docker", "image": run.image, "cwd": run.cwd, **repository.environment}
        image = settings["image"]
        if not image or image.startswith("-") or "local" in settings["environment_class"].lower():
            raise InputError(f"Task '{run.task_id}' has no isolated test environment. Set 'workspace' or an image.")
        require_extra("agents", "Testing in a container", "minisweagent")
        from latentcode.agents.recording import create_shell, get_environment

        try:
            shell = create_shell(environment := get_environment({"timeout": repository.timeout, **settings}))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            message = f"The container of '{run.task_id}' did not start ({error}). Check its engine and image."
            raise InputError(message) from None
    try:
        snapshots = SnapshotStore(shell)
        if run.start_tree not in (None, snapshots.start_tree):
            raise InputError(f"The workspace of '{run.task_id}' has changed since its run began. Give a clean copy.")
        yield snapshots
    finally:
        getattr(environment, "cleanup", lambda: None)()


def _test_snapshot(snapshots: SnapshotStore, diff: str, repository: Repository) -> tuple[bool, PassedByTest] | None:
    try:
        changed = " ".join(shlex.quote(name) for name in snapshots.restore_snapshot(diff) if name.endswith(".py"))
    except LatentcodeError as error:
        log.warning("A snapshot of %s does not apply, and is not labeled. %s", repository.task_id, error)
        return None
    syntax_check = f"python -I -c {shlex.quote(_SYNTAX_CHECK_SCRIPT)} {changed} 2>/dev/null; echo $?"
    parses = snapshots.run_commands(":", syntax_check).strip() == "0"
    for path, text in repository.test_files.items():
        snapshots.write_file(shlex.quote(path), text)
    setup, junit = "export PYTHONDONTWRITEBYTECODE=1", f"{snapshots.directory}/junit.xml"
    if repository.repo:
        _, output = snapshots.shell(f"{setup}; ({repository.test_command}) 2>&1")
        return parses, _parse_swebench_log(output, repository.repo)
    with suppress(LatentcodeError, xml.ParseError):  # after a hang or crash there are no results, so every test fails
        command = f"{setup} JUNIT={junit}; rm -f {junit}; ({repository.test_command}) >/dev/null 2>&1; true"
        return parses, parse_junit(snapshots.run_commands(command, f"cat {junit}"))
    return parses, {}


def _parse_swebench_log(output: str, repo: str) -> PassedByTest:
    from swebench.harness.log_parsers import MAP_REPO_TO_PARSER

    if repo not in MAP_REPO_TO_PARSER:
        raise InputError(f"SWE-bench has no parser for '{repo}'. Correct 'repo', or write JUnit XML and omit it.")
    statuses = MAP_REPO_TO_PARSER[repo](output, None)
    return {name: status in ("PASSED", "XFAIL") for name, status in statuses.items() if status != "SKIPPED"}
