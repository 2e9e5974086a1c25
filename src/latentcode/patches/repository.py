"""Read commits and working trees. It uses only git's read-only plumbing, which runs no hook or filter."""

import hashlib
import io
import os
import stat
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from latentcode.data.io import PathLike
from latentcode.errors import InputError, LatentcodeError
from latentcode.patches.diff import EXECUTABLE_MODE, REGULAR_MODE, SUBMODULE_MODE, SYMLINK_MODE

_GIT_COMMAND = ("git", "--no-pager", "-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}")
# A partial clone would otherwise fetch missing objects, with a command from its configuration.
_GIT_ENVIRONMENT = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
_UNTRACKED_DIRECTORIES = {".git", ".hg", ".venv", ".tox", "node_modules", "__pycache__", ".pytest_cache"}


class File(NamedTuple):
    """A file's content (for a symbolic link, its target) and git mode."""

    data: bytes
    mode: int = REGULAR_MODE

    @property
    def text(self) -> str:
        """The content, decoded so that encoding restores any bytes that are not UTF-8."""
        return self.data.decode(errors="surrogateescape")


class Entry(NamedTuple):
    """A file's metadata. `object_id` is empty for a file that is read from disk."""

    mode: int
    size: int
    object_id: str = ""


class Repository:
    """The git working tree that contains `directory`, or else that directory. Raises `InputError` if it is missing."""

    def __init__(self, directory: PathLike) -> None:
        self.root = Path(directory).expanduser().resolve()
        if not self.root.is_dir():
            raise InputError(f"{directory}: no such directory. Give --repo the root of the repository.")
        top_level = self.run_git("rev-parse", "--show-toplevel")
        if top_level is None and (self.root / ".git").exists():
            raise InputError(f"{directory}: git cannot open this repository. Run `git status` in it for the cause.")
        # A project may lie, untracked, inside an unrelated repository.
        self.is_git = bool(top_level and ((self.root / ".git").exists() or self.run_git("ls-files")))
        if top_level and self.is_git:
            self.root = Path(os.fsdecode(top_level.removesuffix(b"\n")))

    def run_git(self, *arguments: str, stdin: bytes = b"") -> bytes | None:
        """Return the output of git with `arguments`, or None if it fails. Raises `LatentcodeError` without git."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        try:
            command = [*_GIT_COMMAND, "-C", str(self.root), *arguments]
            result = subprocess.run(command, input=stdin, capture_output=True, env=environment | _GIT_ENVIRONMENT)
        except FileNotFoundError:
            raise LatentcodeError("Ranking patches with --repo needs git. Install it, or add it to PATH.") from None
        return None if result.returncode else result.stdout

    def resolve_commit(self, revision: str) -> str | None:
        """Return the commit id of `revision`, or None if there is none."""
        output = self.is_git and self.run_git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        return output.decode().strip() if output else None

    def find_merge_base(self, first_commit: str, second_commit: str) -> str | None:
        """Return the best common ancestor of two commit ids, or None if this repository has none."""
        output = self.run_git("merge-base", first_commit, second_commit)
        return output.decode().strip() if output else None

    def load_base(self, revision: str | None) -> Tree:
        """Return the tree of `revision`: by default HEAD or, without commits, the files on disk.

        Raises `InputError` if `revision` is not a commit.
        """
        commit = self.resolve_commit(revision or "HEAD")
        if revision and not commit:
            raise InputError(f"base '{revision}' is not a commit of {self.root}. Fetch it, or correct --base.")
        return Tree(self, commit)


class Tree:
    """The files of `commit` in `repository` or, if `commit` is None, those on disk that git does not ignore."""

    def __init__(self, repository: Repository, commit: str | None) -> None:
        self.repository, self.commit = repository, commit
        self.submodules: set[str] = set()
        self.sparse_paths: set[str] = set()  # tracked, but left out of a sparse checkout
        self.entries = dict(self._list_commit(commit) if commit else self._stat_files(self._list_disk_paths()))
        self._files: dict[str, File] = {}

    @cached_property
    def directories(self) -> set[str]:
        """The paths of all directories that contain a file, at any depth."""
        parents = {path.rpartition("/")[0] for path in self.entries}
        return {str(ancestor) for path in parents for ancestor in PurePosixPath(path, "_").parents} - {"."}

    def read_file(self, path: str) -> File | None:
        """Return the file at `path`, or None if there is none."""
        return self.read_files([path]).get(path)

    def read_files(self, paths: Iterable[str]) -> dict[str, File]:
        """Return those of `paths` that exist, read in one batch. Raises `InputError` if one is unreadable."""
        paths = [path for path in paths if path in self.entries]
        if not self.commit:
            return {path: self._read_from_disk(path, self.entries[path].mode) for path in paths}
        if pending := [path for path in paths if path not in self._files]:
            request = "".join(f"{self.entries[path].object_id}\n" for path in pending).encode()
            stream = io.BytesIO(self.repository.run_git("cat-file", "--batch", stdin=request) or b"")
            for path in pending:
                if stream.readline().split()[1:2] != [b"blob"]:
                    raise InputError(f"{self.repository.root} lacks the content of {path}. Use a full clone.")
                self._files[path] = File(stream.read(self.entries[path].size), self.entries[path].mode)
                stream.read(1)
        return {path: self._files[path] for path in paths}

    def read_build_outputs(self) -> dict[str, File]:
        """Return what a commit needs from disk to be importable: ignored modules in its packages, and submodules."""
        if not self.repository.is_git:
            return {}
        ignored = self._list_git_paths("--others", "--ignored", "--exclude-standard", "--directory")
        modules = (path for path in ignored if path.endswith((".py", ".so")))
        paths = (path for path in modules if f"{os.path.dirname(path)}/__init__.py" in self.entries)
        files = {path: self._read_from_disk(path, entry.mode) for path, entry in self._stat_files(paths)}
        for submodule in sorted(self.submodules):
            directory = self.repository.root / submodule
            if directory.resolve() == directory and (directory / ".git").exists():
                tree = Repository(directory).load_base(None)
                files |= {f"{submodule}/{path}": file for path, file in tree.read_files(tree.entries).items()}
        return files

    def _list_commit(self, commit: str) -> Iterator[tuple[str, Entry]]:
        listing = self.repository.run_git("ls-tree", "-r", "-z", "--long", "--full-tree", commit)
        if listing is None or b" BAD\t" in listing:
            raise InputError(f"{self.repository.root} lacks objects of commit {commit[:12]}. Use a full clone.")
        for record in os.fsdecode(listing).split("\0")[:-1]:
            metadata, _, path = record.partition("\t")
            mode, _, object_id, size = metadata.split()
            if int(mode, 8) == SUBMODULE_MODE:
                self.submodules.add(path)
            else:
                yield path, Entry(int(mode, 8), int(size), object_id)

    def _list_git_paths(self, *options: str) -> list[str]:
        return os.fsdecode(self.repository.run_git("ls-files", "-z", *options) or b"").split("\0")[:-1]

    def _list_disk_paths(self) -> Iterator[str]:
        if self.repository.is_git:
            for record in self._list_git_paths("-t", "--cached", "--others", "--exclude-standard"):
                status, path = record[0], record[2:]
                if status == "S":
                    self.sparse_paths.add(path)
                if status != "?" or _UNTRACKED_DIRECTORIES.isdisjoint(path.split("/")):
                    yield path
            return
        for directory, subdirectories, names in self.repository.root.walk():
            subdirectories[:] = [] if "pyvenv.cfg" in names else sorted(set(subdirectories) - _UNTRACKED_DIRECTORIES)
            prefix = directory.relative_to(self.repository.root).as_posix()
            yield from (f"{prefix}/{name}".removeprefix("./") for name in sorted(set(names) - {".git"}))

    def _stat_files(self, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        has_no_symlink = cache(lambda directory: os.path.realpath(directory) == directory)
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(absolute := f"{self.repository.root}/{path}")
                if not has_no_symlink(os.path.dirname(absolute)):  # it could lead out of the working tree
                    continue
                if stat.S_ISLNK(status.st_mode):
                    yield path, Entry(SYMLINK_MODE, status.st_size)
                elif stat.S_ISREG(status.st_mode):
                    yield path, Entry(EXECUTABLE_MODE if status.st_mode & 0o100 else REGULAR_MODE, status.st_size)

    def _read_from_disk(self, path: str, mode: int) -> File:
        absolute = f"{self.repository.root}/{path}"
        try:
            if mode == SYMLINK_MODE:
                return File(os.fsencode(os.readlink(absolute)), mode)
            with open(absolute, "rb") as file:
                return File(file.read(), mode)
        except OSError as error:
            raise InputError(f"{absolute}: {error.strerror}. Make it readable, or add it to .gitignore.") from None


def compute_object_id(data: bytes, length: int = 40) -> str:
    """Return git's id for a blob of `data`: SHA-256 if ids have a `length` of 64, and otherwise SHA-1."""
    return hashlib.new("sha256" if length == 64 else "sha1", b"blob %d\0%b" % (len(data), data)).hexdigest()
