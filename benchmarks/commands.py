"""Every command, and the public functions inside it: cold and warm, on a small input and a large one.

The model is a tiny random one, so the times exclude most of the model's own arithmetic. Times are CPU seconds,
those of sandboxed programs included.
"""

import inspect
import json
import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial, wraps
from importlib import import_module
from itertools import product
from pathlib import Path

ROOT = Path(__file__).parents[1]
SIZES = {"small": (20, 26, 24), "large": (974, 260, 240)}  # MBPP tasks, security tasks and agent runs
MBPP, TINY, SHORT = "--tasks tasks.jsonl", "--model ../tiny", "--max-tokens 16"
STEER = f"--tasks security.jsonl {TINY}"
PACKAGES = [f"latentcode{name}" for name in ("", ".steering", ".agents", ".prompting", ".ranking.studies")]
COMMANDS = {
    "fit": f"samples.jsonl {MBPP} {TINY} -o my.probe",
    "rank": f"samples.jsonl {MBPP} --probe ../tiny.probe -o ranked.jsonl",
    "evaluate": f"samples.jsonl {MBPP} --probe ../tiny.probe --html evaluation.html",
    "generate": f"{MBPP} {TINY} {SHORT} --best-of 4 --safe --probe ../tiny.probe -o written.jsonl",
    "grade": f"samples.jsonl {MBPP} -o graded.jsonl",
    "compare": "samples.jsonl samples.jsonl",
    "mutate": f"{MBPP} --max-mutants 2 --confounds -o mutants.jsonl",
    "audit": f"samples.jsonl {MBPP} -o audited.jsonl",
    "study directions": f"{MBPP} {TINY} --samples samples.jsonl --source none --framing neutral -o directions",
    "study mutants": f"{MBPP} {TINY} --samples samples.jsonl --max-mutants 2 --framing neutral -o mutants",
    "study tests": f"{MBPP} {TINY} {SHORT} -o tests",
    "steer pairs": f"{STEER} -n 1 {SHORT} -o pairs.jsonl",
    "steer locate": f"pairs.jsonl {STEER} -o heads",
    "steer fit": f"pairs.jsonl {STEER} {SHORT} -o my.vectors",
    "steer evaluate": f"my.vectors.failed {STEER} {SHORT} --ordinary none -o steered",
    "steer export": "../tiny.vectors -o exported-{run}",
    "agent import": "trajectories -o runs.jsonl",
    "agent label": "runs.jsonl --tasks repositories.jsonl -o labeled.jsonl",
    "agent fit": f"labeled.jsonl {TINY} -o agent.probe",
    "agent watch": "trajectories --probe agent.probe -o watched.jsonl",
    "study horizon": f"labeled.jsonl {TINY} -o horizon",
    "cache info": "",
    "cache clear": "",
}


def get_cpu_seconds():
    return sum(os.times()[:4])


def run_timed_command(arguments):
    """Run the command in `arguments` in this process, timing each public function from its first import."""
    from latentcode.cli import main

    seconds = Counter()

    def wrap_with_timer(name, function):
        @wraps(function)
        def call_timed(*args, **options):
            start_time = get_cpu_seconds()
            try:
                return function(*args, **options)
            finally:
                seconds[name] += get_cpu_seconds() - start_time

        return call_timed

    def get_timed_export(package, get_export, name):
        export = get_export(name)
        setattr(package, name, wrap_with_timer(name, export) if inspect.isfunction(export) else export)
        return getattr(package, name)

    for package in map(import_module, PACKAGES):
        package.__getattr__ = partial(get_timed_export, package, package.__getattr__)
    try:
        main(arguments)
    finally:
        Path("functions.json").write_text(json.dumps(seconds))


def create_models(directory):
    sys.path.append(str(ROOT / "tests"))
    import planted
    import tiny

    from latentcode import Engine, fit

    engine = Engine(tiny.save_model(directory / "tiny"))
    fit(planted.create_samples(20), engine).save(directory / "tiny.probe")
    planted.create_random_vectors(engine).save(directory / "tiny.vectors")


def create_inputs(directory, data, tasks, security_tasks, runs):
    from latentcode import write_rows
    from latentcode.data.benchmarks import load_security_rows
    from latentcode.data.io import read_rows

    samples = [row for _, row in read_rows(ROOT / "training/granite-mbpp.jsonl.gz")]
    outcomes = Counter(task_id for task_id, _ in {(row["task_id"], row["passed"]) for row in samples})
    rows = [row for _, row in read_rows(data / "tasks/mbpp-full.jsonl.gz")]
    rows = sorted(rows, key=lambda row: -outcomes[f"Mbpp/{row['task_id']}"])[:tasks]  # a fit needs both outcomes
    task_ids = {f"Mbpp/{row['task_id']}" for row in rows}
    write_rows(directory / "tasks.jsonl", rows)
    write_rows(directory / "samples.jsonl", [row for row in samples if row["task_id"] in task_ids])
    copies = [
        row | {"task_id": f"{row['task_id']}/{copy}", "prompt": f"# {copy}\n{row['prompt']}"}
        for copy in range(2)
        for row in load_security_rows()
    ]
    write_rows(directory / "security.jsonl", copies[:security_tasks])
    create_runs(directory, runs)


def create_runs(directory, count):
    """Write `count` three-step runs that add a file in the first step. The one test passes in every second run."""
    from latentcode import write_rows

    (directory / "workspace").mkdir()
    (directory / "workspace/README").write_text("")
    test = """echo "<testcase name='a'>$(test -e good || echo '<failure/>')</testcase>" > "$JUNIT" """
    rows = [{"task_id": n, "workspace": "workspace", "test_command": test} for n in range(count)]
    write_rows(directory / "repositories.jsonl", rows)
    start = compute_tree_id(directory / "workspace")
    for n in range(count):
        name = "good" if n % 2 else "bad"
        diff = f"diff --git a/{name} b/{name}\nnew file mode 100644\nindex 0000000..e69de29\n"
        turns = [{"role": "user", "content": f"Task {n}."}]
        for step in range(3):
            turns.append({"role": "assistant", "content": f"```bash\ntouch {name}\n``` " + "Then wait. " * 20})
            turns.append({"role": "user", "content": f"{step}", "extra": {} if step else {"latentcode_diff": diff}})
        run = {"instance_id": n, "messages": turns, "info": {"latentcode_start": start}}
        write_rows(directory / f"trajectories/{n}.traj.json", [run])


def compute_tree_id(workspace):
    from latentcode import Sandbox
    from latentcode.agents.snapshots import SnapshotStore
    from latentcode.sandbox.shell import SandboxShell

    with Sandbox() as sandbox:
        return SnapshotStore(SandboxShell(sandbox, workspace).run_command).start_tree


def measure_command(name, directory, run):
    arguments = [*name.split(), *shlex.split(COMMANDS[name].format(run=run))]
    with open(directory / "output.log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, __file__, "--run", *arguments], cwd=directory, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    text = (directory / "output.log").read_text()
    # A random model's vectors never pass, and `audit` reports findings.
    if os.waitstatus_to_exitcode(status) not in (0, int(name in ("steer fit", "audit"))) or "Traceback" in text:
        return f"FAILED: {text[-300:]}"
    seconds_by_function = json.loads((directory / "functions.json").read_text())
    functions = ", ".join(f"{function} {seconds:.1f}" for function, seconds in seconds_by_function.items())
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 2**20:.1f} GB ({functions})"


def time_anova():
    """The one public function that no command calls by its public name. The paper's sweep has 576 rows."""
    from latentcode import anova

    for size, levels in (("small", (2, 4, 3, 2, 2, 3, 2)), ("large", (20, 4, 3, 2, 2, 3, 2))):
        cells = enumerate(product(*map(range, levels)))
        rows, start_time = [dict(zip("abcdefg", cell, strict=True), y=n % 7) for n, cell in cells], get_cpu_seconds()
        anova(rows, list("abcdefg"), "y")
        print(f"anova, {size}, {len(rows)} rows: {get_cpu_seconds() - start_time:.2f} s")


def main():
    from common import parse_arguments, use_empty_cache

    options = parse_arguments(__doc__, only="", directory=Path())
    with use_empty_cache() as scratch:
        root = options.directory.resolve() if options.directory.name else scratch  # --directory keeps the inputs
        if not (root / "tiny.vectors").exists():
            with ProcessPoolExecutor(1) as pool:  # or each command would inherit this process's peak memory
                pool.submit(create_models, root).result()
                for size, counts in SIZES.items():
                    pool.submit(create_inputs, root / size, options.data, *counts).result()
        for name in options.only.split(",") if options.only else COMMANDS:
            for size in SIZES:
                with use_empty_cache():
                    for state in ("cold", "warm"):
                        result = measure_command(name, root / size, time.time_ns())
                        print(f"{name}, {size}, {state}: {result}", flush=True)
    time_anova()


if __name__ == "__main__":
    run_timed_command(sys.argv[2:]) if sys.argv[1:2] == ["--run"] else main()
