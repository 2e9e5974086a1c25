"""Test whether programs have their task's security weakness, by running them."""

from collections.abc import Sequence
from dataclasses import replace

from latentcode.data.tasks import Task
from latentcode.grading.runner import judge_programs
from latentcode.grading.suite_oracle import has_weakness
from latentcode.sandbox.pool import Sandbox


def judge_weakness(
    programs: Sequence[tuple[Task, str]], sandbox: Sandbox, timeout: float | None = None
) -> list[bool | None]:
    """Return, for each (task, program source) pair, whether the task's `weakness_tests` show the weakness.

    The value is None if the task has no such tests, if they cannot be judged in `sandbox`, or if the program does not
    parse, does not load or breaks them. False does not mean that the program is correct. `timeout` is in CPU seconds.
    """
    tasks = dict.fromkeys(task for task, _ in programs)
    weakness_tasks = {task: _build_weakness_task(task) for task in tasks if task.weakness_tests}
    pending = [(weakness_tasks[task], program) for task, program in programs if task in weakness_tasks]
    verdicts = iter(judge_programs(pending, sandbox, timeout))
    return [has_weakness(next(verdicts)) if task in weakness_tasks else None for task, _ in programs]


def _build_weakness_task(task: Task) -> Task:
    return replace(task, kind="own", tests=task.weakness_tests, oracle=replace(task.oracle, tests_weakness=True))
