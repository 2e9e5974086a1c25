"""The `AgentRun` record, to which every trajectory format is converted."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from latentcode.data.io import PathLike, read_rows, validate_row
from latentcode.data.messages import Message
from latentcode.errors import InputError

PROPERTIES = ("parses", "correct", "improved", "regressed")
DIFF_FIELD, START_FIELD = "latentcode_diff", "latentcode_start"  # where a recorded run keeps its snapshots
COLLECTION_ERROR_PREFIX = "::"  # precedes the name of a test file that fails to load
PassedByTest = Mapping[str, bool]  # whether each test passed


class Labels(BaseModel, frozen=True):
    """The properties of a workspace snapshot. None means unknown."""

    parses: bool | None = None
    correct: bool | None = None
    improved: bool | None = None
    regressed: bool | None = None

    @classmethod
    def from_results(
        cls, parses: bool | None, results: PassedByTest, start: PassedByTest, required: Collection[str] = ()
    ) -> Labels:
        """Return the labels for the test `results`, compared with the `start` results, and the `parses` flag.

        Only the `required` tests count, by default those in `start`: a missing test fails, and an added one is ignored.
        A file that did not load at the start represents its tests until it loads.
        """
        tests = set(required or start)
        for file in [name for name in tests if name.startswith(COLLECTION_ERROR_PREFIX)]:
            prefixes = tuple(file.removeprefix(COLLECTION_ERROR_PREFIX) + separator for separator in (".", "::"))
            tests = tests - {file} | ({name for name in results if name.startswith(prefixes)} or {file})
        passing, passing_at_start = ({name for name in tests if passed.get(name)} for passed in (results, start))
        return cls(
            parses=parses,
            correct=bool(tests) and passing == tests,
            improved=len(passing) > len(passing_at_start),
            regressed=bool(passing_at_start - passing),
        )


class RunMessage(Message):
    """A message of a run."""

    reasoning_content: str | None = None
    copied: bool | None = None  # an assistant turn from another conversation: it is context, and not a step


class Step(BaseModel):
    """One assistant turn."""

    message: int  # its index in the run's messages
    actions: list[str] = []
    context: list[tuple[int, int]] | None = None  # [start, stop) ranges of the messages seen; None if all earlier ones
    diff: str | None = None  # from the start to after this step; None if unchanged since the last, or not recorded
    labels: Labels | None = None  # of the workspace after this step

    def get_history(self) -> list[int]:
        """Return the indexes of the messages that the model saw before this step, in order."""
        ranges = [(0, self.message)] if self.context is None else self.context
        return [index for start, stop in ranges for index in range(start, stop)]


class AgentRun(BaseModel):
    """One run of an agent on a task: its messages, steps and outcome."""

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="allow")

    task_id: str
    source: str = ""  # its file, relative to the imported directory
    resolved: bool | None = None
    steps: list[Step]
    messages: list[RunMessage]
    tools: list[dict[str, Any]] = []
    recorded: bool = False  # whether the steps' diffs are known
    start_tree: str | None = None  # git's hash of the workspace at the start
    start_labels: Labels | None = None
    image: str | None = None  # of its container
    cwd: str | None = None

    @model_validator(mode="after")
    def _validate_contexts(self) -> Self:
        for step in self.steps:
            if not all(0 <= start <= stop <= step.message for start, stop in step.context or ()):
                raise ValueError(f"'context' must be ranges within [0, {step.message}], got {step.context}")
        return self

    def to_row(self) -> dict[str, Any]:
        """Return the run as a JSON row that `load_runs` reads."""
        return {**self.model_dump(exclude_none=True), "resolved": self.resolved}

    @property
    def labels_before_steps(self) -> list[Labels | None]:
        """The labels of the workspace that the model saw at each step: an edit counts from the next step."""
        return [self.start_labels, *(step.labels for step in self.steps)][: len(self.steps)]

    def get_step_text(self, step_index: int) -> str:
        """Return the last observation before step `step_index`, followed by that step's reply and actions."""
        step, start = self.steps[step_index], self.steps[step_index - 1].message + 1 if step_index else 0
        indexes = [*(index for index in step.get_history() if index >= start), step.message]
        return "\n".join([*(self.messages[index].text for index in indexes), *step.actions])


def load_runs(*paths: PathLike) -> list[AgentRun]:
    """Load the runs in `paths`, written by `agent import` or `agent label`.

    Raises:
        InputError: A row is not a valid imported run, or there are no rows.
    """
    runs = []
    for location, row in (entry for path in paths for entry in read_rows(path)):
        if not {"task_id", "steps", "messages"} <= row.keys():
            raise InputError(f"{location}: this is not an imported run. Run `latentcode agent import` on it first.")
        runs.append(run := validate_row(AgentRun, row, location))
        if [step.message for step in run.steps] != [
            index for index, message in enumerate(run.messages) if message.role == "assistant" and not message.copied
        ]:
            raise InputError(f"{location}: 'steps' do not match the assistant's messages. Import the run again.")
    if not runs:
        raise InputError(f"{paths[0]} holds no runs. Make it with `latentcode agent import`.")
    return runs
