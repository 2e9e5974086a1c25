"""`agent import`: find trajectories and SWE-bench reports, and join them. No code is executed."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from latentcode.agents.atif import is_atif, join_continuations
from latentcode.agents.formats import is_run, parse_run
from latentcode.agents.trajectories import AgentRun
from latentcode.data.io import PathLike, Row, read_rows
from latentcode.errors import InputError

_SUFFIXES = (".json", ".jsonl", ".traj")
_SUFFIX_PATTERN = re.compile(r"(\.traj)?(\.jsonl?)?(\.gz)?$")
Outcomes = dict[str, bool | None]
_LABELS_SUFFIX = "_labels.json"


@dataclass
class ImportResult:
    """The imported runs, and the problems of files that could not be imported."""

    runs: list[AgentRun] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each names its file
    continuation_paths: set[Path] = field(default_factory=set)  # files that were read as part of another's run
    subagent_paths: set[Path] = field(default_factory=set)  # files that a run names as its subagents' conversations


def import_runs(*paths: PathLike) -> ImportResult:
    """Import the runs in `paths`, files or directories, with outcomes from the SWE-bench reports among them.

    A malformed file is reported in the result's `problems` and skipped. Raises `InputError` if a path does not exist.
    """
    result, run_paths, reports = ImportResult(), list[Path](), dict[Path, Outcomes]()
    for path, name, is_explicit in _find_files(paths):
        try:
            for location, row in _read_run_rows(path):
                if is_run(row):
                    if run := _import_run(row, path, location, result):
                        result.runs.append(run.model_copy(update={"source": run.source or name}))
                        run_paths.append(path)
                elif outcomes := _parse_outcomes(row, path):
                    reports.setdefault(path, {}).update(outcomes)
                elif is_explicit:
                    result.problems.append(f"{location}: this is neither a known run format nor a SWE-bench report.")
        except InputError as error:
            result.problems.append(str(error))
    excluded_paths = result.continuation_paths | (result.subagent_paths - {Path(path).resolve() for path in paths})
    indexes = [index for index, path in enumerate(run_paths) if path.resolve() not in excluded_paths]
    result.runs, result.problems = [result.runs[index] for index in indexes], list(dict.fromkeys(result.problems))
    _assign_outcomes(result, [run_paths[index] for index in indexes], reports)
    return result


def list_input_files(*paths: PathLike) -> list[Path]:
    """Return the files in `paths` that `import_runs` reads, continuations apart."""
    return [path for path, _, _ in _find_files(paths)]


def _read_run_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Yield (location, row) lazily, so that the runs before a malformed line are kept."""
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Save the run again, or remove the file.")
    rows = read_rows(path)
    for location, row in rows:
        is_message = "role" in row  # then the file is one run, as a bare list of messages
        yield location, {"messages": [row, *(message for _, message in rows)]} if is_message else row


def _find_files(paths: Sequence[PathLike]) -> Iterator[tuple[Path, str, bool]]:
    seen = set()
    for root in map(Path, paths):
        if not root.exists():
            raise InputError(f"{root}: no such file or directory. Check the path.")
        for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
            is_match = path == root or path.name.removesuffix(".gz").endswith(_SUFFIXES)
            if is_match and path.is_file() and not path.name.endswith(_LABELS_SUFFIX) and path.resolve() not in seen:
                seen.add(path.resolve())
                yield path, str(path.relative_to(root)) if root.is_dir() else path.name, path == root


def _import_run(row: Row, path: Path, location: str, imported: ImportResult) -> AgentRun | None:
    name = _SUFFIX_PATTERN.sub("", path.name)
    labels_paths = [path.with_name(stem + _LABELS_SUFFIX) for stem in (path.stem, name)]
    labels_path = next(filter(Path.is_file, labels_paths), None)
    if re.fullmatch(r"trajectory(\.cont-\d+)?", name):  # Harbor names the directory, not the file
        trial = next(parent.name for parent in path.resolve().parents if parent.name != "agent")
        name = re.sub(r"__[A-Za-z0-9]{7}$", "", trial)  # trials of one task differ by a random suffix
    try:
        if not is_atif(row):
            return parse_run(row, name, next(read_rows(labels_path))[1] if labels_path else None)
        joined = join_continuations(row, path)
        run = parse_run(joined.row, name)
    except (LookupError, TypeError, AttributeError, ValueError, StopIteration) as error:
        cause = " ".join(str(error).split())[:150]
        imported.problems.append(f"{location}: malformed run ({type(error).__name__}: {cause}). Repair or remove it.")
        return None
    imported.continuation_paths.update(joined.continuation_paths)
    imported.subagent_paths.update(joined.subagent_paths)
    if joined.problem:
        imported.problems.append(joined.problem)
    return run


def _parse_outcomes(row: Row, path: Path) -> Outcomes:
    """Parse a SWE-bench summary or per-task report. A task on which the harness failed has no outcome."""
    if isinstance(row.get("resolved_ids"), list):
        outcome_by_list = {"error_ids": None, "unresolved_ids": False, "empty_patch_ids": False, "resolved_ids": True}
        return {
            str(task): outcome
            for name, outcome in outcome_by_list.items()
            if isinstance(row.get(name), list)
            for task in row[name]
        }
    reports = {path.resolve().parent.name: row} if "resolved" in row else row
    return {
        task: report["resolved"]
        for task, report in reports.items()
        if isinstance(report, dict) and isinstance(report.get("resolved"), bool)
    }


def _assign_outcomes(imported: ImportResult, run_paths: Sequence[Path], reports: dict[Path, Outcomes]) -> None:
    """Set each run's `resolved` from the summary that names its directory, or else from the nearest report."""
    directories = {part for run_path in run_paths for part in run_path.resolve().parts[:-1]}
    report_directories = {
        report: set(report.name.removesuffix(".json").split(".")[1:]) & directories for report in reports
    }
    bound_reports, by_task = [report for report in reports if report_directories[report]], dict[str, list[Path]]()
    for report in reports.keys() - bound_reports:
        for task in reports[report]:
            by_task.setdefault(task, []).append(report)
    for run, run_path in zip(imported.runs, map(Path.resolve, run_paths), strict=True):
        by_proximity: dict[int, set[bool | None]] = {}
        matching_reports = [path for path in bound_reports if report_directories[path] <= set(run_path.parts)]
        for report in matching_reports or by_task.get(run.task_id, []):
            shared_length = len(os.path.commonpath([report.resolve(), run_path]))
            by_proximity.setdefault(shared_length, set()).add(reports[report].get(run.task_id))
        if by_proximity and len(outcomes := by_proximity[max(by_proximity)] - {None}) == 1:
            run.resolved = outcomes.pop()
        elif by_proximity and outcomes:
            imported.problems.append(f"{run.source}: reports disagree on {run.task_id}. Import each run with its own.")
