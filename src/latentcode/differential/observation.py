"""Run programs on inputs in the sandbox, and read back what each step did."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypedDict

from pydantic import TypeAdapter, ValidationError

from latentcode.differential.steps import Input
from latentcode.errors import LatentcodeError
from latentcode.grading.verdict import CannotJudgeError
from latentcode.sandbox.pool import Limits, Sandbox

# Besides the result, a step's effects: its exception's class, changed arguments, whether the result shares memory
# with an argument, printed text, calls of callbacks and of `sleep`, and changed files.
CHANNELS = ("result", "error", "arguments", "aliasing", "output", "calls", "files")
RAISES, TIMEOUT = "<raises>", "<timeout>"

_READY = b"ready\n"
_LIMITS = Limits(cpu_seconds=3, idle_seconds=1, memory_bytes=2 * 2**30, file_bytes=8 * 2**20)
_INPUT_LIMITS = {"max_lines": 8000, "input_seconds": 0.25, "example_seconds": 0.5}
# Each costs a program several milliseconds in every round, unless the supervisor has imported it.
_COMMON_IMPORTS = ("_strptime", "argparse", "csv", "dataclasses", "inspect", "statistics", "urllib.parse")
_SLOW_IMPORTS = {"asyncio": {"async"}, "numpy": set(), "pandas": {"pd", "df"}}


class Observation(TypedDict, total=False):
    """One step of one program. Values are canonical text."""

    value: str
    repr: str
    consumer: str  # the function that awaited or exhausted the result
    error: str
    is_deliberate: bool
    timeout: bool
    is_expected: bool
    arguments: str
    aliasing: str
    output: str
    calls: str
    files: str


class _Report(TypedDict):
    steps: list[Observation]
    is_new: bool


_REPORT = TypeAdapter(_Report)


@dataclass(eq=False)
class Trial:
    """One input, and each program's observations of its steps. A program that did not reach it has none."""

    steps: Input
    distance: float = 0  # from the task's domain
    observations: list[list[Observation]] = field(default_factory=list)
    has_new_coverage: bool = False

    @property
    def is_example(self) -> bool:
        return any(step.expected is not None for step in self.steps)


def get_outcome(observation: Observation, channel: str) -> str:
    """Return the text by which programs are compared in `channel`."""
    if channel == "result":
        return TIMEOUT if "timeout" in observation else observation.get("value", RAISES)
    return str(observation.get(channel, ""))


@dataclass(frozen=True)
class RunSettings:
    """How one task's programs are loaded and observed."""

    entry_point: str  # the name that inputs call
    attributes: tuple[str, ...] = ()  # by which objects of the programs' own classes are compared
    error_names: tuple[str, ...] = ()  # exceptions that the task asks for
    preamble: str = ""  # source that runs before each program
    benchmark: bool = False  # whether the language rules of the named benchmarks apply


class Runner(Protocol):
    """Runs one task's programs."""

    preloaded: tuple[str, ...]  # the slow libraries that they use

    def run_trials(self, trials: Sequence[Trial], seed: int = 0, includes_repr: bool = False) -> None:
        """Fill in the observations of `trials`."""


class ProgramRunner:
    """Runs `programs` in `sandbox`, each in a process of its own. `own_names` holds each one's entry point."""

    def __init__(
        self, sandbox: Sandbox, programs: Sequence[str], own_names: Sequence[str], settings: RunSettings
    ) -> None:
        self._sandbox, self._programs, self._own_names = sandbox, programs, own_names
        self._stopped: set[int] = set()
        used = set(re.findall(r"\w+", "\n".join(programs)))
        used |= {name for name, words in _SLOW_IMPORTS.items() if used & words}
        self.preloaded = tuple(name for name in _SLOW_IMPORTS if name in used)
        preload = [
            ".observer",
            *_COMMON_IMPORTS,
            *(".virtual_loop" if name == "asyncio" else name for name in self.preloaded),
        ]
        self._job = {"mode": "observe", "preload": preload, **vars(settings), **_INPUT_LIMITS}

    def run_trials(self, trials: Sequence[Trial], seed: int = 0, includes_repr: bool = False) -> None:
        """Fill in the observations of `trials`. A program that hangs or crashes is not run again."""
        inputs = list(map(self._encode_input, trials))

        def run_program(index: int) -> list[_Report]:
            if index in self._stopped or not trials:
                return []
            reports = _parse_reports(self._run_program(index, inputs, seed, includes_repr))
            if len(reports) < len(trials):
                self._stopped.add(index)
                reports.append({"steps": [{"timeout": True}], "is_new": False})
            return reports

        reports = dict(self._sandbox.map(run_program, range(len(self._programs))))
        for index, trial in enumerate(trials):
            found = [own[index] if index < len(own) else None for _, own in sorted(reports.items())]
            trial.observations = [report["steps"][: len(trial.steps)] if report else [] for report in found]
            trial.has_new_coverage = any(report and report["is_new"] for report in found)

    def translate_input(self, steps: Input) -> Input:
        """Return `steps` in the syntax of the programs' language."""
        return steps

    def _encode_input(self, trial: Trial) -> list[Any]:
        return [list(step) for step in trial.steps]

    def _run_program(self, index: int, inputs: list[Any], seed: int, includes_repr: bool) -> bytes:
        """Return a line of JSON for each input that the program `index` completes."""
        job: dict[str, Any] = {"program": self._programs[index], "own_name": self._own_names[index], "inputs": inputs}
        job |= self._job | {"seed": seed, "includes_repr": includes_repr}
        result = self._sandbox.run_job(job, _LIMITS, stdin=b"")
        if not result.output.startswith(_READY):
            cause = result.summary.get("failures") or result.exceeded_limit or f"exit status {result.exit_code}"
            if self._job["preamble"]:  # other tasks may still run
                cause = cause[0]["message"] if isinstance(cause, list) else cause
                raise CannotJudgeError(f"the task's own code does not load ({cause}). Check --python")
            raise LatentcodeError(f"The sandbox could not prepare to run the candidates ({cause}). Check --python.")
        return result.output.removeprefix(_READY)


def _parse_reports(output: bytes) -> list[_Report]:
    """The program can write to the stream too, so the reports end at the first line that is not one."""
    reports = []
    for line in output.splitlines():
        try:
            reports.append(_REPORT.validate_python(json.loads(line)))
        except ValueError, ValidationError, RecursionError:
            break
    return reports
