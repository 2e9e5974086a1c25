"""The `Scorer` protocol, its result type, and base classes for scorers that batch across tasks."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.errors import InputError
from latentcode.jobs.digest import compute_digest
from latentcode.languages import get_language, normalize_sample
from latentcode.languages.base import FailureReason


@dataclass(frozen=True)
class Score:
    """One candidate's score, or the reason why it has none.

    Attributes:
        value: Higher is better. None if the candidate cannot be scored.
        components: Named quantities behind `value`, such as the mean log-probability.
        failure: Why `value` is None.
        detail: The particulars of `failure`, for the user.
    """

    value: float | None = None
    components: Mapping[str, float] = field(default_factory=dict)
    failure: FailureReason | None = None
    detail: str = ""

    def to_json(self) -> list[Any]:
        """Return the score as JSON data, for the cache."""
        return [self.value, self.components, self.failure, self.detail]

    @classmethod
    def from_json(cls, data: list[Any]) -> Score:
        """Return the score that `to_json` gave as `data`."""
        value, components, failure, detail = data
        return cls(value, components, failure and FailureReason(failure), detail)


class Scorer(Protocol):
    def score_candidates(self, task: Task, candidates: Sequence[Sample]) -> list[Score]:
        """Return a score for each of `candidates`, in order. They are all of `task`'s, so a scorer may compare them."""


class BatchScorer(ABC):
    """A `Scorer` that takes the samples of many tasks in one call, so that it can batch and cache its work."""

    @abstractmethod
    def score_samples(self, samples: Sequence[Sample]) -> list[Score]:
        """Return a score for each of `samples`, in order. They may belong to different tasks."""

    def score_candidates(self, task: Task, candidates: Sequence[Sample]) -> list[Score]:
        """Return a score for each of `candidates`, which belong to `task`."""
        return self.score_samples(candidates)


class CodeScorer(BatchScorer):
    """A `Scorer` of normalized code. A sample that is empty or does not parse gets a failure instead."""

    @abstractmethod
    def score_code(self, samples: Sequence[Sample], codes: Sequence[str]) -> Iterable[float | None]:
        """Return a value for each of `codes`, the programs of `samples`, or None for one that is too long."""

    def score_samples(self, samples: Sequence[Sample]) -> list[Score]:
        """Normalize `samples`, and return a score for each, in order."""
        programs = list(map(normalize_sample, samples))
        scores = [Score(failure=program.failure, detail=program.detail) for program in programs]
        codes = {index: program.code for index, program in enumerate(programs) if program.code}
        values = self.score_code([samples[index] for index in codes], list(codes.values())) if codes else ()
        for index, value in zip(codes, values, strict=True):
            scores[index] = Score(failure=FailureReason.TOO_LONG) if value is None else Score(float(value))
        return scores


@dataclass(frozen=True)
class FunctionScorer(CodeScorer):
    """Scores each candidate with `function(task, normalized_code)`, which returns a number; higher is better."""

    function: Callable[[Task, str], float]

    def score_code(self, samples: Sequence[Sample], codes: Sequence[str]) -> Iterable[float]:
        """Call `function` on each of `codes` and its sample's task."""
        return (float(self.function(sample.task, code)) for sample, code in zip(samples, codes, strict=True))


def score_samples(scorer: Scorer, samples: Sequence[Sample]) -> list[Score]:
    """Return `scorer`'s score for each of `samples`, in order. They may belong to different tasks.

    A `BatchScorer` gets all samples in one call, and any other scorer one call for each task.
    Raises `InputError` if the scorer does not return one `Score` for each candidate.
    """
    if isinstance(scorer, BatchScorer):
        return scorer.score_samples(samples)
    scores_by_index: dict[int, Score] = {}
    for task, indices in group_indices_by_task(samples).items():
        scores = scorer.score_candidates(task, [samples[index] for index in indices])
        if len(scores) != len(indices) or not all(isinstance(score, Score) for score in scores):
            raise InputError(f"score_candidates must return a Score for each of {len(indices)} candidates.")
        scores_by_index.update(zip(indices, scores, strict=True))
    return [scores_by_index[index] for index in range(len(samples))]


def compute_sample_digest(sample: Sample) -> str:
    """Return a digest of all that determines the normalized program of `sample` and the text of its task."""
    return compute_digest(_compute_task_digest(sample.task), sample.text, sample.is_completion)


@lru_cache(256)
def _compute_task_digest(task: Task) -> str:
    return compute_digest(get_language(task).name, task.prompt, task.kind, task.starter, task.entry_point, task.tests)


def group_indices_by_task(samples: Iterable[Sample]) -> dict[Task, list[int]]:
    """Return the indices of each task's `samples`, with the tasks in order of first appearance."""
    indices_by_task = defaultdict(list)
    for index, sample in enumerate(samples):
        indices_by_task[sample.task].append(index)
    return indices_by_task
