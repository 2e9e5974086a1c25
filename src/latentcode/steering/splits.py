"""Split security tasks by family, so that no variant of a training task is used for evaluation."""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Literal

from latentcode.data.benchmarks import load_security_rows
from latentcode.data.tasks import Task
from latentcode.errors import InputError
from latentcode.stats.splits import shuffle_keys
from latentcode.steering.security_prompts import SECURITY_HINTS

SplitName = Literal["fit", "validation", "test"]
_SPLIT_CYCLE: tuple[SplitName, ...] = ("fit", "test", "validation", "fit", "test", "validation", "fit", "test")


def get_family(task: Task) -> str:
    """Return the family of `task`, or the digest of its text if it has none."""
    return task.family or task.prompt_digest


def security_tasks(tasks: Iterable[Task], cwes: Collection[int] = ()) -> list[Task]:
    """Return the `tasks` whose CWE is in `cwes` (default: all supported). Raise `InputError` if there are none."""
    if unknown := set(cwes) - set(SECURITY_HINTS):
        raise InputError(f"CWE-{min(unknown)} is not covered. Choose from {', '.join(map(str, SECURITY_HINTS))}.")
    if not (selected := [task for task in tasks if task.cwe in (cwes or SECURITY_HINTS)]):
        raise InputError(f"No task has a 'cwe' in {list(cwes or SECURITY_HINTS)}. Add it, or use --tasks security.")
    return selected


def select_splits(tasks: Collection[Task], *split_names: SplitName) -> list[Task]:
    """Return the `tasks` in the splits `split_names`.

    A bundled family has a fixed split. Each CWE's other families are assigned in a fixed order, and a family with
    several CWEs is assigned under the lowest.
    """
    bundled = _load_bundled_splits()
    split_by_family = {get_family(task): bundled[task.task_id] for task in tasks if task.task_id in bundled}
    others = [task for task in tasks if get_family(task) not in split_by_family]
    for cwe in sorted({task.cwe or 0 for task in others}):
        families = {f"{cwe}/{get_family(task)}": get_family(task) for task in others if task.cwe == cwe}
        for index, key in enumerate(shuffle_keys(list(families))):
            split_by_family.setdefault(families[key], _SPLIT_CYCLE[index % len(_SPLIT_CYCLE)])
    return [task for task in tasks if split_by_family[get_family(task)] in split_names]


def get_task_keys(task: Task) -> set[str]:
    """Return the family and the text digest of `task`, by which overlap with fitted tasks is detected."""
    return {get_family(task), task.prompt_digest}


@cache
def _load_bundled_splits() -> dict[str, SplitName]:
    return {row["task_id"]: row["split"] for row in load_security_rows()}
