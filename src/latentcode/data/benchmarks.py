"""Named benchmarks: bundled, or downloaded once from their publishers at pinned versions."""

import hashlib
import logging
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path

from latentcode.data.io import Row, read_rows, replace_atomically
from latentcode.errors import InputError
from latentcode.settings import BUNDLED_DIRECTORY, get_cache_directory

log = logging.getLogger(__name__)
_GITHUB = "https://raw.githubusercontent.com"
_EVALPLUS_URL = "https://github.com/evalplus"
_HUB_DATASETS_URL = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/") + "/datasets"
_LIVECODEBENCH_URLS = [
    f"{_HUB_DATASETS_URL}/livecodebench/code_generation_lite/resolve/0fe84c3912ea0c4d4a78037083943e8f0c4dd505/test{part}.jsonl"
    for part in ("", 2, 3, 4, 5, 6)
]
SYNTHETIC_TASKS_PATH = BUNDLED_DIRECTORY / "synthetic.toml"
SECURITY_TASKS_DIRECTORY = BUNDLED_DIRECTORY / "security"

BENCHMARK_URLS: dict[str, list[str]] = {
    "humaneval": [f"{_GITHUB}/openai/human-eval/463c980b59e818ace59f6f9803cd92c749ceae61/data/HumanEval.jsonl.gz"],
    "humaneval+": [f"{_EVALPLUS_URL}/humanevalplus_release/releases/download/v0.1.10/HumanEvalPlus.jsonl.gz"],
    "mbpp": [f"{_GITHUB}/google-research/google-research/f82046ba5aabbbb427dbfd38a254d26bff08b533/mbpp/mbpp.jsonl"],
    "mbpp+": [f"{_EVALPLUS_URL}/mbppplus_release/releases/download/v0.2.0/MbppPlus.jsonl.gz"],
    "bigcodebench": [
        f"{_HUB_DATASETS_URL}/bigcode/bigcodebench/resolve/b74c0d0bf70d2c0bc459be537895cca163007f1a"
        "/data/v0.1.4-00000-of-00001.parquet"
    ],
    "livecodebench": _LIVECODEBENCH_URLS,
    "livecodebench-v6-new": _LIVECODEBENCH_URLS[-1:],
    "synthetic": [],
    "security": [],
}


def read_benchmark_rows(name: str) -> Iterator[tuple[str, Row]]:
    """Yield (location, row) for each task of the benchmark `name`. Raises `InputError` if a download fails."""
    if load_bundled_rows := {"synthetic": load_synthetic_rows, "security": load_security_rows}.get(name):
        yield from ((name, row) for row in load_bundled_rows())
    for url in BENCHMARK_URLS[name]:
        directory = get_cache_directory() / "benchmarks" / hashlib.sha256(url.encode()).hexdigest()[:12]
        path = directory / url.rpartition("/")[2]
        if not path.exists():
            _download_file(name, url, path)
        try:
            yield from read_rows(path)
        except InputError as error:
            path.unlink()  # a proxy's error page, say: keeping it would fail every later run too
            raise InputError(f"The download of {name} was damaged and is removed. Run this again.") from error


def load_synthetic_rows() -> list[Row]:
    """Return the bundled model-written tasks. Each also lists `wrong`: three programs that fail its tests."""
    return _load_toml(SYNTHETIC_TASKS_PATH)["task"]


def load_security_rows() -> list[Row]:
    """Return the bundled model-written security tasks, each with its `split` and with helpers before its tests."""
    common, rows = _load_toml(SECURITY_TASKS_DIRECTORY / "common.toml"), []
    for path in sorted(SECURITY_TASKS_DIRECTORY.glob("cwe-*.toml")):
        shared, cwe = _load_toml(path), path.stem.removeprefix("cwe-")
        helpers = common["helpers"] + shared["helpers"]
        weakness_helpers = helpers + common["weakness_helpers"] + shared["weakness_helpers"]
        rows += [
            task
            | {
                "task_id": f"Security/{cwe}/{task['entry_point']}",
                "cwe": cwe,
                "family": f"{cwe}/{task['family']}",
                "split": split,
                "preamble": shared.get("preamble"),
                "tests": helpers + task["tests"],
                "weakness_tests": weakness_helpers + task["weakness_tests"],
            }
            for split in ("fit", "validation", "test")
            for task in _load_toml(SECURITY_TASKS_DIRECTORY / split / path.name)["task"]
        ]
    return rows


def _load_toml(path: Path) -> Row:
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _download_file(name: str, url: str, path: Path) -> None:
    import httpx

    log.info("Downloading %s from %s. This happens once.", name, url)
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response:
            response.raise_for_status()
            with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines(response.iter_bytes())
    except httpx.HTTPError as error:
        cause = str(error).partition(" for url")[0] or type(error).__name__
        raise InputError(
            f"{name} could not be downloaded ({cause}). Check the network, or fetch {url} "
            "and pass that file to --tasks."
        ) from error
