"""`agent fit` and `agent watch`: saved probes of step properties and of the outcome, and early stopping."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

from latentcode.agents import probing
from latentcode.agents.activations import RESOLVED, TARGETS, StepActivations, capture_steps
from latentcode.agents.probing import StepProbes, StepSplit, estimate_masked_auc, has_enough_tasks
from latentcode.agents.trajectories import AgentRun
from latentcode.data.io import PathLike, Row
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.probes.serialization import ArtifactFormat, ModelIdentity
from latentcode.reporting import figures
from latentcode.reporting.document import Figure, Report, Section, Table, flatten_estimates

log = logging.getLogger(__name__)


class MonitorMetadata(BaseModel):
    """The metadata stored in an agent probe's file."""

    model: ModelIdentity
    layers: dict[str, int]  # by target, in the order of the weights' columns
    first_tokens: int | None
    loss: float  # the maximum fraction of resolved validation runs that the threshold stops
    threshold: float | None  # of the running mean of the outcome's logit
    tasks: list[str]  # fitted or validated on
    held_out: list[dict[str, Any]]
    stopping: list[dict[str, Any]]


_FORMAT = ArtifactFormat(MonitorMetadata, version=1, artifact_name="agent probe", fit_command="agent fit")


@dataclass(frozen=True, eq=False)
class Monitor:
    """One logistic probe for each target in `card.layers`."""

    card: MonitorMetadata
    weights: np.ndarray  # [width + 1, targets]

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.card.layers.values())))

    def compute_logits(self, activations: np.ndarray) -> np.ndarray:
        """Return one step's logit for each target, from its `activations`, [tokens, `layers`, width]."""
        features = activations.mean(0)[[self.layers.index(layer) for layer in self.card.layers.values()]]
        return np.vecdot(features, self.weights[:-1].T) + self.weights[-1]

    def compute_prediction(self, logits: Sequence[np.ndarray]) -> Row:
        """Return the last step's probabilities and the `stop` decision, from the `logits` of the steps so far."""
        row: Row = dict(zip(self.card.layers, expit(logits[-1]).tolist(), strict=True))
        if self.card.threshold is not None:
            row["stop"] = bool(np.mean(logits, 0)[list(self.card.layers).index(RESOLVED)] < self.card.threshold)
        return row

    def watch(self, runs: Sequence[AgentRun], engine: Engine, first_tokens: int | None = None) -> list[Row]:
        """Return a row of probabilities for each step of `runs` that ends within `first_tokens`.

        Raises:
            InputError: `engine` is not the probe's model, or no run is usable.
        """
        self.card.model.require_match(engine, "this agent probe", "agent fit")
        if seen := {run.task_id for run in runs} & set(self.card.tasks):
            log.warning("Scores are optimistic on the %d tasks used in fitting, such as %s.", len(seen), min(seen))
        if token_limit := first_tokens or self.card.first_tokens:
            log.info("Only the steps within the first %d tokens are read.", token_limit)
        with capture_steps(runs, engine, self.layers, token_limit) as steps:
            logits = probing.compute_probe_logits(steps, list(self.card.layers.values()), self.weights)
        run_starts = np.searchsorted(steps.run_indexes, steps.run_indexes)
        return [
            {"run": int(run) + 1, "task_id": steps.runs[run].task_id, "step": int(step) + 1}
            | self.compute_prediction(list(logits[run_starts[row] : row + 1]))
            | {"action": "; ".join(steps.runs[run].steps[step].actions)[:80]}
            for row, (run, step) in enumerate(zip(steps.run_indexes, steps.step_indexes, strict=True))
        ]

    def save(self, path: PathLike) -> None:
        """Write the probe to `path`, as one safetensors file."""
        _FORMAT.save(path, self.card, self.weights)

    @classmethod
    def load(cls, path: PathLike) -> Monitor:
        """Load the probe in `path`. Raises `InputError` if the file is not an agent probe."""
        return cls(*_FORMAT.load(path))


def fit_monitor(
    runs: Sequence[AgentRun],
    engine: Engine,
    *,
    layers: Sequence[int] = (),
    first_tokens: int | None = None,
    loss: float = 0.05,
    seed: int = 0,
) -> Monitor:
    """Fit a probe of each step property and of the outcome, and calibrate the stopping threshold.

    Args:
        runs: Runs with labels or outcomes.
        engine: The model whose activations are probed.
        layers: The candidate layers. By default, five evenly spaced ones.
        first_tokens: Use only the steps that end within this many tokens.
        loss: The maximum probability of stopping a run that would be resolved.
        seed: The seed of the task split.

    Raises:
        InputError: No target has enough tasks with each label.
    """
    if not any(run.resolved is not None or run.start_labels for run in runs):
        raise InputError("No run has labels or an outcome. Run `latentcode agent label`, or import them with reports.")
    with capture_steps(runs, engine, layers, first_tokens) as steps:
        split, tasks = StepSplit.from_steps(steps, seed), steps.task_ids
        names = [name for name in TARGETS if has_enough_tasks(steps.get_labels(name), split.train, tasks)]
        if not names:
            raise InputError(f"No target has {probing.MIN_TASKS_PER_LABEL} training tasks with each label. Add runs.")
        labels = np.column_stack([steps.get_labels(name) for name in names])
        probes = StepProbes.fit(steps, labels, split)
        logits = dict(zip(names, probes.compute_logits(steps).T, strict=True))

    def evaluate_target(name: str) -> Row:
        if name not in names or not has_enough_tasks(steps.get_labels(name), split.test, tasks):
            stage = "scored" if name in names else "fitted"
            return {"property": name, "note": f"not {stage}: too few tasks have each label"}
        auc = estimate_masked_auc(logits[name], steps.get_labels(name), split.test, tasks)
        return flatten_estimates({"property": name, "auc": auc})

    threshold, rules = calibrate_stop_rules(steps, logits[RESOLVED], split, loss) if RESOLVED in names else (None, [])
    metadata = MonitorMetadata(
        model=ModelIdentity.from_engine(engine),
        layers=dict(zip(names, probes.layers.tolist(), strict=True)),
        first_tokens=first_tokens,
        loss=loss,
        threshold=threshold,
        tasks=sorted(set(tasks[~split.test].tolist())),
        held_out=list(map(evaluate_target, TARGETS)),
        stopping=rules,
    )
    return Monitor(metadata, probes.weights)


def calibrate_stop_rules(
    steps: StepActivations, logits: np.ndarray, split: StepSplit, loss: float
) -> tuple[float | None, list[Row]]:
    """Return the threshold for the outcome `logits`, and report rows for it and for a step limit as its baseline.

    Each rule stops at most the fraction `loss` of the resolved validation runs of `split`, and is measured on its test
    runs. With too few resolved validation runs, return (None, []).
    """
    outcomes = steps.get_labels(RESOLVED)
    runs = steps.split_by_run(~np.isnan(outcomes))
    running_means = np.zeros(len(logits))
    for rows in runs:
        running_means[rows] = logits[rows].cumsum() / np.arange(1, len(rows) + 1)
    calibration = [rows for rows in runs if outcomes[rows[0]] and split.validation[rows[0]]]
    test_runs = [rows for rows in runs if split.test[rows[0]]]
    # A new resolved run falls below the k-th lowest of n others with probability k / (n + 1), and k must be positive.
    if not (rank := int(loss * (len(calibration) + 1))):
        log.warning("No threshold is set: %d resolved validation runs are too few for loss=%g.", len(calibration), loss)
        return None, []

    def calibrate_rule(name: str, scores: np.ndarray) -> Row:
        # Stopping after a run's last step neither loses it nor saves anything.
        scores = np.where(steps.remaining_steps > 0, scores, np.inf)
        threshold = float(np.sort([scores[rows].min() for rows in calibration])[rank - 1])
        stops = [(rows, rows[scores[rows] < threshold]) for rows in test_runs]
        lost = [len(below) > 0 for rows, below in stops if outcomes[rows[0]]]
        saved = sum(int(steps.remaining_tokens[below[0]]) for _, below in stops if len(below))
        total = sum(int(steps.run_token_counts[steps.run_indexes[rows[0]]]) for rows in test_runs)
        rates = {"tokens saved": saved / max(total, 1), "good runs lost": float(np.mean(lost)) if lost else None}
        counts = {"test runs": len(test_runs), "good ones": len(lost)}
        return {"rule": name, "threshold": min(threshold, 1e9), **rates, **counts}

    by_probe = calibrate_rule("probe", running_means)
    by_length = calibrate_rule("step limit", -1.0 * steps.step_indexes)
    return by_probe["threshold"], [by_probe, by_length | {"threshold": 2 - by_length["threshold"]}]


def build_timeline_report(rows: Sequence[Mapping[str, Any]]) -> Report:
    """Return a report with a plot and a table for each run in `rows`, the result of `Monitor.watch`."""
    sections: list[Section] = []
    for run in dict.fromkeys(row["run"] for row in rows):
        steps = [row for row in rows if row["run"] == run]
        title = f"Run {run}: {steps[0]['task_id']}"
        curves = {name: [row[name] for row in steps] for name in TARGETS if name in steps[0]}
        plot = figures.plot_curves([figures.Panel("", [row["step"] for row in steps], curves)], "step", "probability")
        sections += [Figure(title, plot), Table(f"{title}, step by step", steps, collapsed=True)]
    stop_count = len({row["run"] for row in rows if row.get("stop")})
    return Report("Agent runs", [f"The probe would have stopped {stop_count} of {len(sections) // 2} runs."], sections)
