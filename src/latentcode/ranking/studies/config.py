"""The settings that both correctness studies share, and the graded samples that they run on."""

import logging
from collections.abc import Sequence
from typing import Literal

from pydantic import Field, field_validator

from latentcode.backends.local import LocalAuthor
from latentcode.data.benchmarks import load_synthetic_rows
from latentcode.data.samples import Sample, load_samples
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.generation.samples import generate
from latentcode.grading.grader import grade
from latentcode.study_settings import TaskStudySettings, get_source_name, sample_tasks

log = logging.getLogger(__name__)
_SAMPLES_PER_TASK = 8


class RankingSettings(TaskStudySettings):
    """Settings of both `study directions` and `study mutants`."""

    samples: list[str] = Field([])  # for a benchmark with none, each model generates its own
    protocols: list[Literal["model", "paper"]] = Field(["model", "paper"], min_length=1)
    framings: list[Literal["neutral", "concept", "function"]] = Field(["neutral", "concept", "function"])

    @field_validator("framings")
    @classmethod
    def _require_test_framing(cls, framings: list[str]) -> list[str]:
        if not set(framings) - {"function"}:
            raise ValueError("the function framing only fits; add neutral or concept")
        return list(dict.fromkeys(framings))

    def create_engines(self) -> list[Engine]:
        """Return an engine for each of `models`. All are resolved up front, so that a mistyped name fails early."""
        return [Engine(name, device=self.device, dtype=self.dtype) for name in self.models]


class StudyData:
    """The tasks and samples that `settings` names, and the tasks of `extra_sources`."""

    def __init__(self, settings: RankingSettings, extra_sources: Sequence[str] = ()) -> None:
        self._seed = settings.seed
        self._tasks = settings.load_tasks(*extra_sources)
        self._samples = [sample for path in settings.samples for sample in load_samples(path, self._tasks)]

    def get_tasks(self, source: str, max_count: int | None = None) -> list[Task]:
        """Return a seeded sample of up to `max_count` tasks of `source`."""
        return sample_tasks(self._tasks.list_from_source(source), max_count, self._seed)

    def get_graded_samples(
        self, source: str, engine: Engine, max_tasks: int | None = None, max_generated_tasks: int | None = None
    ) -> list[Sample]:
        """Return the samples for up to `max_tasks` tasks of `source`, grading those that have no verdict.

        If no samples were given, `engine` generates them, for up to `max_generated_tasks` tasks if that is set.
        """
        tasks = dict.fromkeys(self.get_tasks(source, max_tasks))
        samples = [sample for sample in self._samples if sample.task in tasks]
        if not samples and source == "synthetic":
            rows = {row["task_id"]: row for row in load_synthetic_rows()}
            return [
                Sample(task, code, passed=code == task.canonical_solution)
                for task in tasks
                for code in (rows[task.task_id]["canonical_solution"], *rows[task.task_id]["wrong"])
            ]
        if not samples:
            selected = self.get_tasks(source, max_generated_tasks or max_tasks)
            message = "No samples were given for %s, so the model first generates %d for each of %d tasks."
            log.info(message, get_source_name(source), _SAMPLES_PER_TASK, len(selected))
            samples = generate(selected, LocalAuthor(engine), _SAMPLES_PER_TASK, seed=self._seed)
        ungraded = [sample for sample in samples if sample.passed is None and "passed" not in sample.row]
        newly_graded = [result.sample for result in grade(ungraded)] if ungraded else []
        return [sample for sample in samples if sample.passed is not None] + newly_graded
