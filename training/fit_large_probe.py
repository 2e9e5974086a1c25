"""Fit the large probe: python training/fit_large_probe.py DATA.

It reads about 330,000 tokens, which takes about two hours of one core, and continues if it is run again. It also saves
the out-of-fold score of each program, for calibrate_large_probe.py. No HumanEval task is used.
"""

import hashlib
import random
import sys
from pathlib import Path

import everyday_corpus
import selection_groups

from latentcode import Engine, Ranker, fit, load_samples, load_tasks, write_rows
from latentcode.jobs.digest import compute_digest
from latentcode.probes.corpus import load_corpus
from latentcode.probes.grouping import group_candidates
from latentcode.probes.probe import BUNDLED_PROBES
from latentcode.stats.splits import assign_folds

MODEL = "HuggingFaceTB/SmolLM3-3B"
SCORES_PATH = Path(__file__).parent / "large-probe-scores.jsonl.gz"
FOLD_COUNT = 3
# These limits only save time.
EVERYDAY_TASK_COUNT, FURTHER_SMALL_MODEL_GROUP_COUNT = 194, 70
MAX_PASSING, MAX_FAILING, MAX_CHARACTERS = 3, 2, 700  # programs of a group, and the length of each


def compute_program_key(task, code):
    return compute_digest(task.prompt, code)[:16]


def reduce_groups(groups):
    """Return a few distinct programs of each task's first group that has both verdicts."""
    reduced = {}
    for group in filter(selection_groups.has_both_verdicts, groups):
        task, distinct = group[0].task, group_candidates(group)[group[0].task]
        random.Random(task.task_id).shuffle(codes := list(distinct))
        short = [distinct[code] for code in codes if len(code) < MAX_CHARACTERS]
        passing, failing = ([sample for sample in short if sample.passed is verdict] for verdict in (True, False))
        if passing and failing:
            reduced.setdefault(task.task_id, passing[:MAX_PASSING] + failing[:MAX_FAILING])
    return list(reduced.values())


def read_further_small_model_groups(data_directory, excluded_ids):
    """The default model's samples on the MBPP tasks that are not in MBPP+."""
    plus_tasks = load_tasks(data_directory / "tasks/MbppPlus-v0.2.0.jsonl.gz")
    excluded_ids = excluded_ids | {task.task_id for task in plus_tasks}
    tasks = load_tasks(data_directory / "tasks/mbpp-full.jsonl.gz")
    samples = load_samples(Path(__file__).parent / "granite-mbpp.jsonl.gz", tasks)
    kept = (sample for sample in samples if sample.passed is not None and sample.task.task_id not in excluded_ids)
    return selection_groups.shuffle_groups(selection_groups.split_by_task_and_author(kept))


def read_training_samples(data_directory):
    """Return the bundled corpus, without some everyday tasks, and the real samples."""
    everyday_ids = [task["id"] for split in ("train", "validation") for task in everyday_corpus.read_tasks(split)]
    skipped_ids = set(sorted(everyday_ids, key=lambda name: hashlib.md5(name.encode()).digest())[EVERYDAY_TASK_COUNT:])
    corpus = [sample for sample in load_corpus() if sample.task.task_id not in skipped_ids]
    ambiguous_ids, mbpp = selection_groups.find_ambiguous_tasks(), selection_groups.read_mbpp_groups(data_directory)
    groups = reduce_groups(group for group in mbpp if group[0].task.task_id not in ambiguous_ids)
    groups += reduce_groups(selection_groups.read_small_model_groups(data_directory))
    further = read_further_small_model_groups(data_directory, {group[0].task.task_id for group in groups})
    groups += reduce_groups(further)[:FURTHER_SMALL_MODEL_GROUP_COUNT]
    return corpus, [sample for group in groups for sample in group]


def score_out_of_fold(samples, scored_samples, engine):
    """Yield a row for each of `scored_samples`, from a probe that was fitted on the other tasks of `samples`."""
    task_ids = [sample.task.task_id for sample in samples]
    families = ["/".join(task_id.split("/")[:2]) for task_id in task_ids]  # a contrast's two tasks share a fold
    fold_by_id = dict(zip(task_ids, assign_folds(families, FOLD_COUNT), strict=True))
    for fold in range(FOLD_COUNT):
        probe = fit([sample for sample in samples if fold_by_id[sample.task.task_id] != fold], engine, method="review")
        groups = group_candidates(sample for sample in scored_samples if fold_by_id.get(sample.task.task_id) == fold)
        programs = [(code, sample) for group in groups.values() for code, sample in group.items()]
        scores = Ranker(probe, engine).scorer.score_samples([sample for _, sample in programs])
        for (code, sample), score in zip(programs, scores, strict=True):
            yield {
                "key": compute_program_key(sample.task, code),
                "activations": round(score.components["activations"], 4),
            }


def main(data_directory, engine):
    corpus, real_samples = read_training_samples(data_directory)
    probe = fit(corpus + real_samples, engine, method="review")
    probe.save(BUNDLED_PROBES["large"])
    print(probe.card.sources, probe.card.held_out, flush=True)
    everyday = [sample for group in selection_groups.read_everyday_groups("train", "validation") for sample in group]
    write_rows(SCORES_PATH, list(score_out_of_fold(corpus + real_samples, everyday + real_samples, engine)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Engine(MODEL, dtype="fastest"))
