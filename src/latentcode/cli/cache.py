"""`cache info` and `cache clear`."""

import shutil
from typing import TYPE_CHECKING, Annotated

from typer import Option

from latentcode.cli import options
from latentcode.cli.output import emit_rows, print_status, print_table
from latentcode.errors import InputError
from latentcode.settings import get_finetuned_directory

if TYPE_CHECKING:
    from latentcode.jobs.cache import DiskCache
    from latentcode.jobs.weight_cache import WeightCache


def show_cache_info(as_json: options.AsJson = False) -> None:
    """Show the location and size of each cache."""
    caches = _open_caches()
    rows = [
        {
            "store": name,
            "entries": len(cache),
            "bytes": cache.get_size_bytes(),
            "cap": cache.max_bytes,
            "path": str(cache.path),
        }
        for name, cache in caches.items()
    ]
    emit_rows(rows, None, as_json)
    if not as_json:
        print_table({**row, "bytes": f"{row['bytes']:,}", "cap": f"{row['cap']:,}"} for row in rows)


def clear_cache(
    only: Annotated[str | None, Option(metavar="STORE", help="activations, references, results or weights.")] = None,
) -> None:
    """Delete cached activations, samples, verdicts, int8 weights and fine-tuned models. Downloads stay."""
    all_caches = _open_caches()
    if only not in (None, *all_caches):
        raise InputError(f"There is no store '{only}'. Choose from: {', '.join(all_caches)}.")
    caches = [cache for name, cache in all_caches.items() if only in (None, name)]
    freed_bytes = sum(cache.get_size_bytes() for cache in caches)
    for cache in caches:
        cache.clear()
    if only is None and (directory := get_finetuned_directory()).exists():
        freed_bytes += sum(file.stat().st_size for file in directory.rglob("*"))
        shutil.rmtree(directory)
    print_status(f"Freed {freed_bytes / 1e6:,.1f} MB.")


def _open_caches() -> dict[str, DiskCache | WeightCache]:
    from latentcode.jobs.cache import CACHE_NAMES, DiskCache
    from latentcode.jobs.weight_cache import WeightCache

    return {name: DiskCache(name) for name in CACHE_NAMES} | {"weights": WeightCache()}
