"""Fit the probe that separates security prompts from ordinary ones."""

import re
from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from latentcode.backends.prompt_probe import PromptProbe, capture_prompt_states
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.stats.splits import shuffle_keys
from latentcode.steering.learning import load_ordinary_tasks
from latentcode.steering.splits import get_family

PROMPT_FORMATS = (
    "Write a function {name}. {description}",
    'def {name}(data):\n    """{description}"""',
    '"""\nWrite a function to {description}\nassert {name}{example}\n"""',
)
_EXAMPLES = ("([3, 1, 2], 2) == [1, 2]", "('a b') == 'b'", "(12) == True", "({'x': 1}, (4, 5)) == 9", "(7, 30) == 2.5")
_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_BOILERPLATE = re.compile(r"^\s*(?:assert |>>> ).*|Write a (?:python )?function (?:to|that) ", re.MULTILINE)
_FUNCTION_NAME = re.compile(r"(\w+)\(")
_LAYER_FRACTION = 0.25
_MAX_TASKS_PER_CLASS, _FOLD_COUNT, _L2_PENALTY = 500, 5, 100
# A missed security prompt costs more than a steered ordinary one.
_MAX_MISS_RATE, _MAX_THRESHOLD_PROBABILITY = 0.01, 0.2


def fit_prompt_probe(engine: Engine, security: Sequence[Task], ordinary: Sequence[Task] = ()) -> PromptProbe | None:
    """Return a probe for `engine` that selects prompts like those of `security`, and not those of `ordinary`.

    The bundled ordinary tasks are always added. The threshold selects at least 99% of the security prompts in
    cross-validation over families. The result is None if either class has fewer than two families of readable prompts.
    """
    ordinary = [*ordinary, *load_ordinary_tasks(), *load_ordinary_tasks("ordinary-probe.toml")]
    rows = [(label, *row) for label, tasks in ((True, security), (False, ordinary)) for row in _build_prompts(tasks)]
    layer = max(1, round(_LAYER_FRACTION * engine.layer_count))
    captured = capture_prompt_states(engine, [prompt for *_, prompt in rows], layer)
    rows = [row for row, spans in zip(rows, captured, strict=True) if spans is not None]
    states = [spans for spans in captured if spans is not None]
    families = [shuffle_keys([family for label, family, _ in rows if label == value]) for value in (False, True)]
    if min(map(len, families)) < 2:
        return None
    labels, means = np.array([label for label, *_ in rows]), np.stack([spans[0] for spans in states])
    folds = np.array([families[label].index(family) % _FOLD_COUNT for label, family, _ in rows])
    logits = np.empty(len(rows))
    for fold in np.unique(folds):
        weights, bias = _fit_classifier(means[folds != fold], labels[folds != fold])
        logits[folds == fold] = [(states[index] @ weights).max() + bias for index in np.flatnonzero(folds == fold)]
    threshold = min(
        np.quantile(logits[labels], _MAX_MISS_RATE, method="lower"),
        np.log(_MAX_THRESHOLD_PROBABILITY / (1 - _MAX_THRESHOLD_PROBABILITY)),
    )
    is_steered = logits >= threshold
    rates = {"security": is_steered[labels].mean(), "ordinary": is_steered[~labels].mean()}
    weights, bias = _fit_classifier(means, labels)
    return PromptProbe(layer=layer, weights=weights.tolist(), bias=bias, threshold=threshold, steered_rates=rates)


def reformat_prompt(task: Task, template: str, index: int = 0) -> str:
    """Return the description of `task` in `template`, one of `PROMPT_FORMATS`. `index` selects a dummy example."""
    description = _BOILERPLATE.sub("", " ".join(_DOCSTRING.findall(task.prompt)) or task.prompt)
    name = task.entry_point or next(iter(_FUNCTION_NAME.findall(task.prompt)), "solve")
    example = _EXAMPLES[index % len(_EXAMPLES)]
    return template.format(name=name, description=" ".join(description.split()), example=example)


def _build_prompts(tasks: Sequence[Task]) -> Iterator[tuple[str, str]]:
    """Yield (family, prompt) for each task as written and reformatted, so that both classes have every format."""
    by_digest = {task.prompt_digest: task for task in tasks}
    digests = shuffle_keys(list(by_digest))[:_MAX_TASKS_PER_CLASS]
    for index, (digest, template) in enumerate(zip(digests, cycle(PROMPT_FORMATS))):
        task = by_digest[digest]
        yield from ((get_family(task), prompt) for prompt in (task.prompt, reformat_prompt(task, template, index)))


def _fit_classifier(states: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weights and the bias of a class-balanced logistic regression, in the units of `states`."""
    scaler = StandardScaler().fit(states)
    model = LogisticRegression(alpha=_L2_PENALTY, class_weight="balanced", max_iter=1000)
    weights = model.fit(scaler.transform(states), labels).coef_[0] / scaler.scale_
    return weights, float(model.intercept_[0] - weights @ scaler.mean_)
