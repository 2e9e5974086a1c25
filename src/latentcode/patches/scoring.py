"""Score patches without running them."""

from collections.abc import Sequence

import numpy as np

from latentcode.data.tasks import Task
from latentcode.patches.excerpts import Excerpt
from latentcode.probes.activations import build_passage, capture_passages
from latentcode.ranking.ranker import Ranker
from latentcode.scorers.consensus import compute_consensus

MAX_TASK_CHARACTERS = 1500
# In the order of their accuracy on the development tasks. The probe was fitted on whole programs, not on diffs.
SIGNAL_WEIGHTS = {"length": 1.0, "consensus": 0.5, "probe": 0.25}


def compute_probe_scores(ranker: Ranker, task: str, excerpts: Sequence[Excerpt]) -> list[float | None]:
    """Return the probe's score of each of `excerpts`, or None for one that exceeds the model's context length.

    The probe's static checks are left out, because they assume a whole program.
    """
    config, prompt = ranker.probe.card.recipe, Task("patch", task.strip()[:MAX_TASK_CHARACTERS])
    passages = [build_passage(ranker.engine, config, prompt, excerpt.text) for excerpt in excerpts]
    captures = capture_passages(ranker.engine, config, passages)
    scores = {index: ranker.probe.score_activations(activations) for index, activations in captures}
    return list(map(scores.get, range(len(excerpts))))


def compute_signals(excerpts: Sequence[Excerpt], probe_scores: Sequence[float | None]) -> list[dict[str, float]]:
    """Return the named signals of each of one task's `excerpts`. `length` counts the characters of changed code."""
    consensus_scores = compute_consensus([excerpt.changed_code for excerpt in excerpts])
    return [
        {"consensus": consensus.value or 0.0, "length": len(excerpt.changed_code)}
        | ({} if probe_score is None else {"probe": probe_score})
        for excerpt, consensus, probe_score in zip(excerpts, consensus_scores, probe_scores, strict=True)
    ]


def combine_signals(signals: Sequence[dict[str, float]]) -> list[float]:
    """Return, for each of one task's `signals`, the weighted sum of their z-scores. A missing signal counts as 0."""
    totals = np.zeros(len(signals))
    for name, weight in SIGNAL_WEIGHTS.items():
        indices = [index for index, values in enumerate(signals) if name in values]
        values = np.array([signals[index][name] for index in indices], float)
        values = np.log1p(values) if name == "length" else values
        if indices and values.std() > 1e-6:
            totals[indices] += weight * (values - values.mean()) / values.std()
    return totals.round(9).tolist()
