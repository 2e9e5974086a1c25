"""How often the correct program of a pair ranks first, by language, beside log-probability and length.

`--pairs own` reads the model-written pairs in language_pairs.toml, on which the design is settled. HumanEvalPack, the
default, is for evaluation only: each pair is a task's reference and its variant with one bug.
"""

import random
import tomllib
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import parse_arguments

from latentcode import Ranker, Sample, Task
from latentcode.data.io import read_rows
from latentcode.languages import normalize_sample
from latentcode.stats.rates import estimate_rate


def load_own_pairs():
    """Yield (correct sample, buggy sample) for each bug of each model-written task."""
    rows = tomllib.loads(Path(__file__).with_name("language_pairs.toml").read_text())["task"]
    for index, row in enumerate(rows):
        for old, new in row["bugs"]:
            task = Task(f"{index}: {new}", row["prompt"], language=row["language"])
            yield Sample(task, row["program"]), Sample(task, row["program"].replace(old, new))


def load_humanevalpack_pairs(data, languages, task_count, seed):
    """Yield (correct sample, buggy sample) for a seeded subset of `task_count` tasks in each language."""
    for language in languages:
        rows = [row for _, row in read_rows(data / f"tasks/humanevalpack-{language}.jsonl.gz")]
        for row in random.Random(f"{seed} {language}").sample(rows, len(rows))[:task_count]:
            task = Task(row["task_id"], row["prompt"], entry_point=row["entry_point"], language=language)
            yield tuple(Sample(task, row[key], is_completion=True) for key in ("canonical_solution", "buggy_solution"))


def compute_signals(ranker, result):
    """Return each scorer's value for one result. A program without a score comes last under all of them."""
    code = normalize_sample(result.sample).code
    logprob = result.components.get("mean_logprob", 0)
    signals = {
        "rank": -result.rank if result.rank else None,
        "score": result.score,
        "activations": result.components.get("activations"),
        "mean log-probability": logprob,
        "total log-probability": logprob * len(ranker.engine.chat.tokenizer.encode(code, add_special_tokens=False)),
        "longer": len(code),
    }
    if not ranker.probe.card.recipe.logprobs:
        signals = {name: value for name, value in signals.items() if "log-probability" not in name}
    return dict.fromkeys(signals, -np.inf) if result.score is None else signals


def main():
    options = parse_arguments(
        __doc__, pairs="humanevalpack", languages="js,cpp,rust", tasks=164, seed=0, probe="small", dtype="int8"
    )
    public_pairs = load_humanevalpack_pairs(options.data, options.languages.split(","), options.tasks, options.seed)
    pairs = list(load_own_pairs() if options.pairs == "own" else public_pairs)
    ranker = Ranker.load(options.probe, dtype=options.dtype)
    results = ranker.rank_samples([sample for pair in pairs for sample in pair])
    wins, task_keys = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for correct, buggy in zip(results[::2], results[1::2], strict=True):
        first, second = compute_signals(ranker, correct), compute_signals(ranker, buggy)
        for group in (correct.sample.task.language, "all"):
            task_keys[group].append(correct.sample.task.prompt_digest)
            for name in first:  # a tie counts as half, so the input order, which breaks ties of `rank`, gains nothing
                is_tie = first[name] == second[name] or (name == "rank" and correct.score == buggy.score)
                wins[group][name].append(0.5 if is_tie else float(first[name] > second[name]))
    for group in sorted(wins, key=lambda group: group == "all"):
        rates = (f"{name} {estimate_rate(values, task_keys[group])}" for name, values in wins[group].items())
        print(f"{group}, {len(task_keys[group])} pairs: {'; '.join(rates)}")
    for name, side in (("correct", results[::2]), ("buggy", results[1::2])):
        print(f"{name} programs without a score: {sum(result.score is None for result in side)}")


if __name__ == "__main__":
    main()
