"""Convert each supported trajectory format to an `AgentRun`."""

from collections.abc import Sequence

from latentcode.agents.atif import convert_steps, is_atif
from latentcode.agents.conversation import parse_conversation
from latentcode.agents.trajectories import START_FIELD, AgentRun, Labels
from latentcode.agents.truncation import mark_truncations
from latentcode.data.io import Row


def is_run(row: Row) -> bool:
    """Return whether `row` is a trajectory in a supported format."""
    return "messages" in row or "history" in row or is_atif(row)


def parse_run(row: Row, name: str, labels: Row | None = None) -> AgentRun:
    """Convert the trajectory `row`. `name` is its task id if it has none, and `labels` the paper's `_labels.json`.

    Raises:
        LookupError, TypeError, AttributeError, ValueError: `row` is malformed.
    """
    if "task_id" in row and "steps" in row and "messages" in row:
        return AgentRun.model_validate(row)
    info = row.get("info") or {}
    entries = row["messages"] if "messages" in row else row.get("history")
    entries = list(convert_steps(row["steps"])) if entries is None else mark_truncations(entries, info, name)
    messages, steps = parse_conversation(entries)
    environment = (info.get("config") or {}).get("environment") or {}
    run = AgentRun(
        task_id=row.get("instance_id") or row.get("task_id") or name,
        resolved=row.get("resolved"),
        steps=steps,
        messages=messages,
        tools=row.get("tools") or (row.get("agent") or {}).get("tool_definitions") or [],
        start_tree=info.get(START_FIELD) or None,
        image=environment.get("image"),
        cwd=environment.get("cwd") if environment.get("image") else None,
    )
    if len(turns := row.get("trajectory") or ()) == len(steps):  # SWE-agent's format
        for step, turn in zip(steps, turns, strict=True):
            step.diff = turn["state"].get("diff") if isinstance(turn.get("state"), dict) else None
    if "command_history" in row:
        _add_release_labels(run, row["command_history"], (labels or {}).get("edits", ()))
    run.recorded = bool(info.get(START_FIELD, any(step.diff is not None for step in steps)))  # False: a snapshot failed
    return run


def _add_release_labels(run: AgentRun, commands: Sequence[Row], edits: Sequence[Row]) -> None:
    """Add diffs and labels from the paper's release, which indexes commands. A step may have none or several."""
    command_steps = [step for step in run.steps for _ in step.actions]
    if len(command_steps) != len(commands):
        raise ValueError(f"command_history has {len(commands)} commands, but messages has {len(command_steps)}")
    for step, command in zip(command_steps, commands, strict=True):
        step.diff = command.get("diff") or ""

    by_command = {edit["cmd_idx"]: edit for edit in edits}

    def parse_labels(edit: Row) -> Labels:
        start, results = (entry.get("test_results") for entry in (by_command.get(-1, {}), edit))
        if not (start and results):
            return Labels(parses=edit.get("compiles"), correct=results and results.get("resolved"))
        labels = Labels.from_results(edit.get("compiles"), _parse_test_results(results), _parse_test_results(start))
        return labels.model_copy(update={"correct": results.get("resolved", labels.correct)})

    run.start_labels = current = parse_labels(by_command[-1]) if -1 in by_command else None
    labels_by_step = {
        id(command_steps[index]): parse_labels(edit) for index, edit in sorted(by_command.items()) if index >= 0
    }
    for step in run.steps:
        step.labels = current = labels_by_step.get(id(step), current)


def _parse_test_results(tests: Row) -> dict[str, bool]:
    return {name: kind == "passed" for kind in ("passed", "failed", "error") for name in tests.get(kind) or ()}
