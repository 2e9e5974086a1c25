"""Locate a model's files, and identify them by their digests."""

import hashlib
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from latentcode.errors import InputError
from latentcode.jobs.cache import DiskCache
from latentcode.jobs.digest import compute_digest
from latentcode.settings import DEFAULT_MODEL, DEFAULT_REVISION

# Only safetensors weights are fetched or read: the older formats are pickles.
_FILE_PATTERNS = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
_IGNORED_PATTERNS = ["*/*", "consolidated*"]
_CACHE_VERSION = 2  # increment when a fix changes what the same files compute, to invalidate cached results
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """The files of a model on disk."""

    name: str
    directory: Path
    revision: str | None  # the hub commit; None for a local directory

    @classmethod
    def resolve(cls, name: str, revision: str | None = None) -> "Checkpoint":
        """Return the checkpoint of the directory or hub model `name`, downloading `revision` unless it is cached.

        Raises:
            InputError: The download fails, or required files are missing.
        """
        directory = Path(name).expanduser()
        is_local = directory.is_dir()
        directory = directory if is_local else _fetch_snapshot(name, revision)
        if not _is_complete(directory):
            raise InputError(
                f"{name} lacks config.json, a tokenizer or safetensors weights. "
                "Name a transformers model and its tokenizer, as `save_pretrained` writes them."
            )
        return cls(str(directory.resolve()), directory, None) if is_local else cls(name, directory, directory.name)

    @property
    def short_name(self) -> str:
        """The name in result rows: the hub name, or the directory's name without its path, as rows get shared."""
        return self.name if self.revision else self.directory.resolve().name

    @cached_property
    def weights_digest(self) -> str:
        return compute_digest(*map(_compute_file_digest, sorted(self.directory.glob("*.safetensors"))))

    @cached_property
    def identity(self) -> str:
        """A digest of the weights, the configuration, the tokenizer and the chat template."""
        other_files = sorted(file for pattern in ("*.json", "*.jinja") for file in self.directory.glob(pattern))
        return compute_digest(_CACHE_VERSION, self.weights_digest, *map(_compute_file_digest, other_files))


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or its type's name if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _is_complete(directory: Path) -> bool:
    weights = sorted(file.stem for file in directory.glob("*.safetensors"))
    shards = [name for name in weights if "-of-" in name]
    has_all_shards = not shards or len(shards) >= int(shards[0].rpartition("-of-")[2])
    has_tokenizer = any((directory / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    return (directory / "config.json").exists() and bool(weights) and has_all_shards and has_tokenizer


def _fetch_snapshot(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def fetch_snapshot(local_only: bool) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision or (DEFAULT_REVISION if name == DEFAULT_MODEL else None),
                allow_patterns=_FILE_PATTERNS,
                ignore_patterns=_IGNORED_PATTERNS,
                local_files_only=local_only,
            )
        )

    try:
        if _is_complete(directory := fetch_snapshot(local_only=True)):
            return directory
    except (OSError, ValueError):
        pass
    log.info("Downloading %s from huggingface.co. This happens once.", name)
    try:
        return fetch_snapshot(local_only=False)
    except Exception as error:  # the hub client's errors share no narrower base
        cause = summarize_error(error)
        if revision is None and (snapshot := _find_cached_snapshot(name)):
            log.warning("%s could not be downloaded (%s). Using its cached revision %s.", name, cause, snapshot.name)
            return snapshot
        raise InputError(
            f"The model '{name}' is not a directory and could not be downloaded ({cause}). "
            "Check the name and the network, or give a local copy with --model DIRECTORY."
        ) from error


def _find_cached_snapshot(name: str) -> Path | None:
    """Return the newest complete snapshot of `name` in the hub cache, other than those of other branches or tags.

    A download by commit hash, as for a probe's model, writes no `main` ref, so the hub client cannot find it offline.
    """
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        repositories = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return None
    revisions = [
        revision
        for repository in repositories
        if (repository.repo_type, repository.repo_id) == ("model", name)
        for revision in repository.revisions
        if ("main" in revision.refs or not revision.refs) and _is_complete(revision.snapshot_path)
    ]
    return max(revisions, key=lambda revision: revision.last_modified).snapshot_path if revisions else None


def _compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of `path`, cached until the file changes: hashing 14 GB on every run would be slow."""
    status = path.stat()
    key = compute_digest("file", str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    cache = DiskCache("results")
    if (digest := cache.get(key)) is None:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        cache.put(key, digest)
    return digest.hex()
