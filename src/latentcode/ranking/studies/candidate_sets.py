"""Candidate sets, each with one correct and several wrong programs for a task, and their cross-validation splits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.languages import get_reference_solution, normalize_sample
from latentcode.probes.grouping import group_candidates
from latentcode.stats.splits import assign_folds, shuffle_keys

PROTOCOLS = {"model": "model against model", "paper": "reference against model"}
FOLD_COUNT, _INNER_FOLD_COUNT, _TASKS_PER_INNER_FOLD = 10, 4, 24
_MIN_TASKS_PER_SIZE = 20


@dataclass(frozen=True)
class CandidateSet:
    """The normalized code of one correct program and of wrong programs for `task`."""

    task: Task
    correct: str
    wrong: tuple[str, ...]


CandidateSets = tuple[CandidateSet, ...]


class FoldSplit(NamedTuple):
    """The candidate sets on which a direction is fitted, its layer is selected, and its accuracy is measured."""

    train: CandidateSets
    validation: CandidateSets
    test: CandidateSets


def normalize_program(task: Task, code: str | None) -> str:
    """Return the normalized form of `code` for `task`, or an empty string if there is no usable program."""
    return normalize_sample(Sample(task, code or "")).code


def build_candidate_sets(samples: Iterable[Sample], protocol: str) -> CandidateSets:
    """Return at most one candidate set per task of the graded `samples`, with up to three wrong programs.

    The correct program is the reference solution if `protocol` is "paper", and a passing sample otherwise. Failures
    by that sample's author are preferred, so that authorship predicts correctness as little as possible.
    """
    candidate_sets = []
    for task, by_code in group_candidates(samples).items():
        reference, codes = normalize_program(task, get_reference_solution(task)), shuffle_keys(list(by_code))
        passing = [code for code in codes if by_code[code].passed]
        wrong = [code for code in codes if not by_code[code].passed and code != reference]
        authors = [by_code[code].author for code in wrong]
        selected = max(passing, key=lambda code: min(3, authors.count(by_code[code].author)), default="")
        if selected:  # under both protocols, so that they differ only in the correct program
            wrong.sort(key=lambda code: by_code[code].author != by_code[selected].author)
        if (correct := reference if protocol == "paper" else selected) and wrong:
            candidate_sets.append(CandidateSet(task, correct, tuple(wrong[:3])))
    return tuple(candidate_sets)


def equalize_sizes(candidate_sets: CandidateSets) -> CandidateSets:
    """Truncate `candidate_sets` to three wrong programs, or to two or one if fewer than 20 sets have that many."""
    truncations = [truncate_sets(candidate_sets, wrong_count) for wrong_count in (3, 2, 1)]
    return next((sets for sets in truncations if len(sets) >= _MIN_TASKS_PER_SIZE), truncations[-1])


def truncate_sets(candidate_sets: CandidateSets, wrong_count: int = 1) -> CandidateSets:
    """Return `candidate_sets` with exactly `wrong_count` wrong programs each. Sets with fewer are dropped."""
    return tuple(replace(s, wrong=s.wrong[:wrong_count]) for s in candidate_sets if len(s.wrong) >= wrong_count)


def assign_task_folds(sets: Iterable[CandidateSet], seed: int, fold_count: int = FOLD_COUNT) -> dict[Task, int]:
    """Return a fold index below `fold_count` for each task of `sets`, by `seed`. Equal prompts share a fold."""
    tasks = list(dict.fromkeys(candidates.task for candidates in sets))
    folds = assign_folds([task.prompt_digest for task in tasks], fold_count, seed)
    return dict(zip(tasks, folds.tolist(), strict=True))


def build_outer_splits(
    train: CandidateSets, validation: CandidateSets, test: CandidateSets, folds: Mapping[Task, int]
) -> list[FoldSplit]:
    """Return ten 10/10/80 splits by `folds`: fold n of `train`, fold n + 1 of `validation`, and the rest of `test`."""
    return [
        FoldSplit(
            _select_folds(train, folds, {fold}),
            _select_folds(validation, folds, {next_fold := (fold + 1) % FOLD_COUNT}),
            _select_folds(test, folds, set(range(FOLD_COUNT)) - {fold, next_fold}),
        )
        for fold in range(FOLD_COUNT)
    ]


def build_nested_splits(source: CandidateSets, outer: Sequence[FoldSplit], seed: int) -> list[FoldSplit]:
    """Return out-of-distribution splits: four inner folds of `source`, by `seed`, times the `outer` test sets."""
    test_keys = {key for split in outer for candidates in split.test for key in candidates.task.task_keys}
    unseen = {pair.task.prompt_digest: pair for pair in truncate_sets(source) if not pair.task.task_keys & test_keys}
    pairs = [unseen[key] for key in shuffle_keys(list(unseen), seed)[: _INNER_FOLD_COUNT * _TASKS_PER_INNER_FOLD]]
    folds = assign_task_folds(pairs, seed, _INNER_FOLD_COUNT)
    inner = [_select_folds(pairs, folds, {fold}) for fold in range(_INNER_FOLD_COUNT)]
    return [
        FoldSplit(inner[fold], inner[(fold + 1) % _INNER_FOLD_COUNT], split.test)
        for fold in range(_INNER_FOLD_COUNT)
        for split in outer
    ]


def _select_folds(sets: Iterable[CandidateSet], folds: Mapping[Task, int], selected: set[int]) -> CandidateSets:
    return tuple(candidates for candidates in sets if folds[candidates.task] in selected)
