"""The activations of every fifth assistant token of a set of runs, stored once on disk for all probes."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from latentcode.agents.replay import replay_run
from latentcode.agents.trajectories import PROPERTIES, AgentRun
from latentcode.engine.engine import Engine
from latentcode.engine.passages import Taps, require_finite
from latentcode.errors import InputError
from latentcode.probes.activation_store import ActivationStore

log = logging.getLogger(__name__)
RESOLVED = "resolved"
TARGETS = (*PROPERTIES, RESOLVED)
_BLOCK_ROWS = 8192


@dataclass(frozen=True, eq=False)
class StepActivations:
    """The captured steps of `runs`, in order. Arrays have one row per step unless noted."""

    runs: list[AgentRun]
    layers: tuple[int, ...]
    store: ActivationStore  # one row per token, one block per layer
    run_indexes: np.ndarray
    step_indexes: np.ndarray  # within its run
    remaining_tokens: np.ndarray  # of its whole run
    token_steps: np.ndarray  # the step of each row of `store`
    prompt_activations: np.ndarray  # [runs, layers, width]: the activation before the first step
    run_token_counts: np.ndarray  # by run
    exclusions: list[str]  # why each unusable run was excluded

    @property
    def task_ids(self) -> np.ndarray:
        return np.array([run.task_id for run in self.runs])[self.run_indexes]

    @property
    def remaining_steps(self) -> np.ndarray:
        return np.array([len(run.steps) for run in self.runs])[self.run_indexes] - 1 - self.step_indexes

    def get_labels(self, name: str, horizon: int = 0) -> np.ndarray:
        """Return the property `name` at `horizon` steps after each step, or the run's outcome, as 0, 1 or NaN."""
        if name == RESOLVED:
            return np.array([run.resolved for run in self.runs], np.float32)[self.run_indexes]
        by_run = [[labels and getattr(labels, name) for labels in run.labels_before_steps] for run in self.runs]
        targets = zip(self.run_indexes, self.step_indexes + horizon, strict=True)
        values = [by_run[run][step] if 0 <= step < len(by_run[run]) else None for run, step in targets]
        return np.array(values, np.float32)

    def split_by_run(self, mask: np.ndarray) -> list[np.ndarray]:
        """Return the indexes of the steps in `mask`, as one array for each run that has any."""
        return [np.flatnonzero(mask & (self.run_indexes == run)) for run in np.unique(self.run_indexes[mask])]

    def read_blocks(self, layer: int, mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of the activations at `layer` of the steps in `mask`, with the step of each row."""
        rows = np.flatnonzero(mask[self.token_steps])
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = rows[start : start + _BLOCK_ROWS]
            yield self.store.read_block(self.layers.index(layer), block), self.token_steps[block]

    def compute_logits(self, layer: int, weights: np.ndarray) -> np.ndarray:
        """Return the logits of `weights` at `layer`, averaged over each step's tokens, as [steps, targets]."""
        sums = np.zeros((len(self.step_indexes), weights.shape[1]))
        for states, steps in self.read_blocks(layer, np.ones(len(self.step_indexes), bool)):
            np.add.at(sums, steps, states @ weights[:-1])
        return sums / np.bincount(self.token_steps)[:, None] + weights[-1]


def select_default_layers(layer_count: int) -> tuple[int, ...]:
    """Return up to five evenly spaced layers from 1 to `layer_count`."""
    return tuple(dict.fromkeys(np.linspace(1, layer_count, 5).round().astype(int).tolist()))


@contextmanager
def capture_steps(
    runs: Sequence[AgentRun], engine: Engine, layers: Sequence[int] = (), first_tokens: int | None = None
) -> Iterator[StepActivations]:
    """Capture the steps of `runs` that end within `first_tokens`, at `layers` (by default, five) of `engine`.

    The result is valid inside the block. A run that cannot be replayed is excluded with a warning. Raises `InputError`
    if every run is excluded.
    """
    usable_runs, replays, exclusions = [], [], []
    for run in runs:
        try:
            replays.append(replay_run(run, engine, first_tokens))
        except InputError as error:
            exclusions.append(f"{run.source or run.task_id}: {error}")
        else:
            usable_runs.append(run)
    if not usable_runs:
        raise InputError(f"No run can be read. {exclusions[0]}")
    if exclusions:
        log.warning("%d of %d runs are excluded. The first is %s", len(exclusions), len(runs), exclusions[0])
    passages = [passage for replay in replays for passage in replay.passages]
    step_rows = [replay.steps for replay in replays]
    first_passages = np.cumsum([0, *(len(replay.passages) for replay in replays)])[:-1]
    token_count = sum(len(passage.tokens) for passage in passages)
    log.info("Capturing %s tokens of %d runs, except those that are cached.", f"{token_count:,}", len(usable_runs))

    layers = tuple(layers) or select_default_layers(engine.layer_count)
    row_starts = np.cumsum([0, *(len(passage.spans) - 1 for passage in passages)])
    prompts = {}
    with ActivationStore(row_starts[-1]) as store:
        for index, capture in engine.capture(passages, Taps(layers)):
            require_finite(capture.layers)
            prompts[index] = capture.layers[0].copy()
            for row, states in enumerate(capture.layers[1:], start=row_starts[index]):
                store.write_row(row, states)
        step_indexes, token_counts, remaining_tokens = np.concatenate(step_rows).T
        run_indexes = np.repeat(np.arange(len(usable_runs)), list(map(len, step_rows)))
        yield StepActivations(
            runs=usable_runs,
            layers=layers,
            store=store,
            run_indexes=run_indexes,
            step_indexes=step_indexes,
            remaining_tokens=remaining_tokens,
            token_steps=np.repeat(np.arange(len(step_indexes)), token_counts),
            prompt_activations=np.stack([prompts[index] for index in first_passages]),
            run_token_counts=np.array([replay.token_count for replay in replays]),
            exclusions=exclusions,
        )
