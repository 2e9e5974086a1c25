"""Whether a user's own model gains from `fit`: SmolLM2-360M on its own samples, in five folds by task. Takes DATA."""

import sys
from pathlib import Path

import numpy as np

from latentcode import Engine, Ranker, fit, load_samples, load_tasks
from latentcode.languages import normalize_sample
from latentcode.probes.grouping import compute_group_aucs
from latentcode.stats.bootstrap import bootstrap_mean
from latentcode.stats.splits import assign_folds

tasks = load_tasks(f"{sys.argv[1]}/tasks/MbppPlus-v0.2.0.jsonl.gz")
graded = load_samples(Path(__file__).parent / "smollm2-mbpp.jsonl.gz", tasks)
distinct = {(sample.task, code): sample for sample in graded if (code := normalize_sample(sample).code)}.values()
mixed_tasks = {sample.task for sample in distinct if sample.passed}
mixed_tasks &= {sample.task for sample in distinct if not sample.passed}
samples = [sample for sample in distinct if sample.task in mixed_tasks]
task_ids = [sample.task.task_id for sample in samples]
folds, groups = assign_folds(task_ids, 5), np.unique(task_ids, return_inverse=True)[1]

engine = Engine("HuggingFaceTB/SmolLM2-360M-Instruct", dtype="bfloat16")
scores = np.zeros((len(samples), 4))
for fold in range(5):
    training, test = ([samples[row] for row in np.flatnonzero(mask)] for mask in (folds != fold, folds == fold))
    ridge_results = Ranker(fit(training, engine), engine).rank_samples(test)
    paper_results = Ranker(fit(training, engine, method="mean-difference", protocol="paper"), engine).rank_samples(test)
    scores[folds == fold] = [
        (ridge.score, ridge.components["activations"], ridge.components["mean_logprob"], paper.score)
        for ridge, paper in zip(ridge_results, paper_results, strict=True)
    ]

aucs = [compute_group_aucs(column, np.array([sample.passed for sample in samples]), groups) for column in scores.T]
print(f"{len(samples)} programs of {len(mixed_tasks)} tasks")
for name, values in zip(("probe", "hidden states alone", "log-probability", "the paper's method"), aucs, strict=True):
    print(f"{name:20} AUC {bootstrap_mean(values)}   probe's lead {bootstrap_mean(aucs[0] - values)}")
