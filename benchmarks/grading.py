"""`latentcode grade` against EvalPlus 0.3.1, as whole commands on the same cores.

Both are warm: each has already run the references once, and neither has any verdict saved. EvalPlus has
no sandbox of its own, so its whole process is confined here, once, which costs it nothing per program.
"""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pyseccomp
from common import parse_arguments, time_call, use_empty_cache
from landlock import FSAccess, Ruleset

from latentcode import load_samples, load_tasks, write_rows
from latentcode.settings import count_usable_cores

BENCHMARKS = {"humaneval": "HumanEvalPlus-v0.1.10.jsonl.gz", "mbpp": "MbppPlus-v0.2.0.jsonl.gz"}


def confine_process(writable, readable):
    """No network, and no files but the system's libraries and those named."""
    rules = Ruleset()
    rules.allow(writable, "/dev/shm")
    rules.allow("/dev/null", "/dev/urandom", rules=FSAccess.READ_FILE | FSAccess.WRITE_FILE)
    directories = filter(os.path.exists, ["/usr", "/lib", "/lib64", "/proc", "/sys", *readable])
    rules.allow(*directories, rules=FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.EXECUTE)
    rules.apply()
    calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    calls.add_rule(pyseccomp.ERRNO(1), "socket", pyseccomp.Arg(0, pyseccomp.NE, socket.AF_UNIX))
    calls.load()


def run_evalplus(python, name, tasks, directory):
    """On the directory's samples.jsonl."""
    command = [python, "-m", "evalplus.evaluate", name, "--samples", directory / "samples.jsonl"]
    subprocess.run(
        [*command, "--parallel", str(count_usable_cores())],
        env={"HOME": directory, "TMPDIR": directory, f"{name.upper()}_OVERRIDE_PATH": tasks},
        cwd=directory,
        preexec_fn=partial(
            confine_process, directory, [tasks.parent, Path(python).parents[1], Path(python).resolve().parents[1]]
        ),
        capture_output=True,
        check=True,
    )


def compare_graders(name, options, directory):
    tasks = (options.data / "tasks" / BENCHMARKS[name]).resolve()
    published = load_samples(options.data / f"samples/{name}/{options.author}_eval_results.json", load_tasks(tasks))
    write_rows(
        samples := directory / "samples.jsonl",
        [{"task_id": sample.task.task_id, "solution": sample.text} for sample in published],
    )
    command = [Path(sys.executable).parent / "latentcode", "grade", samples, "--tasks", tasks, "--json"]

    def time_uncached(run, cache_path):
        cache_path.unlink(missing_ok=True)
        return time_call(run)

    run_latentcode = partial(subprocess.check_output, command, stderr=subprocess.DEVNULL)
    run_peer = partial(run_evalplus, options.evalplus_python, name, tasks, directory)
    (cold, _), (warm, rows) = (time_uncached(run_latentcode, directory / "results.sqlite") for _ in range(2))
    passing = sum(json.loads(row)["passed"] is True for row in rows.splitlines())
    print(f"{name}: latentcode {warm:.1f} s warm, {cold:.1f} s cold; {passing} pass", flush=True)
    results = directory / "samples_eval_results.json"
    (peer_cold, _), (peer_warm, _) = (time_uncached(run_peer, results) for _ in range(2))
    passing = sum(sample.passed for sample in load_samples(results, load_tasks(tasks)))
    print(f"{name}: EvalPlus {peer_warm:.1f} s warm, {peer_cold:.1f} s cold; {passing} pass; {peer_warm / warm:.1f}x")


if __name__ == "__main__":
    options = parse_arguments(__doc__, evalplus_python=sys.executable, author="llama3-8b-instruct")
    for benchmark in BENCHMARKS:
        with use_empty_cache() as cache:
            compare_graders(benchmark, options, cache)
