"""Step probes and their controls, fitted on one split of the tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

from latentcode.agents.activations import StepActivations
from latentcode.probes.classification import bootstrap_auc
from latentcode.probes.logistic import fit_logistic
from latentcode.stats.bootstrap import Estimate
from latentcode.stats.metrics import compute_auc
from latentcode.stats.splits import assign_folds

MIN_TASKS_PER_LABEL = 5  # for a probe to be fitted or an AUC to be reported
_TEXT_FEATURE_COUNT = 1024


@dataclass(frozen=True, eq=False)
class StepSplit:
    """Boolean masks over steps, which split the tasks 70/15/15."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @classmethod
    def from_steps(cls, steps: StepActivations, seed: int) -> StepSplit:
        """Return the split of `steps` for `seed`."""
        folds = assign_folds(steps.task_ids.tolist(), 20, seed)
        validation, test = np.isin(folds, (1, 8, 15)), np.isin(folds, (2, 9, 16))
        return cls(~validation & ~test, validation, test)

    def restrict_to(self, mask: np.ndarray) -> StepSplit:
        """Return the split of the steps in `mask` alone."""
        return StepSplit(self.train & mask, self.validation & mask, self.test & mask)


@dataclass(frozen=True, eq=False)
class StepProbes:
    """One logistic probe for each target."""

    layers: np.ndarray  # the layer selected for each target
    weights: np.ndarray  # [width + 1, targets]
    logits_by_layer: dict[int, np.ndarray]  # every layer's logits, [steps, targets]

    @classmethod
    def fit(cls, steps: StepActivations, labels: np.ndarray, split: StepSplit) -> StepProbes:
        """Fit `labels`, [steps, targets], at every layer, and select each target's layer on the validation `split`."""

        def read_blocks(layer: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            return ((states, labels[rows]) for states, rows in steps.read_blocks(layer, split.train))

        fitted = [fit_logistic(partial(read_blocks, layer)) for layer in steps.layers]
        by_layer = {layer: steps.compute_logits(layer, fitted[index]) for index, layer in enumerate(steps.layers)}
        aucs = [
            [compute_masked_auc(logits[:, column], target, split.validation) for column, target in enumerate(labels.T)]
            for logits in by_layer.values()
        ]
        best = len(fitted) - 1 - np.argmax(aucs[::-1], 0)  # ties go to the deepest
        best_weights = np.column_stack([fitted[index][:, column] for column, index in enumerate(best)])
        return cls(np.array(steps.layers)[best], best_weights, by_layer)

    def compute_logits(self, steps: StepActivations) -> np.ndarray:
        """Return the logits of `steps`, as [steps, targets]."""
        return compute_probe_logits(steps, self.layers.tolist(), self.weights)


def compute_probe_logits(steps: StepActivations, layers: Sequence[int], weights: np.ndarray) -> np.ndarray:
    """Return [steps, targets] logits, applying each column of `weights` at the corresponding one of `layers`."""
    by_layer = {layer: steps.compute_logits(layer, weights) for layer in set(layers)}
    return np.column_stack([by_layer[layer][:, column] for column, layer in enumerate(layers)])


def compute_control_features(steps: StepActivations) -> dict[str, np.ndarray]:
    """Return the features of `steps` for each control. None uses the step's own activations."""
    positions = zip(steps.run_indexes, steps.step_indexes, strict=True)
    texts = (steps.runs[run].get_step_text(step) for run, step in positions)
    vectorizer = HashingVectorizer(n_features=_TEXT_FEATURE_COUNT, binary=True, alternate_sign=False, dtype=np.float32)
    position = np.column_stack([steps.step_indexes, np.log1p(steps.step_indexes)]).astype(np.float32)
    return {
        "position": position,
        "prompt only": steps.prompt_activations[steps.run_indexes, len(steps.layers) // 2],
        "text": vectorizer.transform(texts).toarray(),
    }


def fit_control(features: np.ndarray, labels: np.ndarray, split: StepSplit) -> np.ndarray:
    """Return the logistic weights that predict `labels` from `features` on the training part of `split`."""
    return fit_logistic(lambda: [(features[split.train], labels[split.train])])


def shuffle_labels(steps: StepActivations, labels: np.ndarray, split: StepSplit, seed: int) -> np.ndarray:
    """Give each training run of `split` another run's `labels`, step by step. Validation and test labels are kept."""
    rows = steps.split_by_run(split.train)
    order, shuffled = np.random.default_rng(seed).permutation(len(rows)), labels.copy()
    for target, source in zip(order, np.roll(order, 1), strict=True):
        shuffled[rows[target]] = labels[rows[source][np.minimum(np.arange(len(rows[target])), len(rows[source]) - 1)]]
    return shuffled


def has_enough_tasks(labels: np.ndarray, mask: np.ndarray, tasks: np.ndarray) -> bool:
    """Return whether the steps in `mask` include `MIN_TASKS_PER_LABEL` of `tasks` with each value of `labels`."""
    return all(len(set(tasks[mask & (labels == value)])) >= MIN_TASKS_PER_LABEL for value in (0, 1))


def compute_masked_auc(scores: np.ndarray, labels: np.ndarray, mask: np.ndarray) -> float:
    """Return the AUC of `scores` on the steps in `mask` that have `labels`, or 0.5 if only one label occurs."""
    mask = mask & ~np.isnan(labels)
    return compute_auc(scores[mask], labels[mask] == 1) if len(set(labels[mask])) == 2 else 0.5


def estimate_masked_auc(
    scores: np.ndarray, labels: np.ndarray, mask: np.ndarray, tasks: np.ndarray, baseline: np.ndarray | None = None
) -> Estimate:
    """Return the AUC of `scores` on the labeled steps in `mask`, with an interval that resamples `tasks`.

    With `baseline`, return the paired difference from the AUC of those scores.
    """
    mask = mask & ~np.isnan(labels)
    signed_scores = [(1, scores)] if baseline is None else [(1, scores), (-1, baseline)]
    terms = [(sign, values[mask], labels[mask] == 1) for sign, values in signed_scores]
    return bootstrap_auc(terms, np.unique(tasks[mask], return_inverse=True)[1], 1000)
