"""The everyday corpus as task and sample rows: python training/everyday_corpus.py OUTPUT_DIRECTORY.

Each task in `everyday/` has five correct programs, and for each an edit that adds a subtle bug. A seeded draw
applies three of the five edits, so a program's style cannot predict its label.
"""

import hashlib
import random
import sys
import tomllib
from pathlib import Path

from latentcode import write_rows

SPLITS = ("test", "test", "validation", "train", "train")  # by the digest of a task's id


def read_tasks(split=None, directory=Path(__file__).parent / "everyday"):
    tasks = [task for path in sorted(directory.glob("*.toml")) for task in tomllib.loads(path.read_text())["task"]]
    return [task for task in tasks if split in (None, get_split(task))]


def get_split(task):
    return SPLITS[int(hashlib.sha256(task["id"].encode()).hexdigest(), 16) % len(SPLITS)]


def make_task_row(task):
    return {"task_id": task["id"], **{name: task[name] for name in ("prompt", "entry_point", "tests")}}


def make_sample_rows(task, draw=0):
    """Return two correct programs and three with a bug, in random order. Reported figures use `draw` 0."""
    rng = random.Random(f"{task['id']}:{draw}")
    labels = rng.sample([True, True, False, False, False], 5)
    return [
        {
            "task_id": task["id"],
            "solution": program["code"] if passed else program["code"].replace(program["old"], program["new"]),
            "passed": passed,
            "model": "everyday",
        }
        for program, passed in zip(rng.sample(task["program"], 5), labels, strict=True)
    ]


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    write_rows(output_directory / "everyday-tasks.jsonl", list(map(make_task_row, read_tasks())))
    for split in set(SPLITS):
        rows = [row for task in read_tasks(split) for row in make_sample_rows(task)]
        write_rows(output_directory / f"everyday-{split}.jsonl", rows)
