"""Defaults that several layers share."""

import os
from pathlib import Path

from platformdirs import user_cache_path

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
# The commit that the small probe was fitted on. Every command uses it, so that one download serves them all.
DEFAULT_REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
DEFAULT_EXACT_HEADS, DEFAULT_EXACT_PAIRS = 128, 32  # how much of a head search uses exact ablations
SPLIT_DEVICE = "split"  # as a device: the layers are spread over all visible CUDA GPUs
FASTEST_DTYPE = "fastest"  # as a dtype: int8 where it is fast and accurate, else the device's default
BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"


def get_cache_directory() -> Path:
    """Return `LATENTCODE_CACHE` if it is set, or else the platform's cache directory for latentcode."""
    return Path(os.environ.get("LATENTCODE_CACHE") or user_cache_path("latentcode")).expanduser()


def get_finetuned_directory() -> Path:
    """Return the directory of cached fine-tuned models."""
    return get_cache_directory() / "finetuned"


def count_usable_cores() -> int:
    """Return the number of cores that this process may use, which a Slurm job or a container may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
