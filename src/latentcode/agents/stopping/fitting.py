"""`agent fit-monitor` and `agent calibrate`: a run monitor's weights and threshold, from one agent's runs."""

import math
from collections.abc import Sequence

from latentcode.agents.stopping.cross_validation import CrossValidation
from latentcode.agents.stopping.features import COSTS, RunFeatures, add_activations
from latentcode.agents.stopping.regression import compute_scores, predict_run
from latentcode.agents.stopping.run_monitor import RunMonitor, RunMonitorMetadata, WindowProbe
from latentcode.agents.stopping.savings import (
    RuleResult,
    Scores,
    StoppingRule,
    calibrate_threshold,
    compare_with_limits,
    compute_peaks,
)
from latentcode.agents.stopping.windows import select_probe_layer
from latentcode.agents.trajectories import AgentRun
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.probes.serialization import ModelIdentity

_MIN_UNRESOLVED_RUNS = 10


def fit_run_monitor(runs: Sequence[AgentRun], engine: Engine | None = None, *, loss: float = 0.05) -> RunMonitor:
    """Fit a monitor on `runs`, and calibrate its threshold on their cross-validated scores.

    Args:
        runs: One agent's runs. Those without an outcome or a step are ignored.
        engine: The model that the probe reads windows with. If None, the monitor uses the transcript signals alone.
        loss: The probability of stopping a run that would be resolved.

    Returns:
        The monitor. `card.held_out` compares it with limits, by nested cross-validation over repositories.

    Raises:
        InputError: `loss` is not in (0, 0.5], or too few runs have each outcome.
    """
    graded = [run for run in runs if run.steps and run.resolved is not None]
    resolved_count, required_count = sum(bool(run.resolved) for run in graded), _count_required_runs(loss)
    if resolved_count < required_count or len(graded) - resolved_count < _MIN_UNRESOLVED_RUNS:
        raise InputError(
            f"Fitting with loss={loss:g} needs {required_count} resolved and {_MIN_UNRESOLVED_RUNS} unresolved runs, "
            f"got {resolved_count} and {len(graded) - resolved_count}. Import more runs with their reports, or use "
            "`latentcode agent calibrate`, which needs no outcomes."
        )
    features, probe = [RunFeatures.from_run(run) for run in graded], None
    if engine:
        probe = WindowProbe(model=ModelIdentity.from_engine(engine), layer=select_probe_layer(engine.layer_count))
        features = add_activations(features, engine, probe.layer)
    validation = CrossValidation(features)
    rule = validation.build_held_out_rule(range(len(features)), loss)
    metadata = RunMonitorMetadata(
        probe=probe,
        tasks=sorted({run.task_id for run in graded}),
        loss=loss,
        threshold=_compute_threshold(features, rule.scores, loss),
        held_out=_evaluate_rule(features, rule, loss),
    )
    return RunMonitor(metadata, validation.get_weights())


def calibrate_run_monitor(
    monitor: RunMonitor, runs: Sequence[AgentRun], engine: Engine | None = None, *, loss: float = 0.05
) -> RunMonitor:
    """Return `monitor` with a threshold for the agent that generated `runs`. Its weights do not change.

    Args:
        monitor: The monitor.
        runs: Runs that were not stopped early. A run without an outcome counts as resolved, so with no outcomes the
            threshold stops the fraction `loss` of all runs.
        engine: The probe's model. By default, `monitor.load_engine()`.
        loss: The probability of stopping a run that would be resolved.

    Returns:
        The monitor. If the runs have both outcomes, `card.held_out` compares it with limits on them.

    Raises:
        InputError: `loss` is not in (0, 0.5], the runs are too few for it, or `engine` is not the probe's model.
    """
    usable_count = sum(bool(run.steps) and run.resolved is not False for run in runs)
    if usable_count < (required_count := _count_required_runs(loss)):
        raise InputError(
            f"Calibrating to loss={loss:g} needs {required_count} runs that are resolved or have no outcome, got "
            f"{usable_count}. Add runs, or raise the loss."
        )
    features = monitor.extract_features(runs, engine)
    scores = [compute_scores(predict_run(monitor.weights, run)) for run in features]
    threshold, held_out = _compute_threshold(features, scores, loss), []
    indexes = [index for index, run in enumerate(features) if run.resolved is not None]
    if len({features[index].resolved for index in indexes}) == 2:
        graded = [features[index] for index in indexes]
        rule = StoppingRule.from_scores(graded, [scores[index] for index in indexes], loss)
        held_out = _evaluate_rule(graded, rule, loss)
    changes = {"loss": loss, "threshold": threshold, "held_out": held_out}
    return RunMonitor(monitor.card.model_copy(update=changes), monitor.weights)


def _count_required_runs(loss: float) -> int:
    """Return the number of runs from which `calibrate_threshold` is finite."""
    if not 0 < loss <= 0.5:
        raise InputError(f"loss must be in (0, 0.5], got {loss}.")
    return math.ceil(1 / loss - 1e-9) - 1


def _compute_threshold(runs: Sequence[RunFeatures], scores: Scores, loss: float) -> float:
    threshold = calibrate_threshold(compute_peaks(scores)[[run.resolved is not False for run in runs]], loss)
    if not math.isfinite(threshold):
        raise InputError("Nearly all runs have one step, so no threshold can be set. Give longer runs.")
    return threshold


def _evaluate_rule(runs: Sequence[RunFeatures], rule: StoppingRule, loss: float) -> list[RuleResult]:
    return [result for cost in COSTS for result in compare_with_limits([(runs, rule)], cost, loss)]
