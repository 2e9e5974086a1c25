"""The small network that turns a search's disagreements into each program's odds of being correct."""

from functools import cache

import numpy as np
from safetensors.numpy import load_file

from latentcode.settings import BUNDLED_DIRECTORY

WEIGHTS_PATH = BUNDLED_DIRECTORY / "execution.safetensors"


def compute_execution_logits(
    disagreement_features: np.ndarray, programs: np.ndarray, program_features: np.ndarray
) -> np.ndarray:
    """Return a logit for each row of `program_features`, averaged over the bundled ensemble.

    Each row of `disagreement_features` gives a few risks for the program that `programs` names. A program's total
    and greatest risks, with its own features, are weighed linearly. `training/fit_selection.py` fits the weights.
    """
    weights = _load_weights()
    member_count, _, risk_count = weights["risk_weight"].shape
    totals, maxima = np.zeros((2, len(program_features), member_count, risk_count))
    if len(programs):
        hidden = np.tanh(disagreement_features @ weights["hidden_weight"] + weights["hidden_bias"])
        risks = np.logaddexp(0, hidden @ weights["risk_weight"] + weights["risk_bias"]).swapaxes(0, 1)
        np.add.at(totals, programs, risks)
        np.maximum.at(maxima, programs, risks)
    shared = np.repeat(program_features[:, None], member_count, axis=1)
    features = np.concatenate([np.log1p(totals), maxima, shared], axis=2)
    return ((features * weights["output_weight"]).sum(2) + weights["output_bias"]).mean(1)


@cache
def _load_weights() -> dict[str, np.ndarray]:
    return load_file(WEIGHTS_PATH)
