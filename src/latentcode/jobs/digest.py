"""Content digests, used for cache keys, checksums, model identities and seeds."""

import hashlib
import json
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 hex digest of `parts`, each of which is bytes or JSON-serializable.

    Saved probes and vectors contain these digests, so the encoding must never change.
    """
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        digest.update(len(data).to_bytes(8, "big") + data)
    return digest.hexdigest()


@cache
def compute_software_digest(*libraries: str) -> str:
    """Return a digest of this package's source, the Python version and the versions of `libraries`.

    Any upgrade changes it, so use it only in the cache keys of results that are cheap to recompute.
    """
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_digest(sys.version, *map(version, libraries), *(file.read_bytes() for file in sources))
