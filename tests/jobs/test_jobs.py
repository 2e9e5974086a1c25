import os
import sqlite3
import subprocess
import sys
import time

import pytest

from latentcode.jobs.cache import DiskCache
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.runner import Job

WRITER_SCRIPT = """
import sys
from latentcode.jobs.cache import DiskCache
cache = DiskCache("results")
for number in range(int(sys.argv[2])):
    cache.put(f"{sys.argv[1]}{number}", bytes([number % 256]) * 100_000)
    print(number, flush=True)
"""


def start_writer(prefix, count):
    return subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, prefix, str(count)], stdout=subprocess.PIPE)


def test_interrupted_job_computes_each_distinct_row_once():
    computed = []

    def compute_batch(rows):
        for index, row in enumerate(rows):
            if row == 3 and len(computed) == 2:
                computed.append("interrupt")
                raise KeyboardInterrupt
            computed.append(row)
            yield index, row * 10

    job = Job("Multiplying", get_key=compute_digest, compute_batch=compute_batch)
    with pytest.raises(KeyboardInterrupt):
        job.run([1, 2, 1, 3, 4])
    assert job.run([1, 2, 1, 3, 4]) == [10, 20, 10, 30, 40]
    assert computed == [1, 2, "interrupt", 3, 4]


def test_digest_depends_on_part_boundaries():
    assert compute_digest(b"ab", b"c") != compute_digest(b"a", b"bc")


def test_cache_evicts_oldest_entries_above_max_bytes():
    cache = DiskCache("results", max_bytes=500_000)
    for number in range(12):
        cache.put(str(number), os.urandom(100_000))
    assert cache.get_size_bytes() <= 500_000 and cache.get("0") is None and cache.get("11") is not None


def test_cache_keeps_entries_of_concurrent_writers():
    writers = [start_writer(prefix, 60) for prefix in "ab"]
    assert [process.communicate() and process.returncode for process in writers] == [0, 0]
    assert len(DiskCache("results")) == 120


def test_cache_keeps_committed_entries_after_sigkill():
    for attempt in range(5):
        with start_writer(f"{attempt}:", 10**4) as process:
            process.stdout.readline()
            time.sleep(0.007 * attempt)
            process.kill()
            finished = 1 + len(process.stdout.readlines())
        cache = DiskCache("results")
        assert all(cache.get(f"{attempt}:{n}") == bytes([n % 256]) * 100_000 for n in range(finished))


def test_cache_misses_only_corrupt_entries():
    cache = DiskCache("results")
    for key in "abc":
        cache.put(key, b"value")
    with sqlite3.connect(cache.path) as db:
        db.execute("UPDATE entries SET value = x'00' WHERE key = 'a'")
        db.execute("UPDATE entries SET value = 7 WHERE key = 'b'")
    assert dict(cache.get_many(["a", "b", "c"])) == {"c": b"value"}
