"""Predict, after each step, a run's expected remaining length and the probability that it is resolved.

Every step has its own remaining length, but the steps of a run share one outcome. So the length is regressed on all
inputs, and the outcome on the predicted total length, with the other inputs shrunk unless they clearly predict it.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, log_expit

from latentcode.agents.stopping.features import RunFeatures
from latentcode.agents.stopping.signals import SIGNALS

EXPONENT = 2.0
_STEPS, _LENGTH = SIGNALS.index("steps"), SIGNALS.index("length")
_KNOTS = np.log1p([4, 16, 48])  # the signals' weights are interpolated between these step counts
_ROW_OFFSETS = np.cumsum([len(SIGNALS), 1, len(_KNOTS) * (1 + len(SIGNALS))])
_COMPONENT_COUNT = 16  # principal components of the task's activations, and as many of the latest turns'
# Sample weights sum to the run count. A standardized input that is multiplied by a scale has a normal prior with a
# standard deviation of scale / sqrt(penalty).
_L2_PENALTY = 40.0
_COMPONENT_SCALE, _STEPS_SCALE, _TOTAL_SCALE = 0.4, 3.0, 10.0
_OUTCOME_SCALES = (0.25, 1.0, 4.0)  # of the outcome's other inputs; the marginal likelihood selects one
_MAX_DEVIATIONS = 2.5  # signals are clipped, as one outlier would otherwise stop a run by extrapolation
_HALF_WEIGHT_STEP = 10


def fit_weights(runs: Sequence[RunFeatures]) -> np.ndarray:
    """Fit a gamma regression of the remaining length and a logistic regression of the outcome on `runs`.

    Returns:
        Two columns. The first rows are the bounds of `SIGNALS`. The others are weights for the outcome's logit and the
        logarithm of the remaining length: of the logarithm of the predicted total length; of a bias and `SIGNALS` at
        each knot; and of the activations, if `runs` have them.
    """
    from sklearn.linear_model import GammaRegressor

    # A last step is excluded: the monitor decides only while a run continues.
    step_counts = [len(run.signals) - 1 for run in runs]
    signals = np.concatenate([run.signals[:-1] for run in runs])
    outcomes = np.repeat([bool(run.resolved) for run in runs], step_counts)
    remaining = np.concatenate([run.get_remaining_costs("transcript")[:-1] for run in runs]).clip(min=1)
    # A weight may depend on the step's index, but not on the run's length, which would bias both predictions.
    sample_weights = 1 / (_HALF_WEIGHT_STEP + np.concatenate([np.arange(count) for count in step_counts]))
    sample_weights *= len(runs) / sample_weights.sum()
    components, projection = _fit_components(runs)
    scales = np.repeat([1, _COMPONENT_SCALE], [len(SIGNALS), components.shape[1]])
    bounds = signals.mean(0) + np.outer([-_MAX_DEVIATIONS, _MAX_DEVIATIONS], signals.std(0))
    inputs, means, factors = _standardize_columns(np.hstack([signals.clip(*bounds), components]), scales)

    basis = _interpolate_knots(signals)
    deviations = (basis[:, :, None] * inputs[:, None, : len(SIGNALS)]).reshape(len(inputs), -1)
    regressor = GammaRegressor(alpha=_L2_PENALTY / len(runs), solver="newton-cholesky")
    regressor.fit(length_inputs := np.hstack([inputs, deviations]), remaining, sample_weights)
    totals = np.logaddexp(signals[:, _LENGTH], np.log(regressor.predict(length_inputs)))
    total_inputs, total_mean, total_factor = _standardize_columns(totals[:, None], _TOTAL_SCALE)
    outcome_bias, outcome_weights = _fit_outcome(np.hstack([total_inputs, inputs]), outcomes, sample_weights)

    # The standardization and the projection are folded into weights on the raw inputs.
    total_weight = np.array([outcome_weights[0] * total_factor[0], 0])
    shared = np.column_stack([outcome_weights[1:], regressor.coef_[: inputs.shape[1]]])
    intercepts = np.array([outcome_bias, regressor.intercept_]) - total_weight * total_mean
    rows = [bounds.T, total_weight]
    for deviation in regressor.coef_[inputs.shape[1] :].reshape(len(_KNOTS), -1):
        weights = shared.copy()
        weights[: len(SIGNALS), 1] += deviation
        weights *= factors[:, None]
        rows += [intercepts - means @ weights, weights[: len(SIGNALS)]]
    return np.vstack([*rows, projection @ weights[len(SIGNALS) :]])


def compute_predictions(weights: np.ndarray, signals: np.ndarray, activations: np.ndarray | None) -> np.ndarray:
    """Return the outcome's logit and the logarithm of the remaining length, [steps, 2], for each row of the inputs."""
    bounds, total_weight, signal_weights, probe_weights = np.split(weights, _ROW_OFFSETS)
    inputs = _interpolate_knots(signals)[:, :, None] * np.insert(signals.clip(*bounds.T), 0, 1, axis=1)[:, None]
    predictions = inputs.reshape(len(signals), -1) @ signal_weights
    if activations is not None:
        predictions += activations @ probe_weights
    return predictions + np.logaddexp(signals[:, _LENGTH], predictions[:, 1])[:, None] * total_weight


def predict_run(weights: np.ndarray, run: RunFeatures) -> np.ndarray:
    """Return `compute_predictions` for each step of `run`."""
    activations = None if run.activations is None else run.activations[run.window_indexes]
    return compute_predictions(weights, run.signals, activations)


def compute_scores(predictions: np.ndarray, exponent: float = EXPONENT) -> np.ndarray:
    """Return log(remaining length / probability of success ** `exponent`) for each row of `predictions`.

    With an `exponent` of 1, this is the length that a stop saves for each resolved run that it loses. A larger one
    waits for more evidence of failure, which approximates the value of being able to stop later.
    """
    return predictions[:, 1] - exponent * log_expit(predictions[:, 0])


def _fit_outcome(inputs: np.ndarray, outcomes: np.ndarray, sample_weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the logistic bias and weights at the scale whose marginal likelihood (by Laplace) is highest.

    The first column of `inputs` is the predicted total length, and `SIGNALS` follow it.
    """
    from sklearn.linear_model import LogisticRegression

    candidates = []
    for scale in _OUTCOME_SCALES:
        scales = np.full(inputs.shape[1], scale)
        scales[[0, 1 + _STEPS]] = 1, _STEPS_SCALE
        classifier = LogisticRegression(alpha=_L2_PENALTY, solver="newton-cholesky")
        logits = classifier.fit(scaled := inputs * scales, outcomes, sample_weights).decision_function(scaled)
        hessian = (scaled.T * (sample_weights * expit(logits) * expit(-logits))) @ scaled
        complexity = np.linalg.slogdet(np.eye(len(scales)) + hessian / _L2_PENALTY).logabsdet
        log_likelihood = sample_weights @ log_expit(np.where(outcomes, logits, -logits))
        log_evidence = log_likelihood - (_L2_PENALTY * np.square(classifier.coef_).sum() + complexity) / 2
        candidates.append((log_evidence, classifier.intercept_[0], classifier.coef_[0] * scales))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _interpolate_knots(signals: np.ndarray) -> np.ndarray:
    """Return each knot's share of the weights at each row of `signals`, [steps, knots]."""
    return np.column_stack([np.interp(signals[:, _STEPS], _KNOTS, shares) for shares in np.eye(len(_KNOTS))])


def _standardize_columns(values: np.ndarray, scales: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(values - means) * factors`, whose columns have the standard deviations `scales`, and both operands."""
    means, deviations = values.mean(0), values.std(0)
    factors = scales / np.where(deviations > 1e-4, deviations, np.inf)  # a constant column gets no weight
    return (values - means) * factors, means, factors


def _fit_components(runs: Sequence[RunFeatures]) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal components of the activations at each step but the last, and the projection onto them."""
    from scipy.linalg import block_diag
    from sklearn.utils.extmath import randomized_svd

    if not (activations := [run.activations for run in runs if run.activations is not None]):
        return np.empty((sum(len(run.signals) - 1 for run in runs), 0)), np.empty((0, 0))
    width, blocks = activations[0].shape[1] // 2, []
    for rows in (np.array([run[0, :width] for run in activations]), np.concatenate(activations)[:, width:]):
        standardized, _, factors = _standardize_columns(rows, 1)
        _, singular_values, axes = randomized_svd(standardized, _COMPONENT_COUNT, n_iter=3, random_state=0)
        blocks.append((axes[singular_values > 1e-3 * singular_values[0]] * factors).T)
    projection = block_diag(*blocks)
    components = [(rows @ projection)[run.window_indexes[:-1]] for run, rows in zip(runs, activations, strict=True)]
    return np.concatenate(components), projection
