"""How often `--explain` puts a mutant's faulty line first, or in the top three, on unseen tasks."""

from collections import defaultdict

import numpy as np
from common import parse_arguments

from latentcode import Ranker, Sample, Sandbox, load_tasks, mutate
from latentcode.languages import PYTHON, extract_sample_code, get_entry_point, normalize_sample
from latentcode.ranking.attribution import compute_line_attributions
from latentcode.stats.bootstrap import bootstrap_mean
from latentcode.stats.splits import shuffle_keys

MIN_LINE_COUNT = 5  # with fewer, the top three says little


def compute_top_k_probability(attributions, faulty_index, count):
    differences = attributions - attributions[faulty_index]
    return np.clip((count - (differences > 0).sum()) / (differences == 0).sum(), 0, 1)


def main():
    options = parse_arguments(__doc__, file="HumanEval.jsonl.gz", tasks=100, mutants=4, probe="large", dtype="fastest")
    ranker = Ranker.load(options.probe, dtype=options.dtype)
    unseen = {
        task.task_id: task
        for task in ranker.probe.filter_unseen_tasks(list(load_tasks(options.data / "tasks" / options.file)))
    }
    task_ids = [
        name
        for name, task in unseen.items()
        if normalize_sample(Sample(task, task.canonical_solution, is_completion=True)).code.count("\n")
        >= MIN_LINE_COUNT
    ]
    with Sandbox() as sandbox:
        mutation_result = mutate(
            [unseen[name] for name in shuffle_keys(task_ids)[: options.tasks]], sandbox, options.mutants
        )
    mutants = [mutant for mutant in mutation_result.killed if mutant.operator != "SD"]  # a deleted line cannot be shown
    mutants = [mutant for mutant in mutants if normalize_sample(Sample(mutant.task, mutant.code)).code]
    hits = defaultdict(lambda: defaultdict(list))
    samples = [Sample(mutant.task, mutant.code) for mutant in mutants]
    for mutant, sample, by_line in zip(
        mutants, samples, compute_line_attributions(ranker.engine, ranker.probe, samples), strict=True
    ):
        first_lines = [
            lines[0]
            for lines in PYTHON.map_source_lines(extract_sample_code(sample), get_entry_point(sample.task)).values()
        ]
        faulty_index = max((index for index, line in enumerate(first_lines) if line <= mutant.line), default=0)
        explained = np.array([by_line[line] for line in first_lines])
        for name, attributions in (("--explain", explained), ("chance", np.zeros(len(explained)))):
            hits[name][mutant.task].append(
                [compute_top_k_probability(attributions, faulty_index, count) for count in (1, 3)]
            )
    print(f"{len(mutants)} mutants of {len(hits['chance'])} tasks")
    for name, by_task in hits.items():
        top1, top3 = np.transpose([np.mean(values, 0) for values in by_task.values()])
        print(f"{name:25} first {bootstrap_mean(top1)}   top three {bootstrap_mean(top3)}")


if __name__ == "__main__":
    main()
