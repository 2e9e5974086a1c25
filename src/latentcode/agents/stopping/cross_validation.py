"""Score runs with weights, and stop them at thresholds, that were fitted without their repository."""

from collections.abc import Sequence

import numpy as np

from latentcode.agents.stopping.features import RunFeatures
from latentcode.agents.stopping.regression import EXPONENT, compute_scores, fit_weights, predict_run
from latentcode.agents.stopping.savings import StoppingRule, assign_repository_folds, calibrate_threshold, compute_peaks
from latentcode.errors import InputError


class CrossValidation:
    """The weights for `runs`, each fitted once without some folds of repositories."""

    def __init__(self, runs: Sequence[RunFeatures]) -> None:
        self.runs, self.folds = runs, assign_repository_folds([run.task_id for run in runs])
        self._weights: dict[frozenset[int], np.ndarray] = {}

    def get_weights(self, *excluded_folds: int) -> np.ndarray:
        """Return the weights fitted without `excluded_folds`. Raises `InputError` if only one outcome remains."""
        if (key := frozenset(excluded_folds)) not in self._weights:
            runs = [run for run, fold in zip(self.runs, self.folds, strict=True) if fold not in key]
            if len({run.resolved for run in runs if len(run.signals) > 1}) < 2:
                raise InputError(
                    "Cross-validation needs resolved and unresolved runs, of two steps or more, from at least three "
                    "folds of tasks or repositories. Add runs, or use `latentcode agent calibrate`, which needs fewer."
                )
            self._weights[key] = fit_weights(runs)
        return self._weights[key]

    def predict_held_out(self, index: int, *excluded_folds: int) -> np.ndarray:
        """Return the predictions for run `index`, from weights fitted without its own fold and `excluded_folds`."""
        return predict_run(self.get_weights(self.folds[index], *excluded_folds), self.runs[index])

    def build_held_out_rule(self, indexes: Sequence[int], loss: float, exponent: float = EXPONENT) -> StoppingRule:
        """Return the rule on the runs at `indexes`, which are one agent's.

        A fold's threshold is calibrated to `loss` by a nested cross-validation, which sees no run of that fold.
        """

        def score_run(index: int, *excluded_folds: int) -> np.ndarray:
            return compute_scores(self.predict_held_out(index, *excluded_folds), exponent)

        resolved, folds, thresholds = [index for index in indexes if self.runs[index].resolved], self.folds[indexes], {}
        for fold in set(folds):
            scores = [score_run(index, fold) for index in resolved if self.folds[index] != fold]
            thresholds[fold] = calibrate_threshold(compute_peaks(scores), loss)
        return StoppingRule(list(map(score_run, indexes)), np.array([thresholds[fold] for fold in folds]))
