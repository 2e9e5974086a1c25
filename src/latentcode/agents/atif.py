"""Read the Agent Trajectory Interchange Format (ATIF), in which one run may span several files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from latentcode.agents.conversation import IS_COPY, RESETS_HISTORY
from latentcode.data.io import Row, read_rows
from latentcode.errors import InputError


@dataclass(frozen=True)
class JoinedTrajectory:
    """A trajectory with the steps of its continuations appended."""

    row: Row
    continuation_paths: list[Path]
    subagent_paths: list[Path]
    problem: str | None  # why the last continuation could not be read


def is_atif(row: Row) -> bool:
    """Return whether `row` is an ATIF trajectory."""
    return str(row.get("schema_version", "")).startswith("ATIF")


def join_continuations(row: Row, path: Path) -> JoinedTrajectory:
    """Follow `continued_trajectory_ref` from `row`, the trajectory in `path`, until the run ends or a file is bad.

    Raises:
        ValueError: The references form a cycle.
    """
    steps, paths, problem, current = list(row["steps"]), [path.resolve()], None, row
    while reference := current.get("continued_trajectory_ref"):
        try:
            next_path = _find_continuation(reference, path)
            current = next((next_row for _, next_row in read_rows(next_path)), {})
            if not (is_atif(current) and isinstance(current.get("steps"), list)):
                raise InputError(f"{next_path} is not an ATIF trajectory.")
        except InputError as error:
            problem = f"{paths[-1]}: the run is imported without its continuation. {error}"
            break
        if next_path in paths:
            raise ValueError(f"continued_trajectory_ref {reference!r} forms a cycle")
        paths.append(next_path)
        # Copied steps at the start of a continuation are the whole context that the model was given.
        steps += [step | {RESETS_HISTORY: step.get(IS_COPY)} for step in current["steps"][:1]] + current["steps"][1:]
    subagent_paths = [
        (path.parent / subagent["trajectory_path"]).resolve()
        for step in steps
        for result in _get_results(step)
        for subagent in result.get("subagent_trajectory_ref") or ()
        if subagent.get("trajectory_path")
    ]
    return JoinedTrajectory(row | {"steps": steps}, paths[1:], subagent_paths, problem)


def convert_steps(steps: Sequence[Row]) -> Iterator[Row]:
    """Yield the ATIF `steps` and their observations as log entries for `parse_conversation`."""
    for step in steps:
        is_copy = {IS_COPY: step.get(IS_COPY)}
        yield is_copy | {
            "role": "assistant" if step["source"] == "agent" else step["source"],
            "content": step.get("message"),
            "reasoning_content": step.get("reasoning_content"),
            "tool_calls": step.get("tool_calls"),
            RESETS_HISTORY: step.get(RESETS_HISTORY),
        }
        # At a "replace" boundary, the step's observation is the summary that replaces the history.
        replaces_history = ((step.get("extra") or {}).get("context_management") or {}).get("boundary") == "replace"
        for result in _get_results(step):
            if (call_id := result.get("source_call_id")) or result.get("content"):
                yield is_copy | {
                    "role": "tool" if call_id else "user",
                    "content": result.get("content"),
                    "tool_call_id": call_id,
                    RESETS_HISTORY: replaces_history,
                }
                replaces_history = False


def _get_results(step: Row) -> Sequence[Row]:
    return (step.get("observation") or {}).get("results") or ()


def _find_continuation(reference: str, path: Path) -> Path:
    """Resolve `reference` within the directory of `path`. Exported files may have a prefix that it lacks."""
    prefix = path.name.rpartition("trajectory")[0]
    for name in (prefix + reference, reference, f"{prefix}{reference}.gz"):
        candidate = path.parent / name
        if ".." not in Path(name).parts and not Path(name).is_absolute() and candidate.is_file():
            return candidate.resolve()
    raise InputError(f"continued_trajectory_ref {reference!r} is not a file in {path.parent}. Copy it there.")
