"""Measure the ranking of patches: on training/patches, on SWE-bench predictions, and on a large repository.

The model's activations are cached, so an interrupted run continues where it stopped.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from latentcode import Patch, Ranker, Sandbox, rank_patches
from latentcode.patches.predictions import load_issues, load_predictions
from latentcode.stats.bootstrap import bootstrap_statistic
from latentcode.stats.metrics import compute_top1_accuracy
from latentcode.stats.splits import shuffle_keys

sys.path.insert(0, str(Path(__file__).parents[1] / "training"))
from patch_tasks import LABELS_PATH, format_diff, load_patch_tasks


def write_files(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def list_sort_keys(ranking):
    """Return each method's key for the patches of `ranking`. Lower is better, and ties are broken at random."""
    patches, keys = ranking.patches, {}
    if ranking.tests is not None:
        keys["--run"] = [(patch.tier, -patch.combined_score) for patch in patches]
        keys["all tests alone"] = [patch.tier for patch in patches]
        keys["the base's tests alone"] = [patch.tier[:3] for patch in patches]
    keys["without --run"] = [(patch.tier[0], -patch.combined_score) for patch in patches]
    for name in ("probe", "consensus", "length"):
        if any(name in patch.signals for patch in patches):
            keys[f"{name} alone"] = [-patch.signals.get(name, -np.inf) for patch in patches]
    return keys


def print_gap_closed(tasks):
    """Print each method's gap closed and the first's lead over it. `tasks` holds (keys by method, labels)."""
    chance, picks = np.array([np.mean(labels) for _, labels in tasks]), defaultdict(list)
    for keys, labels in tasks:
        for method, values in keys.items():
            is_first = np.array([value == min(values) for value in values])
            picks[method].append(compute_top1_accuracy(is_first, np.array(labels)))

    def estimate_gain(gains):
        return bootstrap_statistic(lambda counts: counts @ gains / (counts @ (1 - chance)), len(tasks))

    print(f"{len(tasks)} tasks; a random pick is correct in {chance.mean():.1%}")
    first = np.array(next(iter(picks.values())))
    for method, values in picks.items():
        gap, lead = estimate_gain(values - chance), estimate_gain(first - values)
        print(f"{method:24} picks {np.mean(values):.1%}, gap closed {gap}, the first method's lead {lead}")


def measure_tasks(options, ranker):
    labels, tasks = json.loads(LABELS_PATH.read_text()), []
    with Sandbox() as sandbox:
        for task in load_patch_tasks(options.split):
            with tempfile.TemporaryDirectory() as directory:
                write_files(Path(directory), task.files)
                ranking = rank_patches(task.prompt, task.patches, ranker=ranker, repo=directory, sandbox=sandbox)
            tasks.append((list_sort_keys(ranking), [labels[patch.name] for patch in ranking.patches]))
    print_gap_closed(tasks)


def measure_swe_bench(options, ranker):
    directory, patches_by_issue, resolved_counts = options.data / "samples/patches", defaultdict(list), defaultdict(int)
    issues, tasks = load_issues([directory / "swe-verified-issues.jsonl.gz"]), []
    for patch in load_predictions(directory / "swe-verified-predictions.jsonl.gz"):
        patches_by_issue[patch.row["instance_id"]].append(patch)
        resolved_counts[patch.name] += patch.row["resolved"]
    for instance_id in shuffle_keys(sorted(issues))[: options.issues]:
        ranking = rank_patches(issues[instance_id].problem_statement, patches_by_issue[instance_id], ranker=ranker)
        best_system = {"the best system": [-resolved_counts[patch.name] for patch in ranking.patches]}
        tasks.append((list_sort_keys(ranking) | best_system, [patch.row["resolved"] for patch in ranking.patches]))
    print_gap_closed(tasks)


def measure_overhead(options, ranker):
    body = "".join(f"def get_{number}():\n    return {number}\n\n\n" for number in range(120))
    files = {f"src/large/part_{number // 50}/module_{number}.py": f"# {number}\n{body}" for number in range(5000)}
    test = "from large.part_0.module_0 import get_0\n\n\ndef test_value():\n    assert get_0() >= {}\n"
    files["tests/test_base.py"], path = test.format(0), next(iter(files))
    patches = []
    for number in range(1, 11):
        changed = {
            path: files[path].replace("return 0", f"return {number}"),
            f"tests/test_{number}.py": test.format(number),
        }
        patches.append(Patch(str(number), format_diff(files, changed)))
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory), files)
        commit = "git init -q && git add -A && git -c user.name=a -c user.email=a@example.com commit -qm base"
        subprocess.run(commit, shell=True, cwd=directory, check=True)
        start_time, start_cpu = time.perf_counter(), sum(os.times()[:4])
        with Sandbox() as sandbox:  # `true` stands for the tests, so that only the overhead remains
            rank_patches("Return 10.", patches, ranker=None, repo=directory, sandbox=sandbox, test_command="true")
        print(f"{time.perf_counter() - start_time:.1f} s, {sum(os.times()[:4]) - start_cpu:.1f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-model", action="store_true", help="leave the probe out")
    commands = parser.add_subparsers(required=True)
    (tasks_parser := commands.add_parser("tasks")).set_defaults(measure=measure_tasks)
    tasks_parser.add_argument("--split", choices=("development", "test"), default="test")
    (swe_bench_parser := commands.add_parser("swe-bench")).set_defaults(measure=measure_swe_bench)
    swe_bench_parser.add_argument("data", type=Path, help="the directory of public data; see docs/figures.md")
    swe_bench_parser.add_argument("--issues", type=int, help="only the first of the issues, in a seeded order")
    commands.add_parser("overhead").set_defaults(measure=measure_overhead, no_model=True)
    arguments = parser.parse_args()
    arguments.measure(arguments, None if arguments.no_model else Ranker.load("small"))
