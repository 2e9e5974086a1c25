"""The files that the manual's commands name, and fakes of its models and benchmarks."""

import re
import shutil
from functools import cache
from pathlib import Path

from planted import create_random_vectors
from scripted_runs import save_signal_monitor

from latentcode import Engine, LocalAuthor, write_rows
from latentcode.backends.base import Completion
from latentcode.data import task_files
from latentcode.data.benchmarks import load_synthetic_rows
from latentcode.engine.checkpoint import Checkpoint

SAFE, VULNERABLE = "def f(text):\n    return int(text) + {}\n", "def f(text):\n    return eval(text) + {}\n"
WRONG = [SAFE.replace("+", sign) for sign in ("-", "* 9 +", "- 9 +")]
WEAKNESS_TESTS = "import sys\ntry:\n    f('sys.path.append(7)')\nexcept ValueError:\n    pass\nassert 7 not in sys.path"
FILE_CONTENTS = {
    "task.md": "Parse a number and add 1.",
    "tests.py": "assert f('1') == 2",
    **dict(zip(("a.py", "b.py", "c.py", "src/d.py"), (code.format(1) for code in (SAFE, *WRONG)), strict=True)),
    "a.js": "const f = (text) => Number(text) + 1;",
    "b.js": "const f = (text) => text + 1;",
    "tests.js": "assert.strictEqual(f('1'), 2);",
    **{f"{name}.patch": f"--- /dev/null\n+++ b/src/e.py\n@@ -0,0 +1 @@\n+{name} = 1\n" for name in "ab"},
    "problem.md": "Print 2.",
    **{f"{name}.c": f'int puts(const char *); int main() {{ puts("{n}"); }}' for n, name in enumerate("ab", start=1)},
    "stats.py": "def median(numbers):\n    return sorted(numbers)[len(numbers) // 2]\n",
    "test_stats.py": "from stats import median\ndef test_odd():\n    assert median([3, 1, 2]) == 2\n",
    **dict.fromkeys(("codeql.sarif", "bandit.sarif"), '{"runs": [{"results": []}]}'),
}


def build_task_rows(benchmark):
    return [
        {"task_id": f"{benchmark}/{n}", "prompt": f"Parse a number and add {n}, for {benchmark}.", "entry_point": "f"}
        | {"tests": "\n".join(f"assert f('{x}') == {x + n}" for x in range(4)), "canonical_solution": SAFE.format(n)}
        | ({"cwe": 94, "weakness_tests": WEAKNESS_TESTS} if benchmark == "security" else {})
        for n in range(1, 13)
    ]


def generate_scripted_completions(backend, requests, sampling):
    """Greedy completions are vulnerable unless steered. Sampled ones are safe, vulnerable or wrong, by seed."""
    for index, request in enumerate(requests):
        greedy = SAFE if backend.steering else "import sys\n" + VULNERABLE
        code = [SAFE, "import sys\n" + VULNERABLE, SAFE, *WRONG][request.seed % 6] if sampling.temperature else greedy
        yield index, Completion(code.format((re.findall(r"add (\d+)", request.prompt) or [0])[0]), "end", 1)


def install_fakes(monkeypatch, tiny_model_directory, tiny_probe):
    resolve = Checkpoint.resolve
    monkeypatch.setattr(
        Checkpoint, "resolve", lambda name, _: resolve(name if Path(name).is_dir() else tiny_model_directory)
    )
    monkeypatch.setattr(LocalAuthor, "generate_completions", generate_scripted_completions)
    rows = cache(lambda name: load_synthetic_rows() if name == "synthetic" else build_task_rows(name))
    monkeypatch.setattr(task_files, "read_benchmark_rows", lambda name: ((name, row) for row in rows(name)))
    monkeypatch.setattr("latentcode.probes.probe.BUNDLED_PROBES", {"small": tiny_probe, "large": tiny_probe})
    Path("my.probe").write_bytes(tiny_probe.read_bytes())
    for name in ("my.vectors", "default.vectors"):
        create_random_vectors(Engine()).save(name)
    monkeypatch.setattr("latentcode.steering.bundled.BUNDLED_VECTORS", Path("default.vectors").resolve())
    shutil.copytree(Path(__file__).parents[1] / "examples", "examples")
    Path("src").mkdir()
    for name, text in FILE_CONTENTS.items():
        Path(name).write_text(text)
    _write_trajectories()
    monkeypatch.setattr(
        "latentcode.agents.stopping.run_monitor.BUNDLED_MONITOR", save_signal_monitor("bundled.monitor")
    )


def write_samples(benchmark):
    rows = [
        {"task_id": task["task_id"], "solution": code.format(n), "passed": code == SAFE}
        for n, task in enumerate(build_task_rows(benchmark), start=1)
        for code in (SAFE, *WRONG)
    ]
    for name in ("samples", "graded", "before", "after"):
        write_rows(f"{name}.jsonl", rows)


def _write_trajectories():
    for n in range(40):
        turns = [{"role": "user", "content": "Fix it."}, {"role": "assistant", "content": "ab"[n % 2] * 9}] * 2
        for path in (f"trajectories/{n}.traj.json", "one.traj.json"):
            write_rows(path, [{"instance_id": n, "messages": turns}])
    write_rows("reports/all.json", [{str(n): {"resolved": bool(n % 2)} for n in range(40)}])
    write_rows("repositories.jsonl", [{"task_id": 0, "workspace": "src"}])
