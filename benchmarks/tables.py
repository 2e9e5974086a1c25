"""The memory and the CPU time that ranking a table adds to the model's own work.

Each task's candidates are spread over the whole file. With --real, the small probe's model ranks a small table,
beside `Ranker.rank_samples` on the same programs; otherwise a stub stands in for the model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from latentcode import Ranked, Ranker, load_samples, rank_file, write_rows

CANDIDATES_PER_TASK = 8
PROGRAM = """def scale(numbers):
    result = []
    for number in numbers:
        result.append({} * number + {})
    return result
"""


class StubRanker:
    def rank_samples(self, samples, **_):
        assert len(samples) == CANDIDATES_PER_TASK * len({sample.task for sample in samples}), "a task was split"
        return [Ranked(sample, index, len(sample.text) / 100, rank=1) for index, sample in enumerate(samples)]


def generate_rows(row_count):
    task_count = row_count // CANDIDATES_PER_TASK
    for index in range(row_count):
        candidate, task = divmod(index, task_count)
        prompt = f"Write scale(numbers), which multiplies each of the numbers by {task}."
        yield {"prompt": prompt, "response": PROGRAM.format(task, candidate), "temperature": 0.8}


def measure_stub(path):
    """Return the CPU seconds and the peak MiB of a process that ranks `path` with the stub."""
    process = subprocess.Popen([sys.executable, __file__, "--rank", path])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare_with_library(directory, row_count):
    write_rows(path := directory / "real.csv", generate_rows(row_count))
    ranker, samples = Ranker.load("small"), load_samples(path)
    calls = {
        "warm-up": lambda: ranker.rank_samples(samples),
        "Ranker.rank_samples": lambda: ranker.rank_samples(samples),
        "rank_file": lambda: rank_file(path, directory / "ranked.csv", ranker),
    }
    for name, call in calls.items():
        os.environ["LATENTCODE_CACHE"] = tempfile.mkdtemp(dir=directory)
        start = time.process_time()
        call()
        print(f"{name}: {row_count} programs, {time.process_time() - start:.2f} CPU s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000], help="multiples of 8")
    parser.add_argument("--formats", nargs="+", default=["jsonl", "csv", "parquet"])
    parser.add_argument("--real", type=int, metavar="ROWS")
    parser.add_argument("--rank", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        return rank_file(options.rank, options.rank.with_stem("ranked"), StubRanker())
    if options.write:
        return write_rows(options.write[0], generate_rows(int(options.write[1])))
    with tempfile.TemporaryDirectory() as directory:
        if options.real:
            return compare_with_library(Path(directory), options.real)
        for extension in options.formats:
            for row_count in options.rows:
                # In its own process, because a child inherits its parent's peak memory.
                path = Path(directory, f"rows.{extension}")
                subprocess.run([sys.executable, __file__, "--write", path, str(row_count)], check=True)
                seconds, megabytes = measure_stub(path)
                print(f"{extension}, {row_count:,} rows: {megabytes:.0f} MiB, {seconds:.1f} CPU s", flush=True)


if __name__ == "__main__":
    main()
