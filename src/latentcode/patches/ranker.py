"""Order one task's patches, best first."""

from collections.abc import Sequence
from dataclasses import replace

from latentcode.data.io import PathLike
from latentcode.errors import InputError
from latentcode.languages import PYTHON
from latentcode.patches.candidates import Patch, Revision, compute_changes, load_candidate
from latentcode.patches.changes import Changes
from latentcode.patches.diff import SYMLINK_MODE, PatchError, parse_diff
from latentcode.patches.excerpts import Excerpt, build_excerpt, list_file_diffs
from latentcode.patches.execution import run_patch_tests
from latentcode.patches.layout import Layout, Role
from latentcode.patches.matrix import summarize_tests
from latentcode.patches.repository import Repository, Tree
from latentcode.patches.results import PatchFailure, PatchRanking, RankedPatch
from latentcode.patches.scoring import combine_signals, compute_probe_scores, compute_signals
from latentcode.ranking.ranker import Ranker
from latentcode.sandbox.pool import Sandbox


def rank_patches(
    task: str,
    patches: Sequence[Patch | PathLike],
    *,
    ranker: Ranker | None,
    repo: PathLike | None = None,
    base: str | None = None,
    sandbox: Sandbox | None = None,
    test_command: str | None = None,
) -> PatchRanking:
    """Return `patches` best first, with the evidence. The repository is only read.

    Args:
        task: The text of the issue that the patches address.
        patches: Diffs, paths of patch files and, with `repo`, branches, commits or working trees.
        ranker: Its probe scores each change. With None, no model is used.
        repo: The repository or directory that the patches change. Without it, they are not applied.
        base: The revision that they change. By default HEAD.
        sandbox: Run the base's tests and the patches' new tests in it. Without it, no code is run.
        test_command: A shell command that replaces pytest.

    Raises:
        InputError: `task` is blank, a candidate or `base` does not exist, an argument needs `repo` or `sandbox`, or
            the repository's tests cannot run.
    """
    if not task.strip():
        raise InputError("task must hold the issue's text: patches are scored against it.")
    if repo is None and (sandbox or base):
        raise InputError("Running tests and choosing a base need the repository. Add --repo.")
    if test_command is not None and not (sandbox and test_command.strip()):
        raise InputError(f"test_command must be a shell command and needs --run, got {test_command!r}.")
    tree = None if repo is None else Repository(repo).load_base(base)
    layout, results, excerpts, applied = Layout(tree, test_command), [], dict[int, Excerpt](), dict[int, Changes]()
    for index, source in enumerate(patches):
        candidate = load_candidate(source, tree)
        result = RankedPatch(candidate.name, index, candidate.row if isinstance(candidate, Patch) else {})
        result, excerpt, changes = _inspect_candidate(result, candidate, tree, layout, task)
        results.append(result)
        if excerpt:
            excerpts[index] = excerpt
        if changes:
            applied[index] = changes
    # Tests run first, so that unusable ones are reported before the model loads.
    tests = None
    if sandbox and tree and applied:
        tests = run_patch_tests(tree, applied, layout, task, sandbox, test_command)
        for index in applied:
            results[index] = replace(results[index], tests=(summary := summarize_tests(tests, index)))
            if summary.fixed_count and results[index].failure is PatchFailure.NO_SOURCE_CHANGE:  # such as a new asset
                results[index] = replace(results[index], failure=None)
    readable = list(excerpts.values())
    probe_scores = compute_probe_scores(ranker, task, readable) if ranker and readable else [None] * len(readable)
    signals = compute_signals(readable, probe_scores)
    for index, values, combined_score in zip(excerpts, signals, combine_signals(signals), strict=True):
        results[index] = replace(results[index], signals=values, combined_score=combined_score)
    return PatchRanking(_assign_ranks(results), tests)


def _inspect_candidate(
    result: RankedPatch, candidate: Patch | Revision, base: Tree | None, layout: Layout, task: str
) -> tuple[RankedPatch, Excerpt | None, Changes]:
    """Return `result` with its excerpt or failure, the excerpt if it can be scored, and the changes to `base`."""
    changes: Changes = {}
    if isinstance(candidate, Patch) and not candidate.diff.strip():
        return replace(result, failure=PatchFailure.EMPTY), None, changes
    try:
        if base is None:
            assert isinstance(candidate, Patch)
            diffs = parse_diff(candidate.diff)
        elif changes := compute_changes(candidate, base):
            diffs = list_file_diffs(base, changes, layout)
        else:
            return replace(result, failure=PatchFailure.EMPTY, detail="it equals the base"), None, changes
    except PatchError as error:
        return replace(result, failure=PatchFailure.DOES_NOT_APPLY, detail=str(error)), None, changes
    excerpt = build_excerpt(diffs, layout, task)
    result = replace(result, paths=excerpt.paths, excerpt=excerpt.text, is_truncated=excerpt.is_truncated)
    if base and (syntax_error := _find_syntax_error(base, changes, excerpt.paths)):
        return replace(result, failure=PatchFailure.SYNTAX_ERROR, detail=syntax_error), None, changes
    if excerpt.paths:
        return result, excerpt, changes
    # A change to a binary or generated file, a mode or a name has no text to read, yet it may be the fix.
    existing_paths = changes.keys() & (base.entries if base else ())
    if not {Role.SOURCE, Role.GENERATED}.isdisjoint(map(layout.get_role, existing_paths)):
        return result, None, changes
    return replace(result, failure=PatchFailure.NO_SOURCE_CHANGE), None, changes


def _find_syntax_error(base: Tree, changes: Changes, paths: Sequence[str]) -> str | None:
    """Return the first syntax error that `changes` introduce into the Python files among `paths`."""
    for path in paths:
        if path.endswith(".py") and (new := changes[path]) and new.mode != SYMLINK_MODE:
            error = PYTHON.check_syntax(new.text.removeprefix("\ufeff"))
            if error and not ((old := base.read_file(path)) and PYTHON.check_syntax(old.text.removeprefix("\ufeff"))):
                return f"{path}: {error}"
    return None


def _assign_ranks(results: list[RankedPatch]) -> list[RankedPatch]:
    if all(result.failure not in (None, PatchFailure.NO_SOURCE_CHANGE) for result in results):
        return results
    ordered = sorted(results, key=lambda result: (result.tier, not result.signals, -result.combined_score))
    return [replace(result, rank=rank) for rank, result in enumerate(ordered, start=1)]
