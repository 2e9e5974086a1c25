"""The monitor's inputs and the costs of whole runs, step by step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from latentcode.agents.stopping.signals import SignalTracker
from latentcode.agents.stopping.turns import Prompt, count_characters, split_turns
from latentcode.agents.stopping.windows import capture_windows, format_task_window, format_turn_window, is_probed_step
from latentcode.agents.trajectories import AgentRun

if TYPE_CHECKING:
    from latentcode.engine.engine import Engine

# "transcript" counts each message once. "context" counts a message at every step that sends it to the model.
Cost = Literal["transcript", "context"]
COSTS: tuple[Cost, ...] = ("transcript", "context")


@dataclass(frozen=True, eq=False)
class RunFeatures:
    """One run. Arrays have a row for each step, which describes the run after that step's output."""

    task_id: str
    resolved: bool | None
    signals: np.ndarray  # [steps, SIGNALS]
    cumulative_costs: dict[Cost, np.ndarray]  # the characters paid for so far
    windows: list[str]  # the task's, then one for each probed step
    window_indexes: np.ndarray  # the latest of `windows`
    activations: np.ndarray | None = None  # [windows, 2 x width]: the task's, then the moving average over windows

    @classmethod
    def from_run(cls, run: AgentRun) -> RunFeatures:
        """Return the features of `run`, which has at least one step, without activations."""
        prompt, turns = Prompt.from_messages(run.messages[: run.steps[0].message]), split_turns(run.messages, run.steps)
        tracker, is_probed = SignalTracker(prompt), [is_probed_step(index + 1) for index in range(len(turns))]
        offsets = np.cumsum([0, *map(count_characters, run.messages)])
        histories = ([(0, step.message)] if step.context is None else step.context for step in run.steps)
        step_costs = [
            turn.reply_length + sum(offsets[stop] - offsets[start] for start, stop in history)
            for turn, history in zip(turns, histories, strict=True)
        ]
        # The output of the last step, such as the submitted patch, is never sent to the model.
        ends = [*(step.message for step in run.steps[1:]), run.steps[-1].message + 1]
        turn_windows = [format_turn_window(turns[: index + 1]) for index in np.flatnonzero(is_probed)]
        return cls(
            task_id=run.task_id,
            resolved=run.resolved,
            signals=np.array([tracker.add_turn(turn) for turn in turns]),
            cumulative_costs={"transcript": offsets[ends], "context": np.cumsum(step_costs)},
            windows=[format_task_window(prompt), *turn_windows],
            window_indexes=np.cumsum(is_probed),
        )

    def get_remaining_costs(self, cost: Cost) -> np.ndarray:
        """Return the characters of `cost` that a stop after each step saves."""
        return self.cumulative_costs[cost][-1] - self.cumulative_costs[cost]


def update_activations(previous: np.ndarray | None, window: np.ndarray) -> np.ndarray:
    """Return a row of `RunFeatures.activations` from the `previous` row, None at first, and the next `window`'s."""
    task, average = (window, window) if previous is None else np.split(previous, 2)
    return np.concatenate([task, (average + window) / 2])


def add_activations(runs: Sequence[RunFeatures], engine: Engine, layer: int) -> list[RunFeatures]:
    """Return `runs` with the activations of their windows at `layer` of `engine`."""
    captured = iter(capture_windows([window for run in runs for window in run.windows], engine, layer))
    results = []
    for run in runs:
        rows: list[np.ndarray] = []
        for _ in run.windows:
            rows.append(update_activations(rows[-1] if rows else None, next(captured)))
        results.append(replace(run, activations=np.array(rows)))
    return results
