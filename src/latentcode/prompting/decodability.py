"""Linear probes of the prompt's last token, for the condition, success, and rescue by the tests."""

from collections.abc import Iterator, Sequence

import numpy as np

from latentcode.data.io import Row
from latentcode.probes.classification import ClassificationData
from latentcode.prompting.completions import Answer
from latentcode.prompting.conditions import BASELINE, MAIN, TESTS, Condition
from latentcode.prompting.pass_rates import AnswersByCondition
from latentcode.reporting.figures import Panel
from latentcode.stats.splits import assign_folds

_FOLD_COUNT = 5
_MIN_TASKS_PER_CLASS = 10
ProbeResult = tuple[Row, Panel | None]  # a target's row of probes.csv, and its AUC by layer if it was scored


def evaluate_probes(groups: AnswersByCondition, seed: int) -> Iterator[ProbeResult]:
    """Yield the cross-validated result of each target on the answers in `groups`. `seed` chooses the folds."""
    baseline, with_tests = groups[BASELINE], groups[Condition(MAIN, TESTS)]
    answers = [
        answer
        for condition, answers_by_task in groups.items()
        if condition.selection == MAIN
        for task, answer in answers_by_task.items()
        if answer.activations is not None and baseline[task].activations is not None
        # A shuffle that changed nothing would give one prompt two labels.
        if condition.name == TESTS or answer.prompt.text != with_tests[task].prompt.text
    ]
    judged = [answer for answer in answers if answer.passed is not None]
    rescuable = [a for a in judged if a.prompt.condition.name == TESTS and baseline[a.prompt.task].passed is False]
    yield _evaluate_probe("condition", answers, [answer.prompt.condition.name for answer in answers], groups, seed)
    yield _evaluate_probe("success", judged, [str(answer.passed) for answer in judged], groups, seed)
    yield _evaluate_probe("rescue", rescuable, [str(answer.passed) for answer in rescuable], groups, seed)


def _evaluate_probe(
    target: str, answers: Sequence[Answer], class_names: Sequence[str], groups: AnswersByCondition, seed: int
) -> ProbeResult:
    task_keys = [answer.prompt.task.prompt_digest for answer in answers]
    labels, tasks = (np.unique(values, return_inverse=True)[1] for values in (class_names, task_keys))
    sizes = [len(set(tasks[labels == label])) for label in np.unique(labels)]
    row: Row = {"target": target, "prompts": len(answers), "smallest class": min(sizes) if len(sizes) > 1 else 0}
    if row["smallest class"] < _MIN_TASKS_PER_CLASS:
        return row | {"note": f"not scored: each class needs {_MIN_TASKS_PER_CLASS} tasks"}, None

    data = ClassificationData(labels, tasks, _assign_stratified_folds(task_keys, labels, seed))
    activations = [answer.activations for answer in answers if answer.activations is not None]
    layer_scores = [data.compute_scores(np.stack(layer)) for layer in zip(*activations, strict=True)]
    lengths = np.array([[a.prompt_token_count for a in (b, groups[BASELINE][b.prompt.task])] for b in answers])
    lengths[:, 1] = lengths[:, 0] - lengths[:, 1]  # total tokens, and tokens added to the baseline
    scores, length_scores = data.select_layer_scores(layer_scores), data.compute_scores(_encode_deciles(lengths))
    auc_by_layer = list(map(data.compute_auc, layer_scores))
    row |= {
        "AUC": data.estimate_auc(scores),
        "AUC from length": data.estimate_auc(length_scores),
        "accuracy": data.estimate_accuracy(scores),
        "accuracy from length": data.estimate_accuracy(length_scores),
        "majority": data.estimate_accuracy(np.zeros_like(scores)),
        "best layer": int(np.argmax(auc_by_layer)) + 1,
        "its AUC": max(auc_by_layer),
    }
    baselines = {"prompt length": data.compute_auc(length_scores), "chance": 0.5}
    return row, Panel(target, range(1, len(auc_by_layer) + 1), {"probe": auc_by_layer}, baselines)


def _assign_stratified_folds(task_keys: Sequence[str], labels: np.ndarray, seed: int) -> np.ndarray:
    """Assign folds by task, stratified on whether a task has the last class, so that a rare class is in every fold."""
    keys, folds = np.array(task_keys), np.zeros(len(task_keys), int)
    has_last_class = np.isin(keys, keys[labels == labels.max()])
    for stratum in (has_last_class, ~has_last_class):
        folds[stratum] = assign_folds(keys[stratum].tolist(), _FOLD_COUNT, seed)
    return folds


def _encode_deciles(lengths: np.ndarray) -> np.ndarray:
    """Return whether each length exceeds each decile of its column, so that the length baseline can be nonlinear."""
    return (lengths[:, None] > np.quantile(lengths, np.linspace(0.1, 0.9, 9), axis=0)).reshape(len(lengths), -1)
