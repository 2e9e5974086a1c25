"""Candidate patches: diffs in memory, patch files, branches and working trees."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentcode.data.input_file import STANDARD_INPUT, InputFile
from latentcode.data.io import PathLike
from latentcode.errors import InputError
from latentcode.patches.changes import Changes, apply_diffs, rebase_tree
from latentcode.patches.diff import parse_diff
from latentcode.patches.repository import Repository, Tree

MAX_PATCH_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Patch:
    """A candidate given as text: a unified diff, or a reply that contains one. `row` holds fields for the output."""

    name: str
    diff: str
    row: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Revision:
    """A candidate given as a branch, a commit or a working tree. Its changes are those from `fork` to `tip`."""

    name: str
    fork: Tree
    tip: Tree


def load_candidate(source: Patch | PathLike, base: Tree | None) -> Patch | Revision:
    """Return `source` as a file, else as a revision of the repository of `base`, else as a directory.

    Raises `InputError` if it is none of them, or if it is not a file and `base` is None.
    """
    if isinstance(source, Patch):
        return source
    name = os.fspath(source)
    if name == STANDARD_INPUT or (os.path.exists(name) and not os.path.isdir(name)):
        with InputFile(name, MAX_PATCH_BYTES) as file:
            file.stream.seek(0)
            data = file.stream.read()
        # A diff holds its files' bytes, in whatever encoding they have.
        return Patch(name, data.decode(errors="surrogateescape"), {"path": name})
    if base is None:
        raise InputError(f"{name}: no such patch file. For a branch or a working tree, add --repo.")
    repository = base.repository
    commit = repository.resolve_commit(name)
    # A worktree is often named after its branch, and may have uncommitted changes too.
    if Path(name, ".git").exists() or (os.path.isdir(name) and not commit):
        return _load_working_tree(name, base)
    if not commit:
        raise InputError(f"{name}: no such file, directory or revision of {repository.root}. Check the name.")
    return Revision(name, _load_fork(base, commit, repository), Tree(repository, commit))


def compute_changes(candidate: Patch | Revision, base: Tree) -> Changes:
    """Return the files that `candidate` changes in `base`. Raises `PatchError` if it does not apply."""
    if isinstance(candidate, Revision):
        return rebase_tree(base, candidate.fork, candidate.tip)
    return apply_diffs(base, parse_diff(candidate.diff))


def _load_working_tree(name: str, base: Tree) -> Revision:
    worktree = Repository(name)
    tip, head = Tree(worktree, None), worktree.resolve_commit("HEAD")
    if worktree.root != Path(name).resolve() or (base.entries and base.entries.keys().isdisjoint(tip.entries)):
        raise InputError(f"{name} is not the root of a copy of {base.repository.root}. Name its root, or patch files.")
    return Revision(name, _load_fork(base, head, worktree) if head else base, tip)


def _load_fork(base: Tree, tip_commit: str, tip_repository: Repository) -> Tree:
    """Return the tree where `tip_commit` left the history of `base`, or `base` if they share no history."""
    for repository in (base.repository, tip_repository):  # a clone may lack the other's latest commits
        if base.commit and (commit := repository.find_merge_base(base.commit, tip_commit)):
            return base if commit == base.commit else Tree(repository, commit)
    return base
