"""The groups of labeled candidates on which selection is fitted and tested. A group is what one `rank` call gets."""

import gzip
import hashlib
import json
import random
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import everyday_corpus
import modern_samples

from latentcode import Sample, Task, load_samples, load_tasks

MAX_MIXED_GROUPS_PER_TASK, UNIFORM_GROUP_SHARE, AS_ASKED_SHARE = 2, 0.6, 0.35


def has_both_verdicts(group):
    return len({sample.passed for sample in group}) == 2


def split_by_task_and_author(samples):
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.task, sample.author].append(sample)
    return list(groups.values())


def shuffle_groups(groups):
    """Return `groups` in a seeded order in which a task's groups are adjacent, so that any prefix is a fair subset."""

    def compute_order(group):
        texts = group[0].task.task_id, group[0].task.task_id + group[0].author
        return [hashlib.sha256(text.encode()).digest() for text in texts]

    return sorted(groups, key=compute_order)


def read_everyday_groups(*splits):
    tasks = [task for split in splits for task in everyday_corpus.read_tasks(split)]
    return shuffle_groups(
        [Sample(Task(**everyday_corpus.make_task_row(task)), row["solution"], row["passed"]) for row in rows]
        for task in tasks
        for rows in [everyday_corpus.make_sample_rows(task)]
    )


def read_humaneval_groups(data_directory):
    """For testing only: each recent model's ten samples of each task."""
    return shuffle_groups(split_by_task_and_author(modern_samples.read_labeled_samples(data_directory, "humaneval")))


def read_mbpp_groups(data_directory):
    """Recent models' samples. Some groups get the task as the models saw it, which has no example."""
    with gzip.open(data_directory / "samples/modern/mbpp-as-asked.jsonl.gz") as lines:
        prompts = {row["task_id"]: row["prompt"] for row in map(json.loads, lines)}
    by_task = defaultdict(list)
    for group in shuffle_groups(split_by_task_and_author(modern_samples.read_labeled_samples(data_directory, "mbpp"))):
        by_task[group[0].task].append(group)
    selected = []
    for task, groups in by_task.items():
        rng = random.Random(task.task_id)
        uniform = [group for group in groups if not has_both_verdicts(group)][: rng.random() < UNIFORM_GROUP_SHARE]
        for group in list(filter(has_both_verdicts, groups))[:MAX_MIXED_GROUPS_PER_TASK] + uniform:
            shown = replace(task, prompt=prompts[task.task_id]) if rng.random() < AS_ASKED_SHARE else task
            selected.append([replace(sample, task=shown) for sample in group])
    return selected


def find_ambiguous_tasks():
    """Return the ids of the MBPP tasks that most programs of fifteen models fail: their descriptions mislead."""
    rows = [row for task_id, row in modern_samples.read_verdicts().items() if task_id.startswith("Mbpp/")]
    return {row["task_id"] for row in rows if len(row["passed"]) < 0.4 * (len(row["passed"]) + len(row["failed"]))}


def read_small_model_groups(data_directory):
    """The default model's own samples, on MBPP tasks that the bundled probe never saw."""
    tasks = load_tasks(data_directory / "tasks/mbpp-full.jsonl.gz")
    samples = load_samples(Path(__file__).parent / "granite-mbpp-held-out.jsonl.gz", tasks)
    return shuffle_groups(split_by_task_and_author(sample for sample in samples if sample.passed is not None))


def read_training_groups(data_directory):
    """Return the groups to fit on, by source."""
    return {
        "everyday": read_everyday_groups("train", "validation"),
        "mbpp": read_mbpp_groups(data_directory),
        "small model": read_small_model_groups(data_directory),
    }
