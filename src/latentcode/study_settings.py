"""The settings that all studies share, loaded from flags or a TOML file."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from latentcode.data.io import PathLike, read_text, validate_row
from latentcode.data.task_files import load_tasks
from latentcode.data.tasks import Task, TaskSet
from latentcode.errors import InputError
from latentcode.settings import DEFAULT_MODEL
from latentcode.stats.splits import shuffle_keys


class BaseStudySettings(BaseModel):
    """Settings of every study. Unknown keys are rejected."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    seed: int = 0
    device: str | None = None
    dtype: str | None = None

    @classmethod
    def load(cls, file: PathLike | None = None, **flags: Any) -> Self:
        """Return the settings in the TOML `file`, overridden by those `flags` that are neither None nor empty.

        Raises:
            InputError: `file` is not valid TOML, or a setting is unknown or invalid.
        """
        try:
            file_values = tomllib.loads(read_text(file)) if file else {}
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{file}: this is not valid TOML ({error}). Correct it.") from None
        overrides = {name: value for name, value in flags.items() if value not in (None, [])}
        return validate_row(cls, file_values | overrides, str(file or "The study's options"))

    def to_report_dict(self) -> dict[str, Any]:
        """Return the settings with local paths reduced to their base names, because reports get shared."""
        return {name: _strip_directories(value) for name, value in self.model_dump().items()}


class TaskStudySettings(BaseStudySettings):
    """Settings of a study that runs models on benchmarks."""

    tasks: list[str] = Field(min_length=1)  # each source is a separate benchmark
    models: list[str] = Field([DEFAULT_MODEL], min_length=1)
    max_tasks: int | None = Field(None, ge=10)  # per benchmark, sampled at random

    def load_tasks(self, *extra_sources: str) -> TaskSet:
        """Return the tasks of `tasks` and `extra_sources`. Raise `InputError` if two files have the same name."""
        tasks = load_tasks(*self.tasks, *extra_sources)
        if len({get_source_name(source) for source in tasks.sources}) < len(tasks.sources):
            raise InputError("Two task files have the same name. Rename one, so that the report can tell them apart.")
        return tasks


def get_source_name(source: str) -> str:
    """Return the benchmark name or file path `source` without its directory and JSON extension."""
    return Path(source).name.partition(".json")[0]


def sample_tasks(tasks: Sequence[Task], max_count: int | None, seed: int = 0) -> list[Task]:
    """Return up to `max_count` random `tasks`, in order. For one `seed`, a larger `max_count` gives a superset."""
    selected_ids = set(shuffle_keys([task.task_id for task in tasks], seed)[:max_count])
    return [task for task in tasks if task.task_id in selected_ids]


def _strip_directories(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_strip_directories, value))
    return Path(value).name if isinstance(value, str) and Path(value.partition(":")[0]).exists() else value
