"""Observe programs that read standard input, with the build and run commands of the sandbox."""

from collections.abc import Sequence

from latentcode.differential.observation import Observation, Trial
from latentcode.differential.steps import Step
from latentcode.grading.commands import Build, CommandResult, CommandRunner
from latentcode.grading.livecodebench import is_same_output
from latentcode.grading.verdict import CannotJudgeError
from latentcode.sandbox.pool import Sandbox
from latentcode.sandbox.runtime.canonical import shorten_text

_INPUT_TIMEOUT = 1.9  # CPU seconds, the start of a virtual machine included


class CommandProgramRunner:
    """Builds each of `programs`, which are in `language`, once, and runs it in a new process for each input.

    Raises `CannotJudgeError` if a command or its toolchain is missing, or if no program builds.
    """

    preloaded: tuple[str, ...] = ()

    def __init__(self, sandbox: Sandbox, programs: Sequence[str], language: str) -> None:
        self._sandbox, self._runner = sandbox, CommandRunner(sandbox, language)
        self._builds = [build for _, build in sorted(sandbox.map(self._runner.build_program, programs))]
        if all(build.error for build in self._builds):
            raise CannotJudgeError(f"no program builds: {self._builds[0].error}")

    def run_trials(self, trials: Sequence[Trial], seed: int = 0, includes_repr: bool = False) -> None:
        """Fill in the observations of `trials`. A program that hangs twice does not reach the later ones."""
        scripts = [trial for trial in trials if trial.steps[0].kind == "script"]
        steps = [trial.steps[0] for trial in scripts]
        observations = dict(self._sandbox.map(lambda build: self._observe_steps(build, steps), self._builds))
        for trial in trials:
            trial.observations = [[] for _ in self._builds]
        for program, own in observations.items():
            for trial, observation in zip(scripts, own, strict=False):
                trial.observations[program] = [observation]

    def _observe_steps(self, build: Build, steps: list[Step]) -> list[Observation]:
        if build.error or not steps:
            return [{"error": f"an error: {build.error}"} for _ in steps]
        results = self._runner.run_inputs(build, [step.code for step in steps], _INPUT_TIMEOUT)
        return list(map(_build_observation, steps, results, strict=False))


def _build_observation(step: Step, result: CommandResult) -> Observation:
    if result.is_timeout:
        return {"timeout": True}
    if result.exit_code:
        return {"error": f"an error (status {result.exit_code})"}
    lines = [" ".join(line.split()) for line in result.stdout.strip().splitlines()]
    observation: Observation = {"value": shorten_text(repr("\n".join(lines)))}
    if step.expected is not None:
        observation["is_expected"] = is_same_output(result.stdout, step.expected)
    return observation
