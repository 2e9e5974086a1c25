"""What `--run` adds for ten candidates, sandbox start included: python benchmarks/run_time.py DATA."""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "training"))

import everyday_corpus
from selection_groups import read_humaneval_groups, shuffle_groups

from latentcode import Sample, Task
from latentcode.scorers import ExecutionScorer


def read_ten_program_groups():
    """An everyday task's five correct programs and their five edits, which are all distinct."""
    for task in everyday_corpus.read_tasks("test"):
        codes = [
            code for item in task["program"] for code in (item["code"], item["code"].replace(item["old"], item["new"]))
        ]
        yield [Sample(Task(**everyday_corpus.make_task_row(task)), code) for code in codes]


if __name__ == "__main__":
    groups = {
        "HumanEval": read_humaneval_groups(Path(sys.argv[1]))[::30],
        "everyday": shuffle_groups(read_ten_program_groups())[:40],
    }
    with tempfile.TemporaryDirectory() as os.environ["LATENTCODE_CACHE"]:
        for name, own in groups.items():
            durations = []
            for group in own:
                started = time.perf_counter()
                ExecutionScorer().score_samples(group)
                durations.append(time.perf_counter() - started)
            slowest = own[np.argmax(durations)][0].task.task_id
            print(f"{name}, {len(own)} tasks: median {np.median(durations):.2f} s;", end=" ")
            print(f"maximum {max(durations):.2f} s ({slowest}); {sum(seconds > 2 for seconds in durations)} over 2 s")
