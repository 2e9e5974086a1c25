"""A fitted run monitor: its file, and its decisions on imported and on live runs."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

from latentcode.agents.conversation import parse_conversation
from latentcode.agents.stopping.features import RunFeatures, add_activations, update_activations
from latentcode.agents.stopping.regression import compute_predictions, compute_scores, predict_run
from latentcode.agents.stopping.savings import RuleResult
from latentcode.agents.stopping.signals import SignalTracker
from latentcode.agents.stopping.turns import Prompt, Turn, split_turns
from latentcode.agents.stopping.windows import (
    WINDOW_TURNS,
    capture_windows,
    format_task_window,
    format_turn_window,
    is_probed_step,
)
from latentcode.agents.trajectories import AgentRun, RunMessage, Step
from latentcode.data.io import PathLike, Row
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.probes.serialization import ArtifactFormat, ModelIdentity
from latentcode.settings import BUNDLED_DIRECTORY, FASTEST_DTYPE

log = logging.getLogger(__name__)
BUNDLED_MONITOR = BUNDLED_DIRECTORY / "granite-4.0-350m.monitor"
_CAPTURE_LOCK = threading.Lock()  # live runs in several threads share one engine


class WindowProbe(BaseModel):
    """The activations that a monitor reads."""

    model: ModelIdentity
    layer: int


class RunMonitorMetadata(BaseModel):
    """The metadata stored in a run monitor's file."""

    probe: WindowProbe | None
    tasks: list[str]  # fitted on
    loss: float | None = None  # the probability of stopping a resolved run, to which `threshold` is calibrated
    threshold: float | None = None  # of the score; it holds for one agent and model
    held_out: list[RuleResult] = []


_FORMAT = ArtifactFormat(RunMonitorMetadata, version=1, artifact_name="run monitor", fit_command="agent fit-monitor")


@dataclass(frozen=True, eq=False)
class RunMonitor:
    """Predicts a run's outcome and remaining length from its transcript, whichever model generates it."""

    card: RunMonitorMetadata
    weights: np.ndarray  # from `fit_weights`

    @classmethod
    def load(cls, path: PathLike | None = None) -> RunMonitor:
        """Load the monitor in `path`, by default the bundled one. Raises `InputError` if it is missing or damaged."""
        return cls(*_FORMAT.load(BUNDLED_MONITOR if path is None else Path(path).expanduser()))

    def save(self, path: PathLike) -> None:
        """Write the monitor to `path`, as one safetensors file."""
        _FORMAT.save(path, self.card, self.weights)

    def load_engine(
        self, model: str | None = None, device: str | None = None, dtype: str | None = None
    ) -> Engine | None:
        """Return the probe's model, or `model`, a copy of it, on `device` in `dtype`. Without a probe, return None."""
        return self.card.probe.model.load_engine(model, device, dtype or FASTEST_DTYPE) if self.card.probe else None

    def score_runs(self, runs: Sequence[AgentRun], engine: Engine | None = None) -> list[Row]:
        """Return a row for each step of `runs`: `RunTracker.add_step`'s fields, the run's number, task and action.

        Raises:
            InputError: No run has a step, or `engine`, by default `load_engine()`, is not the probe's model.
        """
        numbers, rows = [number for number, run in enumerate(runs, start=1) if run.steps], []
        for number, features in zip(numbers, self.extract_features(runs, engine), strict=True):
            run, predictions = runs[number - 1], predict_run(self.weights, features)
            peaks = np.maximum.accumulate(compute_scores(predictions))
            if run.resolved is not None:  # the run is finished, so it cannot be stopped after its last step
                peaks[-1] = peaks[-2] if len(peaks) > 1 else -np.inf
            for index, step in enumerate(run.steps):
                decision = self.format_decision(index + 1, predictions[index], peaks[index])
                action = "; ".join(command.strip().partition("\n")[0] for command in step.actions)[:80]
                rows.append({"run": number, "task_id": run.task_id, **decision, "action": action})
        return rows

    def extract_features(self, runs: Sequence[AgentRun], engine: Engine | None) -> list[RunFeatures]:
        """Return this monitor's inputs for those of `runs` that have a step. Raises as `score_runs` does."""
        if not (features := [RunFeatures.from_run(run) for run in runs if run.steps]):
            raise InputError("No run has a step. Give runs with at least one assistant turn.")
        if seen := {run.task_id for run in runs} & set(self.card.tasks):
            log.warning("The monitor was fitted on runs of %d of these tasks, such as %s.", len(seen), min(seen))
        probe = self.resolve_probe(engine)
        return add_activations(features, *probe) if probe else features

    def resolve_probe(self, engine: Engine | None) -> tuple[Engine, int] | None:
        """Return the probe's engine and layer, if there is one. Raises `InputError` if `engine` is another model."""
        if not (self.card.probe and (engine := engine or self.load_engine())):
            return None
        self.card.probe.model.require_match(engine, "this run monitor", "agent fit-monitor")
        return engine, self.card.probe.layer

    def format_decision(self, step_count: int, prediction: np.ndarray, peak_score: float) -> Row:
        """Return the row for the `prediction` after `step_count` steps, in a run whose scores reached `peak_score`."""
        return {
            "step": step_count,
            "probability": float(expit(prediction[0])),
            "remaining_characters": round(float(np.exp(prediction[1]))),
            "score": float(compute_scores(prediction[None])[0]),
            "stop": None if self.card.threshold is None else bool(peak_score > self.card.threshold),
        }


class RunTracker:
    """Follows one live run. A step's cost does not depend on how many came before it.

    Args:
        monitor: The monitor.
        prompt: The messages before the first step, in the OpenAI format.
        engine: The probe's model. By default, `monitor.load_engine()`.

    Raises:
        InputError: A message is malformed, or `engine` is not the probe's model.
    """

    def __init__(self, monitor: RunMonitor, prompt: Sequence[Row], engine: Engine | None = None) -> None:
        self._monitor, self._probe = monitor, monitor.resolve_probe(engine)
        parsed = Prompt.from_messages(_parse_entries(prompt)[0])
        self._signals, self._turns = SignalTracker(parsed), deque[Turn](maxlen=WINDOW_TURNS)
        self._activations: np.ndarray | None = None
        self._peak_score = -np.inf
        self._read_window(format_task_window(parsed))

    def add_step(self, messages: Sequence[Row]) -> Row:
        """Return the decision after the next step, whose `messages` are the assistant's reply and then its outputs.

        The row has `step`, the `probability` that the run is resolved, its expected `remaining_characters`, the
        `score`, and `stop`: whether any score has exceeded the threshold, or None if the monitor has none.

        Raises:
            InputError: `messages` are malformed, or do not start with their only assistant turn.
        """
        parsed, steps = _parse_entries(messages)
        if (indexes := [step.message for step in steps]) != [0]:
            raise InputError(f"messages must hold one assistant turn, at index 0, got turns at {indexes}.")
        self._turns.extend(split_turns(parsed, steps))
        signals = self._signals.add_turn(self._turns[-1])
        if is_probed_step(self._signals.step_count):
            self._read_window(format_turn_window(list(self._turns)))
        predictions = compute_predictions(self._monitor.weights, signals[None], self._activations)
        self._peak_score = max(self._peak_score, compute_scores(predictions)[0])
        return self._monitor.format_decision(self._signals.step_count, predictions[0], self._peak_score)

    def _read_window(self, window: str) -> None:
        if self._probe:
            with _CAPTURE_LOCK:
                [activations] = capture_windows([window], *self._probe, use_cache=False)
            self._activations = update_activations(self._activations, activations)


def _parse_entries(entries: Sequence[Row]) -> tuple[list[RunMessage], list[Step]]:
    try:
        return parse_conversation(entries)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        cause = " ".join(str(error).split())[:150]
        raise InputError(f"A message is malformed ({type(error).__name__}: {cause}). Use the OpenAI format.") from None
