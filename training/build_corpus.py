"""Build the corpus that `latentcode fit` uses when it is given no samples: python training/build_corpus.py.

It holds no test task of the everyday corpus. Every added program is run: an edit or mutant that passes is left out.
"""

import random
import tomllib
from pathlib import Path

import everyday_corpus

from latentcode import Sample, Sandbox, Task, write_rows
from latentcode.grading.runner import judge_programs
from latentcode.languages import normalize_sample
from latentcode.languages.python.mutation import generate_mutations
from latentcode.probes.corpus import CORPUS_PATH

DIRECTORY = Path(__file__).parent
MUTATED_PROGRAM_COUNT, MUTANT_COUNT = 2, 3  # of each task, and of each of those programs
TIMEOUT = 0.3  # CPU seconds; many mutants loop forever


def read_toml_files(name):
    return [tomllib.loads(path.read_text()) for path in sorted((DIRECTORY / name).glob("*.toml"))]


def sample_mutants(task, programs, rng):
    mutants = []
    for program in programs:
        mutations = generate_mutations(normalize_sample(Sample(task, program)).code)
        mutants += [mutation.code for mutation in rng.sample(mutations, min(len(mutations), MUTANT_COUNT))]
    return mutants


def build_rows(task, author, passing, failing, unverified, sandbox):
    """`fit` reads the first failing programs whole, and the others only around their edit."""
    verdicts = judge_programs([(task, code) for code in unverified], sandbox, TIMEOUT) if unverified else []
    killed = [code for code, verdict in zip(unverified, verdicts, strict=True) if verdict.passed is False]
    fields = {"task_id": task.task_id, "prompt": task.prompt, "entry_point": task.entry_point, "model": author}
    return [fields | {"solution": code, "passed": code in passing} for code in (*passing, *failing, *killed)]


def build_everyday_rows(entry, edits, sandbox):
    task, rng = Task(**everyday_corpus.make_task_row(entry)), random.Random(entry["id"])
    passing = [program["code"] for program in entry["program"]]
    drawn = [row["solution"] for row in everyday_corpus.make_sample_rows(entry) if not row["passed"]]
    failing = [program["code"].replace(program["old"], program["new"]) for program in entry["program"]]
    unverified = [passing[index].replace(old, new) for index, old, new in edits]
    if edits:  # the other tasks import pandas, which makes their tests slow
        unverified += sample_mutants(task, rng.sample(passing, MUTATED_PROGRAM_COUNT), rng)
    return build_rows(task, "everyday", passing, dict.fromkeys(drawn + failing), unverified, sandbox)


def build_contrast_rows(pair, sandbox):
    """Each of a pair's two programs is correct for one prompt and wrong for the other."""
    programs, rows = [pair["code"], pair["code"].replace(pair["old"], pair["new"])], []
    for index, (prompt, tests) in enumerate(zip(pair["prompts"], pair["tests"], strict=True)):
        task = Task(f"{pair['id']}/{index}", prompt, tests, pair["entry_point"])
        mutants = [] if index else sample_mutants(task, programs[:1], random.Random(pair["id"]))
        rows += build_rows(task, "contrast", [programs[index]], [programs[1 - index]], mutants, sandbox)
    return rows


def main():
    edits = {task_id: entries for file in read_toml_files("edits") for task_id, entries in file.items()}
    rows = []
    with Sandbox() as sandbox:
        for entry in everyday_corpus.read_tasks("train") + everyday_corpus.read_tasks("validation"):
            rows += build_everyday_rows(entry, edits.get(entry["id"], []), sandbox)
        for pair in (pair for file in read_toml_files("contrasts") for pair in file["pair"]):
            rows += build_contrast_rows(pair, sandbox)
    write_rows(CORPUS_PATH, rows)
    print(f"{len(rows):,} programs, of which {sum(row['passed'] for row in rows):,} pass")


if __name__ == "__main__":
    main()
