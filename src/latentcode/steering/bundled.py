"""The location of the bundled vectors. It is apart from `vectors`, which imports torch."""

from pathlib import Path

from latentcode.data.io import PathLike
from latentcode.settings import BUNDLED_DIRECTORY

BUNDLED_VECTORS = BUNDLED_DIRECTORY / "granite-4.0-350m.vectors"


def resolve_vectors_path(source: PathLike) -> Path:
    """Return the bundled vectors' path if `source` is the string "bundled", and otherwise `source` as a path."""
    return BUNDLED_VECTORS if source == "bundled" else Path(source)
