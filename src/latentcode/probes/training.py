"""Fit a probe on graded samples."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.engine.passages import Passage
from latentcode.errors import InputError
from latentcode.languages import get_reference_solution
from latentcode.probes.activation_store import ActivationStore, TraceStore
from latentcode.probes.activations import build_passage, capture_lazily
from latentcode.probes.config import AS_WRITTEN, NEUTRAL, UNDER_REVIEW, ProbeConfig
from latentcode.probes.corpus import load_corpus
from latentcode.probes.directions import DIRECTION_METHODS
from latentcode.probes.edits import Edit, find_edit, truncate_passage
from latentcode.probes.estimators import LinearModel, TrainingSet, fit_direction, fit_ridge
from latentcode.probes.features import FEATURE_NAMES, compute_features
from latentcode.probes.grouping import group_candidates, split_group_indices
from latentcode.probes.probe import Probe, ProbeMetadata, TokenRiskMetadata
from latentcode.probes.review import ReviewEstimator, ReviewModel
from latentcode.probes.serialization import ModelIdentity
from latentcode.settings import FASTEST_DTYPE
from latentcode.stats.metrics import compute_auc
from latentcode.stats.rates import estimate_rate
from latentcode.stats.splits import shuffle_keys

log = logging.getLogger(__name__)
_MIN_TASKS, _MAX_GROUP_SIZE = 10, 200
_LAYER_COUNT, _MIN_RELATIVE_DEPTH = 11, 0.28  # lower layers predicted correctness poorly
_REVIEW_DEPTHS = (0.5, 0.58)
_MAX_UNTRUNCATED_FAILING = 3  # in a group; `review` reads any further failing edits only around the edit
_METHODS = ("ridge", "review", *DIRECTION_METHODS)


class _TrainingProgram(NamedTuple):
    sample: Sample
    code: str  # normalized
    group: int


def fit(
    samples: Iterable[Sample] | None = None,
    engine: Engine | None = None,
    *,
    method: str | None = None,
    protocol: str = "model",
    unseen_authors: Collection[str] = (),
    seed: int = 0,
) -> Probe:
    """Fit a probe that separates a task's passing programs from its failing ones.

    Args:
        samples: Graded samples. By default, the bundled corpus.
        engine: The scoring model. By default, the default model.
        method: "ridge", "review", "mean-difference" or "pca". By default "ridge", or "review" for the bundled corpus.
        protocol: "model" contrasts passing with failing samples, and "paper" reference solutions with failing samples.
        unseen_authors: Also report the held-out AUC of a fit that excludes these authors.
        seed: Assigns tasks to folds.

    Returns:
        A probe fitted on all tasks. `card.held_out` has the AUC of a first fit on a held-out fifth of them.

    Raises:
        InputError: An argument is unknown, or fewer than 10 tasks have both a passing and a failing program.
    """
    if (method := method or ("review" if samples is None else "ridge")) not in _METHODS:
        raise InputError(f"There is no method '{method}'. Choose from: {', '.join(_METHODS)}.")
    if protocol not in ("model", "paper"):
        raise InputError(f"There is no protocol '{protocol}'. Choose model or paper.")
    programs = _select_programs(load_corpus() if samples is None else samples, protocol, keep_order=method == "review")
    _require_enough_tasks({program.sample.task.prompt_digest for program in programs})
    authors = [program.sample.author for program in programs]
    if unknown := set(unseen_authors) - set(authors):
        raise InputError(f"No program is by '{min(unknown)}'. The authors are: {', '.join(sorted(set(authors)))}.")

    engine = engine or Engine(dtype=FASTEST_DTYPE)
    config = _build_config(engine, method)

    def create_passage(row: int) -> Passage:
        return build_passage(engine, config, programs[row].sample.task, programs[row].code)

    passages = list(map(create_passage, range(len(programs)))) if config.per_token else []
    edits = _locate_edits(programs, passages) if passages else {}
    with ActivationStore(len(programs)) as store, TraceStore() as traces:
        get_passage = passages.__getitem__ if passages else create_passage
        data = _capture_training_set(engine, config, programs, get_passage, store, traces)
        _require_enough_tasks(set(data.task_keys))
        estimator: Callable[..., LinearModel] = fit_ridge if method == "ridge" else partial(fit_direction, method)
        if config.per_token:
            estimator = ReviewEstimator(traces, passages, edits, len(config.layers)).fit_model
        fit_model = partial(estimator, store, seed=seed)
        has_unseen_author = np.array([authors[row] in unseen_authors for row in data.rows])
        held_out = _evaluate_held_out(fit_model, store, data, has_unseen_author, config.logprobs, seed)
        model = fit_model(data)
        bias = -float(model.compute_scores(store, data).mean())
    weights, token_risk = model.weights, None
    if isinstance(model, ReviewModel):
        hidden_weights, biases, outputs = model.network
        rows = hidden_weights.reshape(len(biases) * len(config.layers), -1)
        weights = [*weights, *np.pad(rows, ((0, 0), (0, len(weights[0]) - rows.shape[1])))]
        token_risk = TokenRiskMetadata(
            weight=model.risk_weight, hidden_biases=biases.tolist(), output_weights=outputs.tolist()
        )
    elif method in DIRECTION_METHODS:  # one block is used, so scoring need capture no other and run no deeper layer
        [best_block] = [index for index, block in enumerate(weights) if block.any()] or [0]
        pooling, _, layer = config.blocks[best_block]
        config, weights = config.model_copy(update={"readouts": (pooling,), "layers": (layer,)}), [weights[best_block]]

    metadata = ProbeMetadata(
        model=ModelIdentity.from_engine(engine),
        recipe=config,
        method=method,
        protocol=protocol,
        bias=bias,
        signal_weights=dict(zip(FEATURE_NAMES, model.feature_weights.tolist(), strict=True)),
        chosen=model.hyperparameters,
        sources=Counter(authors[row] for row in {*data.rows, *filter(traces.__contains__, edits)}),
        task_marks=sorted({key for program in programs for key in program.sample.task.task_keys}),
        held_out={**held_out, "unseen_authors": sorted(unseen_authors)},
        token_risk=token_risk,
    )
    return Probe(metadata, np.array(weights, np.float32))


def _select_programs(samples: Iterable[Sample], protocol: str, keep_order: bool = False) -> list[_TrainingProgram]:
    """Return the distinct programs of the groups that have both verdicts.

    An author with several samples for a task is compared only with itself, so that learning its style gains nothing.
    Authors with one sample for a task share a group. A group's order is independent of the input's unless `keep_order`.
    """
    graded = [sample for sample in samples if sample.passed is not None and not (protocol == "paper" and sample.passed)]
    counts = Counter((sample.task, sample.author) for sample in graded if protocol == "model")
    groups = group_candidates(graded, lambda s: (s.task, s.author if counts[s.task, s.author] > 1 else None))
    if excluded_count := len(graded) - sum(map(len, groups.values())):
        log.info("Excluded %d duplicate, empty or unparsable programs.", excluded_count)
    if protocol == "paper":
        references = [Sample(task, get_reference_solution(task) or "", True, "reference") for task, _ in groups]
        for task, reference in group_candidates(references).items():
            groups[task, None] |= reference
    return [
        _TrainingProgram(group[code], code, index)
        for index, group in enumerate(groups.values())
        if len({bool(sample.passed) for sample in group.values()}) == 2
        for code in _select_codes(list(group), keep_order)
    ]


def _select_codes(codes: list[str], keep_order: bool) -> list[str]:
    selected = shuffle_keys(codes)[:_MAX_GROUP_SIZE]
    return sorted(selected, key=codes.index) if keep_order else selected


def _locate_edits(programs: list[_TrainingProgram], passages: list[Passage]) -> dict[int, Edit]:
    """Return the edit of each failing program that has one, by row. Surplus ones are truncated in `passages`."""
    edits = {}
    for rows in split_group_indices(np.array([program.group for program in programs])):
        passing = [row for row in rows.tolist() if programs[row].sample.passed]
        for position, row in enumerate(row for row in rows.tolist() if not programs[row].sample.passed):
            if edit := find_edit(passages, row, passing):
                edits[row] = edit
                has_same_author = programs[row].sample.author == programs[edit.parent].sample.author
                if position >= min(len(passing), _MAX_UNTRUNCATED_FAILING) and has_same_author:
                    passages[row] = truncate_passage(passages[row], edit.span)
    return edits


def _require_enough_tasks(task_keys: set[str]) -> None:
    if len(task_keys) < _MIN_TASKS:
        raise InputError(
            f"Only {len(task_keys)} tasks have both a passing and a failing program that can be scored, and "
            f"{_MIN_TASKS} are needed. Generate several samples per task (`generate -n 8`), then `grade` them."
        )


def _build_config(engine: Engine, method: str) -> ProbeConfig:
    if method == "review":
        layers = tuple(sorted({max(1, round(depth * engine.layer_count)) for depth in _REVIEW_DEPTHS}))
        # One more layer's heads cost only its attention.
        heads = tuple(layer for layer in engine.layers_with_heads if layers[0] < layer <= layers[-1] + 1)
        return ProbeConfig(framing=UNDER_REVIEW, readouts=("mean", "end"), layers=layers, heads=heads, per_token=True)
    if method != "ridge":
        return ProbeConfig(framing=NEUTRAL, readouts=("mean", "last"), layers=tuple(range(1, engine.layer_count + 1)))
    depths = np.linspace(max(1, _MIN_RELATIVE_DEPTH * engine.layer_count), engine.layer_count, _LAYER_COUNT)
    layers = tuple(np.unique(depths.round()).astype(int).tolist())
    # Attention heads' outputs rank better than layers' outputs, but a hybrid model has no heads in most layers.
    layers, heads = ((), layers) if set(layers) <= set(engine.layers_with_heads) else (layers, ())
    return ProbeConfig(framing=AS_WRITTEN, readouts=("mean", "last", "end"), layers=layers, heads=heads, logprobs=True)


def _capture_training_set(
    engine: Engine,
    config: ProbeConfig,
    programs: list[_TrainingProgram],
    get_passage: Callable[[int], Passage],
    store: ActivationStore,
    traces: TraceStore,
) -> TrainingSet:
    """Write the activations of `programs` to `store` and `traces`, and return the rows that were read whole."""
    samples, codes, groups = zip(*programs, strict=True)
    tasks = [sample.task for sample in samples]
    features, is_captured = np.zeros((len(programs), len(FEATURE_NAMES))), np.zeros(len(programs), bool)
    excluded_count = len(programs)
    for row, activations in capture_lazily(engine, config, tasks, get_passage):
        excluded_count -= 1
        if config.per_token:
            traces.write_trace(row, activations.trace)
        if activations.states:
            store.write_row(row, activations.states)
            features[row], is_captured[row] = compute_features(tasks[row], codes[row], activations.logprobs), True
    if excluded_count:
        log.info("Excluded %d programs that exceed the model's context length.", excluded_count)
    passed = np.array([sample.passed for sample in samples], bool)
    task_keys = np.array(_assign_split_keys(programs))
    return TrainingSet(np.arange(len(programs)), passed, np.array(groups), task_keys, features).select_rows(is_captured)


def _assign_split_keys(programs: list[_TrainingProgram]) -> list[str]:
    """Return one key for the `programs` of all tasks that are variants of one another.

    Variants share a task key, as MBPP's and MBPP+'s wordings do, or a program that passes one and fails the other.
    """
    passing, failing = (
        {code for sample, code, _ in programs if bool(sample.passed) is verdict} for verdict in (True, False)
    )
    keys_by_task: dict[Task, set[str]] = {}
    for sample, code, _ in programs:
        keys = keys_by_task.setdefault(sample.task, set(sample.task.task_keys))
        keys |= {code} & passing & failing
    split_keys: dict[str, str] = {}
    for task, keys in keys_by_task.items():
        split_key = next((split_keys[key] for key in sorted(keys) if key in split_keys), task.prompt_digest)
        split_keys |= dict.fromkeys(keys, split_key)
    return [split_keys[sample.task.prompt_digest] for sample, _, _ in programs]


def _evaluate_held_out(
    fit_model: Callable[[TrainingSet], LinearModel],
    store: ActivationStore,
    data: TrainingSet,
    has_unseen_author: np.ndarray,
    has_logprobs: bool,
    seed: int,
) -> dict[str, Any]:
    """Return the metrics on a held-out fifth of the tasks and, if any author is to be unseen, on those authors."""
    is_test = data.assign_folds(5, seed + 2) == 0
    test = data.select_rows(is_test)

    def compute_metrics(is_training: np.ndarray, is_selected: np.ndarray) -> dict[str, float]:
        training = data.select_rows(is_training)
        if len(set(training.task_keys)) < _MIN_TASKS // 2 or not is_selected.any():
            raise InputError("Too few tasks are left to check on unseen_authors. Name others, or add samples.")
        aucs = _compute_task_aucs(fit_model(training).compute_scores(store, test), test, is_selected)
        logprob_auc = float(np.mean(_compute_task_aucs(test.features[:, 0], test, is_selected)))
        baseline = {"logprob_auc": logprob_auc} if has_logprobs else {}
        return {"tasks": len(aucs), **estimate_rate(aucs).to_columns("auc"), **baseline}

    metrics = {"new_tasks": compute_metrics(~is_test, np.ones(len(test.rows), bool))}
    if has_unseen_author.any():
        metrics["new_tasks_and_authors"] = compute_metrics(~is_test & ~has_unseen_author, has_unseen_author[is_test])
    return metrics


def _compute_task_aucs(scores: np.ndarray, data: TrainingSet, is_selected: np.ndarray) -> list[float]:
    """Return each task's AUC over the (passing, failing) pairs that have a selected program on either side."""
    aucs_by_task = defaultdict(list)
    for group in split_group_indices(data.groups):
        # Two disjoint sets of pairs: selected passing with all failing, and other passing with selected failing.
        passed, selected = data.passed[group], is_selected[group]
        masks = [mask for mask in (selected | ~passed, selected != passed) if len(set(passed[mask])) == 2]
        if pair_counts := [passed[mask].sum() * (~passed[mask]).sum() for mask in masks]:
            aucs = [compute_auc(scores[group[mask]], passed[mask]) for mask in masks]
            aucs_by_task[data.task_keys[group[0]]].append(np.average(aucs, weights=pair_counts))
    return [float(np.mean(aucs)) for aucs in aucs_by_task.values()]
