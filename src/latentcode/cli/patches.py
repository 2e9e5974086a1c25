"""`rank` for patches, branches, working trees and SWE-bench predictions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import latentcode
from latentcode.cli.output import emit_rows, escape_control_characters, print_listing, print_status, print_table
from latentcode.cli.output_checks import check_output
from latentcode.errors import InputError, LatentcodeError

if TYPE_CHECKING:
    from latentcode import Patch, PatchRanking, Ranker, Sandbox

Repo = Annotated[
    Path | None, Option(metavar="DIRECTORY", help="Rank patches, branches or worktrees of this repository.")
]
Base = Annotated[str | None, Option(metavar="REVISION", help="With --repo: what the patches change. Default: HEAD.")]
TestCommand = Annotated[
    str | None, Option(metavar="COMMAND", help="With --repo and --run: the repository's tests. Default: pytest.")
]
_PATCH_SUFFIXES = {".patch", ".diff"}


@dataclass(frozen=True)
class PatchOptions:
    """The options of `rank` that only patches take."""

    repo: Path | None = None
    base: str | None = None
    test_command: str | None = None


@dataclass(frozen=True)
class _Group:
    """The candidates of one task, by their index in the input."""

    task: str
    base: str | None
    sources: dict[int, Patch | Path]


def is_patch_ranking(candidates: Sequence[Path], patch_options: PatchOptions) -> bool:
    """Return whether `candidates` are patches, as `patch_options`, a file extension or a prediction file shows."""
    paths = _expand_directories(candidates)
    if patch_options != PatchOptions() or any(path.suffix.lower() in _PATCH_SUFFIXES for path in paths):
        return True
    if not (candidates and _has_row_suffix(candidates[0])):
        return False
    from latentcode.patches.predictions import is_prediction_file

    return is_prediction_file(candidates[0])


def reject_program_options(**values: object) -> None:
    """Raise `InputError` if any of `values`, which are options of `rank` that only programs take, is set."""
    if names := [name for name, value in values.items() if value is not None and value is not False]:
        option = f"--{names[0].replace('_', '-')}"
        raise InputError(f"{option} is for programs, not patches. Omit it; --run and --test-command test patches.")


def rank_patch_candidates(
    candidates: Sequence[Path],
    task: str | Path | None,
    issue_paths: Sequence[str],
    patch_options: PatchOptions,
    *,
    load_ranker: Callable[[], Ranker],
    sandbox: Sandbox | None,
    model_files: Sequence[Path | None],
    output: Path | None,
    html: Path | None,
    explain: bool,
    as_json: bool,
) -> None:
    """Rank `candidates` against `task` (text or a file) or the issues in `issue_paths`, and print the result.

    Tests run in any `sandbox`. Raises `InputError` for unusable input, and `LatentcodeError` if a task has no winner.
    """
    from latentcode.data.io import read_text
    from latentcode.jobs.progress import track_progress
    from latentcode.patches.report import build_patch_report

    repo, test_command = patch_options.repo, patch_options.test_command
    if sandbox and repo is None:
        raise InputError("--run tests patches on copies of their repository. Add --repo.")
    if not (paths := _expand_directories(candidates)):
        raise InputError("Name the patch files, branches or working trees to rank.")
    inputs = [*(path for path in paths if not path.is_dir()), *issue_paths, task if isinstance(task, Path) else None]
    check_output(output, *inputs, *model_files, allow_tables=True)
    check_output(html, *inputs, *model_files)
    text = read_text(task) if isinstance(task, Path) else task
    groups = _group_candidates(paths, text, issue_paths, patch_options)
    ranker, rankings = load_ranker(), {}
    rows: dict[Any, Any] = {}
    progress = track_progress("Ranking issues" if len(groups) > 1 else None, len(groups))
    with sandbox or nullcontext(), progress as advance:
        for task_id, group in groups.items():
            sources = list(group.sources.values())
            rankings[task_id] = latentcode.rank_patches(
                group.task,
                sources,
                ranker=ranker,
                repo=repo,
                base=group.base,
                sandbox=sandbox,
                test_command=test_command,
            )
            rows.update(zip(group.sources, rankings[task_id].to_rows(), strict=True))
            advance()
    emit_rows([rows[index] for index in sorted(rows)], output, as_json)
    if html:
        build_patch_report(rankings).write_html(html)
        print_status(f"Wrote {html}.")
    if not as_json:
        _print_rankings(rankings, explain)
    if unranked := [(task_id, ranking) for task_id, ranking in rankings.items() if not ranking.patches[0].rank]:
        task_id, first = unranked[0][0], unranked[0][1].patches[0]
        scope = f" for '{task_id}'" * bool(task_id) + f" and {len(unranked) - 1:,} more issues" * (len(unranked) > 1)
        raise LatentcodeError(
            f"No patch is usable, so there is no rank 1{scope} ({first.name}: {first.reason}). "
            "Check the patches, --repo and --base."
        )


def _has_row_suffix(path: Path) -> bool:
    from latentcode.data.input_file import has_rows_extension

    return has_rows_extension(path) or path.suffix == ".pred"  # SWE-agent's name for one prediction


def _expand_directories(candidates: Sequence[Path]) -> list[Path]:
    """Replace each directory that contains only patch files with those files."""
    paths = []
    for path in candidates:
        children = sorted(path.glob("[!.]*")) if path.is_dir() and not (path / ".git").exists() else []
        paths += children if children and all(child.suffix.lower() in _PATCH_SUFFIXES for child in children) else [path]
    return paths


def _group_candidates(
    paths: Sequence[Path], task: str | None, issue_paths: Sequence[str], patch_options: PatchOptions
) -> dict[str, _Group]:
    from latentcode.patches.predictions import load_issues, load_predictions

    if bool(task) == bool(issue_paths):
        raise InputError("Give the issue with --task or --spec or, for prediction files, the issues with --tasks FILE.")
    sources: list[Patch | Path] = []
    for path in paths:
        sources += load_predictions(path) if _has_row_suffix(path) else [path]
    task_ids = ["" if isinstance(source, Path) else str(source.row["instance_id"]) for source in sources]
    if task:
        if (issue_count := len(set(task_ids) - {""})) > 1:
            raise InputError(f"The predictions are for {issue_count:,} issues. Give their texts with --tasks FILE.")
        return {max(task_ids): _Group(task, patch_options.base, dict(enumerate(sources)))}
    issues, groups = load_issues(issue_paths), dict[str, _Group]()
    for index, (task_id, source) in enumerate(zip(task_ids, sources, strict=True)):
        if isinstance(source, Path):
            raise InputError(f"{source} is not a prediction file. Give its issue with --task or --spec, not --tasks.")
        if not (issue := issues.get(task_id)):
            raise InputError(f"instance_id '{task_id}' is not in {', '.join(issue_paths)}. Add its issue with --tasks.")
        base = patch_options.base or (issue.base_commit if patch_options.repo else None)
        groups.setdefault(task_id, _Group(issue.problem_statement, base, {})).sources[index] = source
    return groups


def _print_rankings(rankings: Mapping[str, PatchRanking], explain: bool) -> None:
    from latentcode.patches.report import build_excerpt_listings, build_matrix_rows, build_summary_rows, list_findings

    print_table({"issue": key, **row} for key, ranking in rankings.items() for row in build_summary_rows(ranking))
    for task_id, ranking in rankings.items():
        if matrix_rows := build_matrix_rows(ranking):
            print_table(matrix_rows, f"\nTests against patches, by rank{f' ({task_id})' if task_id else ''}")
        for listing in build_excerpt_listings(ranking) if explain else ():
            print_listing(listing)
    print(escape_control_characters("\n".join(["", *list_findings(rankings)])))
