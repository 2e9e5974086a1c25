"""Fit, validate and test every configuration and baseline on every split, from one capture of the activations."""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.probes.directions import DIRECTION_METHODS
from latentcode.probes.ngrams import compute_ngram_features, fit_ngrams
from latentcode.ranking.studies.candidate_sets import CandidateSet, FoldSplit
from latentcode.ranking.studies.corpus import POOLINGS, Corpus, PairIndices, capture_corpora
from latentcode.scorers.baselines import LengthScorer

log = logging.getLogger(__name__)


class SweepConfig(NamedTuple):
    """One way to fit and test a direction. The field names are columns of sweep.csv."""

    method: str
    readout: str
    fit_framing: str
    test_framing: str


class Trial(NamedTuple):
    """The result of one scorer on one split. Per-task arrays are NaN for tasks outside the split's test set."""

    validation_accuracy: float  # pairwise, at the selected layer
    layer: int
    top1: np.ndarray  # by task: whether the correct program ranked first; a k-way tie counts 1/k
    pairwise: np.ndarray  # by task
    accuracy_by_layer: np.ndarray  # top-1, on the test set


@dataclass(frozen=True)
class DesignResult:
    """All trials of one design, which is a list of splits."""

    tasks: list[Task]
    chance: float
    directions: dict[SweepConfig, list[Trial]]
    baselines: dict[str, list[Trial]]
    # By (method, readout, fit framing): [training sets, layers, width]. Designs with equal training sets share them.
    vectors: dict[tuple[str, str, str], np.ndarray] = field(default_factory=dict)
    vector_indices: list[int] = field(default_factory=list)  # by split: its training set's index in those arrays


def run_sweep[Label: Hashable](
    engine: Engine, designs: Mapping[Label, Sequence[FoldSplit]], framings: Sequence[str]
) -> dict[Label, DesignResult]:
    """Capture activations with `engine` under `framings`, and return the result of each of `designs`.

    Candidate sets that exceed the context length are dropped, and so are splits and designs that this empties.
    """
    splits = [split for design in designs.values() for split in design]
    train_sets = dict.fromkeys(candidates for split in splits for candidates in split.train)
    all_sets = train_sets | dict.fromkeys(s for split in splits for s in split.validation + split.test)
    # The baselines always need the neutral framing; the function framing is only used for training.
    required = {name: train_sets if name == "function" else all_sets for name in ("neutral", *framings)}
    with ExitStack() as stack:
        corpora = capture_corpora(engine, required, stack)
        too_long = {s for name, sets in required.items() for s in sets if s not in corpora[name]}
        if too_long:
            log.warning("%d tasks are too long for the model and are excluded.", len({s.task for s in too_long}))
        usable = {label: list(_exclude_sets(design, too_long)) for label, design in designs.items()}
        return sweep_corpora(corpora, {label: design for label, design in usable.items() if design}, framings)


def sweep_corpora[Label: Hashable](
    corpora: Mapping[str, Corpus], designs: Mapping[Label, Sequence[FoldSplit]], framings: Sequence[str]
) -> dict[Label, DesignResult]:
    """Return the result of each of `designs` under `framings`, from the activations in `corpora`."""
    get_pairs = cache(lambda framing, sets: corpora[framing].get_pair_indices(sets))
    train_sets = dict.fromkeys(split.train for design in designs.values() for split in design)
    fit_indices = {train: index for index, train in enumerate(train_sets)}
    results = {label: _create_empty_result(design) for label, design in designs.items()}
    task_indices = {label: {task: index for index, task in enumerate(results[label].tasks)} for label in designs}

    def run_trials(label: Label, scores: np.ndarray, framing: str) -> Iterator[Trial]:
        """Evaluate `scores`, of shape [fits, layers, rows], on each split of the design `label`."""
        for train, validation, test in designs[label]:
            pairs = get_pairs(framing, validation), get_pairs(framing, test)
            test_indices = [task_indices[label][candidates.task] for candidates in test]
            yield _run_trial(scores[fit_indices[train]], *pairs, test_indices, len(task_indices[label]))

    for name, scores in _score_baselines(corpora["neutral"], [get_pairs("neutral", train) for train in train_sets]):
        for label in designs:
            results[label].baselines[name] = list(run_trials(label, scores, "neutral"))
    for pooling, fit_framing in product(POOLINGS, framings):
        directions = _fit_directions(corpora[fit_framing], pooling, [get_pairs(fit_framing, t) for t in train_sets])
        vectors_by_fits: dict[tuple[int, ...], np.ndarray] = {}
        for label, design in designs.items():
            fits = tuple(dict.fromkeys(fit_indices[split.train] for split in design))
            if fits not in vectors_by_fits:
                vectors_by_fits[fits] = np.stack([layer[:, fits] for layer in directions], 2, dtype=np.float32)
            for method, vectors in zip(DIRECTION_METHODS, vectors_by_fits[fits], strict=True):
                results[label].vectors[method, pooling, fit_framing] = vectors
        for test_framing in (name for name in framings if name != "function"):
            projections = _project_activations(corpora[test_framing], pooling, directions)
            for (method, scores), label in product(zip(DIRECTION_METHODS, projections, strict=True), designs):
                config = SweepConfig(method, pooling, fit_framing, test_framing)
                results[label].directions[config] = list(run_trials(label, scores, test_framing))
    return results


def _exclude_sets(design: Sequence[FoldSplit], excluded: set[CandidateSet]) -> Iterator[FoldSplit]:
    splits = (FoldSplit(*(tuple(s for s in sets if s not in excluded) for sets in split)) for split in design)
    return filter(all, splits)


def _create_empty_result(design: Sequence[FoldSplit]) -> DesignResult:
    sizes = {candidates.task: 1 + len(candidates.wrong) for split in design for candidates in split.test}
    train_indices = {train: index for index, train in enumerate(dict.fromkeys(split.train for split in design))}
    chance = float(np.mean([1 / size for size in sizes.values()]))
    return DesignResult(list(sizes), chance, {}, {}, {}, [train_indices[split.train] for split in design])


def _read_layers(corpus: Corpus, pooling: str) -> Iterator[np.ndarray]:
    layer_count = len(corpus.store.widths) // len(POOLINGS)
    start = layer_count * POOLINGS.index(pooling)
    return map(corpus.store.read_block, range(start, start + layer_count))


def _fit_directions(corpus: Corpus, pooling: str, train_pairs: list[PairIndices]) -> list[np.ndarray]:
    """Return an array of shape [methods, fits, width] for each layer."""
    methods = DIRECTION_METHODS.values()
    return [
        np.array([[fit(layer[p.correct] - layer[p.wrong], p.weights) for p in train_pairs] for fit in methods])
        for layer in _read_layers(corpus, pooling)
    ]


def _project_activations(corpus: Corpus, pooling: str, directions: list[np.ndarray]) -> np.ndarray:
    """Return scores of shape [methods, fits, layers, rows]."""
    layers = _read_layers(corpus, pooling)
    return np.stack([vectors @ layer.T for vectors, layer in zip(directions, layers, strict=True)], 2)


def _score_baselines(corpus: Corpus, train_pairs: list[PairIndices]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each baseline's name and scores of shape [fits, 1, rows], trained on the same pairs as the directions."""
    codes = [code for (_, code), _ in corpus.rows]
    brevity = np.array(LengthScorer().score_code((), codes), float)
    prefers_longer = [p.weights @ np.sign(brevity[p.wrong] - brevity[p.correct]) > 0 for p in train_pairs]
    yield "length", np.array([[-brevity if longer else brevity] for longer in prefers_longer])

    features, ngram_scores = compute_ngram_features(codes), []
    for correct, wrong, _, _ in train_pairs:
        groups, passed = np.tile(np.arange(len(correct)), 2), np.repeat([True, False], len(correct))
        ngram_scores.append([features @ fit_ngrams(features[np.concatenate([correct, wrong])], passed, groups)])
    yield "n-grams", np.array(ngram_scores)
    yield "log-probability", np.broadcast_to(corpus.mean_logprob, (len(train_pairs), 1, len(codes)))


def _run_trial(
    scores: np.ndarray, validation: PairIndices, test: PairIndices, test_indices: list[int], task_count: int
) -> Trial:
    validation_accuracy = _compute_accuracies(scores, validation)[1].mean(1).round(9)
    layer = len(validation_accuracy) - 1 - int(validation_accuracy[::-1].argmax())  # ties go to the deepest layer
    top1, pairwise = _compute_accuracies(scores, test)
    by_task = np.full((2, task_count), np.nan)
    by_task[:, test_indices] = top1[layer], pairwise[layer]
    return Trial(float(validation_accuracy[layer]), layer + 1, by_task[0], by_task[1], top1.mean(1))


def _compute_accuracies(scores: np.ndarray, pairs: PairIndices) -> tuple[np.ndarray, np.ndarray]:
    """Return the top-1 and the pairwise accuracy, each of shape [layers, candidate sets]."""
    margins = scores[:, pairs.correct] - scores[:, pairs.wrong]
    losses, ties = (np.add.reduceat(mask, pairs.starts, 1, dtype=int) for mask in (margins < 0, margins == 0))
    pairwise = np.add.reduceat((np.sign(margins) + 1) / 2 * pairs.weights, pairs.starts, 1)
    return (losses == 0) / (1 + ties), pairwise
