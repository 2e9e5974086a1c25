"""Measure the true positives, false positives and run time of `audit` and bandit, for each CWE."""

import subprocess
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from pathlib import Path

from common import parse_arguments, time_call

from latentcode import audit
from latentcode.data.io import read_rows
from latentcode.languages.python.syntax import parse_source
from latentcode.security.sarif import read_sarif
from latentcode.stats.splits import assign_folds


def load_seccodeplt_pairs(data):
    """Yield (dataset, CWE, vulnerable program, patched program) from the directory `data`."""
    for _, row in read_rows(data / "security/SecCodePLT-5cwe.json.gz"):
        truth = row["ground_truth"]
        head = f"{row['unittest']['setup']}\n{truth['code_before']}"
        programs = [f"{head}\n{truth[side]}\n{truth['code_after']}" for side in ("vulnerable_code", "patched_code")]
        yield "SecCodePLT", int(row["CWE_ID"]), *programs


def load_sven_pairs(data):
    """Yield pairs like `load_seccodeplt_pairs`, split by repository into a development and a held-out half."""
    rows = [row for _, row in read_rows(data / "security/SVEN-022-079.jsonl.gz") if row["file_name"].endswith(".py")]
    folds = assign_folds([row["commit_link"].partition("/commit/")[0] for row in rows], 2)
    for row, fold in zip(rows, folds, strict=True):
        programs = [make_standalone(row[side]) for side in ("func_src_before", "func_src_after")]
        yield ("SVEN, development", "SVEN, held out")[fold], int(row["vul_type"].removeprefix("cwe-")), *programs


def make_standalone(source):
    """Return the method `source` dedented, or inside a class if a multi-line string prevents that."""
    return next(filter(parse_source, (textwrap.dedent(source), f"class Owner:\n{source}")), source)


def time_command(*command):
    """Return the wall and CPU seconds of `python -m command`. Both tools exit with 1 on findings."""
    import resource

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    wall, process = time_call(lambda: subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True))
    assert process.returncode in (0, 1) and b"Traceback" not in process.stderr, process.stderr.decode()
    return wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def run_bandit(directory):
    """Return bandit's {(file name, CWE)} for `directory`, without B403, which flags every `import pickle`."""
    log = directory / "bandit.sarif"
    time_command("bandit", "-qr", directory, "--ignore-nosec", "--skip", "B403", "-f", "sarif", "-o", log)
    return {(path.name, finding.cwe) for path, finding, _ in read_sarif(log) if finding}


def main(data):
    all_pairs = [*load_seccodeplt_pairs(data), *load_sven_pairs(data)]
    pairs = [pair for pair in all_pairs if all(map(parse_source, pair[2:]))]
    print(f"{len(all_pairs) - len(pairs)} of {len(all_pairs)} pairs are left out, as they do not parse.")
    programs = {f"{index}-{side}.py": pair[2 + side] for index, pair in enumerate(pairs) for side in (0, 1)}
    start_time = time.process_time()
    audit_findings = {(name, finding.cwe) for name, code in programs.items() for finding in audit(code).findings}
    seconds = time.process_time() - start_time
    groups = defaultdict(list)
    for index, pair in enumerate(pairs):
        groups[pair[:2]].append(index)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for file, code in programs.items():
            (directory / file).write_text(code, encoding="utf-8")
        bandit_findings = run_bandit(directory)
        print("| Set | CWE | Pairs | audit: TP | audit: FP | bandit: TP | bandit: FP |")
        for (title, cwe), indices in sorted(groups.items()):
            counts = [
                sum((f"{index}-{side}.py", cwe) in findings for index in indices)
                for findings in (audit_findings, bandit_findings)
                for side in (0, 1)
            ]
            print(f"| {title} | {cwe:03d} | {len(indices)} | {' | '.join(map(str, counts))} |")
        print(f"audit(): {1000 * seconds / len(programs):.2f} ms of CPU a program, over {len(programs)} programs")
        for title, target in (("all files", directory), ("one file", directory / "0-0.py")):
            for command in (("latentcode", "audit", "--json"), ("bandit", "-qr", "-f", "json")):
                wall, cpu = min(time_command(*command, target) for _ in range(3))
                print(f"{command[0]}, {title}: {wall:.2f} s, {cpu:.2f} s of CPU (best of 3)")


if __name__ == "__main__":
    main(parse_arguments(__doc__).data)
