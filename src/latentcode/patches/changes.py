"""Compute, in memory, the files that a diff, a branch or a working tree changes. Nothing is written to disk."""

import difflib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from latentcode.patches.binary import MAX_FILE_BYTES, apply_binary_patch
from latentcode.patches.diff import REGULAR_MODE, SUBMODULE_MODE, FileDiff, Hunk, PatchError, split_lines
from latentcode.patches.repository import File, Tree, compute_object_id

Changes = dict[str, File | None]  # the new content by path; None for a deleted file


def apply_diffs(base: Tree, diffs: list[FileDiff]) -> Changes:
    """Return the changes that `diffs` make to `base`. Raises `PatchError` if they do not apply."""
    changes: Changes = {}
    base.read_files(diff.old_path for diff in diffs if diff.old_path)

    def get_file(path: str) -> File | None:
        return changes[path] if path in changes else base.read_file(path)

    for diff in diffs:
        for path in filter(None, (diff.old_path, diff.new_path)):
            _check_path(path if diff.is_git else path.lstrip("/"))
        if diff.mode == SUBMODULE_MODE or diff.path in base.submodules:
            continue
        old_path, new_path = _resolve_paths(diff, base, get_file)
        try:
            # The source of a copy is the file before the patch, even if the patch also changes it.
            source = (base.read_file if diff.is_copy else get_file)(old_path) if old_path else None
            if old_path and not source:
                raise PatchError("no such file at the base")
            if new_path and new_path != old_path and get_file(new_path):
                raise PatchError("the file already exists at the base")
            file = _apply_file_diff(source or File(b""), diff)
        except PatchError as error:
            raise PatchError(f"{old_path or new_path}: {error}") from None
        if old_path and not diff.is_copy:
            changes[old_path] = None
        if new_path:
            changes[new_path] = file
    return _validate_changes(base, changes)


def rebase_tree(base: Tree, fork: Tree, tip: Tree) -> Changes:
    """Return the changes from `fork` to `tip`, applied to `base`. Raises `PatchError` for a conflict."""
    changes = dict(_compare_trees(fork, tip))
    old_files, base_files = fork.read_files(changes), base.read_files(changes)
    for path, new in changes.items():
        old, current = old_files.get(path), base_files.get(path)
        if current not in (old, new):
            if not (old and new and current):
                raise PatchError(f"{path}: it conflicts with a later change at the base")
            try:
                text = _apply_hunks(current.text, compute_hunks(old.text, new.text))
            except PatchError:
                raise PatchError(f"{path}: it conflicts with a later change at the base") from None
            changes[path] = File(text.encode(errors="surrogateescape"), new.mode)
    return _validate_changes(base, changes)


def compute_hunks(old_text: str, new_text: str, context: int = 3) -> list[Hunk]:
    """Return the hunks that turn `old_text` into `new_text`, with `context` unchanged lines around each change."""
    old, new, hunks = split_lines(old_text), split_lines(new_text), []
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(context):
        lines = []
        for tag, old_start, old_stop, new_start, new_stop in group:
            lines += [(" " if tag == "equal" else "-") + line for line in old[old_start:old_stop]]
            lines += ["+" + line for line in new[new_start:new_stop] if tag != "equal"]
        hunks.append(Hunk(group[0][1] + 1, "", lines))
    return hunks


def _compare_trees(old: Tree, new: Tree) -> Iterator[tuple[str, File | None]]:
    yield from ((path, None) for path in old.entries if path not in new.entries and path not in new.sparse_paths)
    if new.commit:
        yield from new.read_files(path for path, entry in new.entries.items() if old.entries.get(path) != entry).items()
        return
    for path, entry in new.entries.items():
        old_entry = old.entries.get(path)
        if entry.size > MAX_FILE_BYTES and not old_entry:
            raise PatchError(f"{path}: the file exceeds {MAX_FILE_BYTES // 2**20} MiB")
        file = new.read_files([path])[path]
        if old_entry and old_entry.object_id == compute_object_id(file.data, len(old_entry.object_id)):
            if old_entry.mode != file.mode:
                yield path, file
        elif not ((old_file := old.read_file(path)) and _matches_blob(file, old_file)):
            is_converted = old_file and b"\r\n" not in old_file.data and b"\0" not in file.data
            yield path, File(file.data.replace(b"\r\n", b"\n"), file.mode) if is_converted else file


def _matches_blob(file: File, blob: File) -> bool:
    """Return whether `file` is `blob` after the conversions of a checkout: line endings, or Git LFS."""
    if blob.data.startswith(b"version https://git-lfs."):
        return hashlib.sha256(file.data).hexdigest().encode() in blob.data
    return file.mode == blob.mode and blob.data in (file.data, file.data.replace(b"\r\n", b"\n"))


def _check_path(path: str) -> None:
    if "\0" in path or not {"", ".", "..", ".git"}.isdisjoint(path.lower().split("/")):
        raise PatchError(f"{path}: the path is outside the repository's files")


def _validate_changes(base: Tree, changes: Changes) -> Changes:
    """Return `changes` without unchanged files. Raises `PatchError` if a path cannot exist in the new tree."""
    old_files = base.read_files(changes)
    for path in (path for path, file in changes.items() if file):
        _check_path(path)
        for parent in map(str, PurePosixPath(path).parents):
            if changes.get(parent, parent in base.entries):
                raise PatchError(f"{path}: its parent {parent} is a file or a symbolic link")
        children = (child for child in base.entries if child.startswith(f"{path}/"))
        if path in base.directories and any(changes.get(child, True) for child in children):
            raise PatchError(f"{path}: it is a directory at the base")
    return {path: file for path, file in changes.items() if file != old_files.get(path)}


def _resolve_paths(diff: FileDiff, base: Tree, get_file: Callable[[str], File | None]) -> tuple[str | None, str | None]:
    """Return the old and new path in `base`. A plain diff names one file twice, perhaps under other directories."""
    if diff.is_git:
        return diff.old_path, diff.new_path
    for name in filter(None, (diff.new_path, diff.old_path) if diff.old_path else ()):
        parts = name.split("/")
        for start in range(len(parts) if name.startswith("/") else min(2, len(parts))):
            if get_file(path := "/".join(parts[start:])):
                return path, diff.new_path and path
    if diff.old_path and any(line[0] != "+" for hunk in diff.hunks for line in hunk.lines):
        return diff.path, diff.new_path
    prefix, _, remainder = diff.path.partition("/")
    is_prefixed = prefix not in base.directories and (
        remainder.partition("/")[0] in base.directories or prefix in ("b", "new", "modified", "patched")
    )
    return None, diff.new_path and (remainder if prefix and remainder and is_prefixed else diff.path)


def _apply_file_diff(file: File, diff: FileDiff) -> File | None:
    if diff.binary_lines is None:
        data = _apply_hunks(file.text, diff.hunks).encode(errors="surrogateescape")
        if data and diff.hunks and not diff.new_path:
            raise PatchError("the deleted lines are not the whole file")
    elif not diff.new_path:
        return None
    elif diff.binary_lines:
        if diff.old_path and len(diff.old_object_id) == 40 and compute_object_id(file.data) != diff.old_object_id:
            raise PatchError("the binary file differs from the one that the patch changes")
        data = apply_binary_patch(file.data, diff.binary_lines)
    else:
        raise PatchError("the diff lacks this binary file's content; create it with `git diff --binary`")
    return File(data, diff.mode or file.mode or REGULAR_MODE)


def _apply_hunks(text: str, hunks: list[Hunk]) -> str:
    lines, output, position, offset = split_lines(text), list[str](), 0, 0
    stripped_lines = [line.rstrip() for line in lines]
    for number, hunk in enumerate(hunks, start=1):
        expected = [line[1:] for line in hunk.lines if line[0] != "+"]
        # A hunk without old lines names the line after which it inserts.
        stated = position if hunk.old_start is None else hunk.old_start - bool(expected) + offset
        start = _find_lines(lines, expected, position, stated)
        is_exact = start is not None
        if start is None:
            start = _find_lines(stripped_lines, [line.rstrip() for line in expected], position, stated)
        if start is None:
            location = f" near line {hunk.old_start}" if hunk.old_start else ""
            raise PatchError(f"hunk {number} does not match the file{location}")
        ending = "\r\n" if lines and lines[min(start, len(lines) - 1)].endswith("\r\n") else "\n"
        output += lines[position:start]
        position, offset = start, 0 if hunk.old_start is None else offset + start - stated
        for line in hunk.lines:
            if line[0] == "+":
                if output and not output[-1].endswith("\n"):
                    output[-1] += ending
                output.append(line[1:] if is_exact or line[-1] != "\n" else line[1:].rstrip("\r\n") + ending)
            else:
                output += lines[position : position + (line[0] == " ")]
                position += 1
    return "".join(output + lines[position:])


def _find_lines(lines: list[str], expected: list[str], minimum: int, stated: int) -> int | None:
    """Return the index of `expected` in `lines` that is at least `minimum` and nearest to `stated`, or None."""
    if not expected:
        return max(minimum, min(stated, len(lines)))
    if stated >= minimum and lines[stated : stated + len(expected)] == expected:
        return stated
    starts = (index for index in range(minimum, len(lines)) if lines[index] == expected[0])
    nearest_first = sorted(starts, key=lambda index: abs(index - stated))
    return next((index for index in nearest_first if lines[index : index + len(expected)] == expected), None)
