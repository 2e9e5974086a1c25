"""The baselines that a scorer is measured against."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from latentcode.data.samples import Sample
from latentcode.engine.engine import Engine
from latentcode.probes.activations import build_passage, capture_passages
from latentcode.probes.config import AS_WRITTEN, ProbeConfig
from latentcode.probes.ngrams import compute_ngram_features, fit_ngrams
from latentcode.scorers.base import CodeScorer
from latentcode.stats.splits import assign_folds

_FOLD_COUNT = 5


class LengthScorer(CodeScorer):
    """Prefers shorter programs."""

    def score_code(self, samples: Sequence[Sample], codes: Sequence[str]) -> list[float]:
        """Return the negated character count of each of `codes`."""
        return [-len(code) for code in codes]


@dataclass(frozen=True)
class LogprobScorer(CodeScorer):
    """Prefers the programs that `engine`'s model is likeliest to generate as its reply to the task."""

    engine: Engine

    def score_code(self, samples: Sequence[Sample], codes: Sequence[str]) -> list[float | None]:
        """Return the mean token log-probability of each of `codes`, or None if it exceeds the context length."""
        config = ProbeConfig(framing=AS_WRITTEN, readouts=(), layers=(), logprobs=True)
        passages = [build_passage(self.engine, config, samples[index].task, code) for index, code in enumerate(codes)]
        captures = dict(capture_passages(self.engine, config, passages))
        return [float(captures[index].logprobs.mean()) if index in captures else None for index in range(len(codes))]


class NgramScorer(CodeScorer):
    """Ridge regression on character n-grams, cross-validated by task on the graded samples that it is given.

    It thus knows their benchmark and authors, which a saved probe does not. With a single task every score is 0.
    """

    def score_code(self, samples: Sequence[Sample], codes: Sequence[str]) -> Iterable[float]:
        """Return out-of-fold predictions for `codes`. Only `samples` whose `passed` is set are used for training."""
        task_indices = {task: index for index, task in enumerate(dict.fromkeys(sample.task for sample in samples))}
        groups = np.array([task_indices[sample.task] for sample in samples])
        labels = np.array([sample.passed for sample in samples], float)
        features, folds = compute_ngram_features(codes), assign_folds(list(map(str, groups)), _FOLD_COUNT)
        scores = np.zeros(len(codes))
        for fold in range(_FOLD_COUNT):
            if (is_training := ~np.isnan(labels) & (folds != fold)).any():
                weights = fit_ngrams(features[is_training], labels[is_training], groups[is_training])
                scores[folds == fold] = features[folds == fold] @ weights
        return scores
