"""The scalar features that a probe uses besides activations. None runs the program or depends on other candidates."""

import numpy as np

from latentcode.data.tasks import Task
from latentcode.languages import get_language

FEATURE_NAMES = ("mean_logprob", "undefined_name", "no_entry_point", "no_result")


def compute_features(task: Task, code: str, logprobs: np.ndarray) -> np.ndarray:
    """Return a value for each of `FEATURE_NAMES`, for `code` as a solution to `task` and its tokens' `logprobs`."""
    values = {"mean_logprob": logprobs.mean() if len(logprobs) else 0} | get_language(task).compute_features(code, task)
    return np.array([values.get(name, 0) for name in FEATURE_NAMES], float)
