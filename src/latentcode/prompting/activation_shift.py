"""How far tests shift the activations at the prompt's last token, and whether the shift predicts the outcome."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from latentcode.data.io import Row
from latentcode.prompting.completions import Answer
from latentcode.prompting.conditions import BASELINE, MAIN, TESTS, Condition
from latentcode.prompting.pass_rates import AnswersByCondition
from latentcode.stats.bootstrap import bootstrap_mean, bootstrap_statistic

_RESAMPLE_COUNT = 20_000
_MIN_TASKS = 5  # a mean over fewer tasks is not reported
_OUTCOMES = {  # by (passed in the baseline, passed in the condition)
    (False, True): "rescued",
    (False, False): "fails both",
    (True, False): "harmed",
    (True, True): "passes both",
}


@dataclass(frozen=True, eq=False)
class Shift:
    """The cosine distance at each layer between one task's baseline prompt and another of its prompts."""

    before: Answer
    after: Answer
    distances: np.ndarray


ShiftsByCondition = dict[Condition, list[Shift]]


def compute_shifts(groups: AnswersByCondition) -> ShiftsByCondition:
    """Return the shift from the baseline for each answer in `groups` where both have activations."""
    shifts: ShiftsByCondition = {}
    for condition, answers in groups.items():
        for task, after in answers.items():
            u, v = groups[BASELINE][task].activations, after.activations
            if condition != BASELINE and u is not None and v is not None:
                cosine = np.vecdot(u, v) / np.sqrt(np.vecdot(u, u)) / np.sqrt(np.vecdot(v, v))
                shifts.setdefault(condition, []).append(Shift(groups[BASELINE][task], after, 1 - cosine))
    return shifts


def average_by_layer(shifts: Sequence[Shift]) -> np.ndarray:
    """Return the mean distance of `shifts` at each layer."""
    return np.mean([shift.distances for shift in shifts], 0)


def summarize_shifts(shifts: Sequence[Shift]) -> Row:
    """Return the count of `shifts`, the layer with the largest mean distance, and the mean over all layers."""
    mean = bootstrap_mean([shift.distances.mean() for shift in shifts])
    return {"tasks": len(shifts), "peak layer": int(average_by_layer(shifts).argmax()) + 1, "mean shift": mean}


def build_test_count_rows(shifts: ShiftsByCondition) -> Iterator[Row]:
    """Yield a summary of the `shifts` with correct tests, for each selection rule and number of tests shown."""
    groups: dict[tuple[str, int], dict[str, Shift]] = {}
    for condition, condition_shifts in shifts.items():
        for shift in condition_shifts if condition.name == TESTS else ():
            prompt = shift.after.prompt
            groups.setdefault((condition.selection[:-1], prompt.test_count), {})[prompt.task.task_id] = shift
    for (rule, test_count), by_task in sorted(groups.items()):
        if len(by_task) >= _MIN_TASKS:
            yield {"selection": rule, "tests shown": test_count, **summarize_shifts(list(by_task.values()))}


def build_outcome_rows(shifts: ShiftsByCondition) -> Iterator[Row]:
    """Yield the mean of `shifts` by outcome, adjusted for added length and standardized within each condition."""
    groups = [
        [shift for shift in condition_shifts if None not in (shift.before.passed, shift.after.passed)]
        for condition, condition_shifts in shifts.items()
        if condition.selection == MAIN
    ]
    groups = [group for group in groups if len(group) >= _MIN_TASKS]
    tasks = dict.fromkeys(shift.after.prompt.task for group in groups for shift in group)
    task_indices = {task: index for index, task in enumerate(tasks)}
    sums, counts = ({outcome: np.zeros(len(tasks)) for outcome in _OUTCOMES.values()} for _ in range(2))
    for group in groups:
        for shift, residual in zip(group, _compute_residuals(group), strict=True):
            outcome = _OUTCOMES[bool(shift.before.passed), bool(shift.after.passed)]
            sums[outcome][task_indices[shift.after.prompt.task]] += residual
            counts[outcome][task_indices[shift.after.prompt.task]] += 1

    def build_row(outcome: str, control: str | None = None) -> Row:
        def compute_mean(weights: np.ndarray) -> np.ndarray:
            mean = weights @ sums[outcome] / (weights @ counts[outcome])
            return mean - weights @ sums[control] / (weights @ counts[control]) if control else mean

        has_enough_tasks = all(np.count_nonzero(counts[name]) >= _MIN_TASKS for name in (outcome, control or outcome))
        estimate = bootstrap_statistic(compute_mean, len(tasks), _RESAMPLE_COUNT) if has_enough_tasks else None
        label = f"{outcome}, less {control}" if control else outcome
        return {"outcome": label, "answers": int(counts[outcome].sum()), "shift": estimate}

    yield from map(build_row, _OUTCOMES.values())
    yield from (build_row("rescued", "fails both"), build_row("harmed", "passes both"))


def _compute_residuals(shifts: Sequence[Shift]) -> np.ndarray:
    design = np.array([[1, len(shift.after.prompt.text) - len(shift.before.prompt.text)] for shift in shifts], float)
    means = np.array([shift.distances.mean() for shift in shifts], float)
    residuals = means - design @ np.linalg.lstsq(design, means)[0]
    return residuals / max(residuals.std(), 1e-12)
