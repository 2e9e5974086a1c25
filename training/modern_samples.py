"""Recent models' samples with their verdicts: python training/modern_samples.py DATA [--grade].

`modern-verdicts.jsonl.gz` holds, for each task, the digests of the programs that pass and fail EvalPlus's tests.
`--grade` adds the tasks that it lacks. It can be stopped and run again.
"""

import gzip
import hashlib
import json
import sys
from dataclasses import replace
from pathlib import Path

from latentcode import grade, load_samples, load_tasks, write_rows

VERDICTS = Path(__file__).parent / "modern-verdicts.jsonl.gz"
TASK_FILES = {"humaneval": "HumanEvalPlus-v0.1.10.jsonl.gz", "mbpp": "MbppPlus-v0.2.0.jsonl.gz"}


def compute_program_digest(sample):
    return hashlib.sha256(sample.text.encode()).hexdigest()[:10]


def read_verdicts():
    with gzip.open(VERDICTS) as lines:
        return {row["task_id"]: row for row in map(json.loads, lines)}


def read_samples(data_directory, benchmark):
    tasks = load_tasks(data_directory / "tasks" / TASK_FILES[benchmark])
    return load_samples(data_directory / f"samples/modern/{benchmark}.jsonl.gz", tasks)


def read_labeled_samples(data_directory, benchmark):
    """Return the samples of the tasks that have verdicts, with `passed` set."""
    passed = {task_id: set(row["passed"]) for task_id, row in read_verdicts().items()}
    return [
        replace(sample, passed=compute_program_digest(sample) in passed[sample.task.task_id])
        for sample in read_samples(data_directory, benchmark)
        if sample.task.task_id in passed
    ]


def grade_missing_tasks(data_directory, benchmark):
    verdicts, samples = read_verdicts(), read_samples(data_directory, benchmark)
    for task_id in sorted({sample.task.task_id for sample in samples} - verdicts.keys()):
        graded = [result.sample for result in grade([sample for sample in samples if sample.task.task_id == task_id])]
        verdicts[task_id] = {"task_id": task_id} | {
            name: sorted({compute_program_digest(sample) for sample in graded if sample.passed is outcome})
            for name, outcome in (("passed", True), ("failed", False))
        }
        write_rows(VERDICTS, list(verdicts.values()))


if __name__ == "__main__":
    for name in TASK_FILES:
        if "--grade" in sys.argv:
            grade_missing_tasks(Path(sys.argv[1]), name)
        labeled = read_labeled_samples(Path(sys.argv[1]), name)
        print(f"{name}: {sum(sample.passed for sample in labeled):,} of {len(labeled):,} labeled samples pass")
