"""The part of a search's result that is cached and shown to the user."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from latentcode.differential.disagreement import Disagreement, count_valid_steps
from latentcode.differential.features import ExampleResults, is_relevant
from latentcode.differential.hints import Description
from latentcode.differential.observation import Observation, Trial, get_outcome
from latentcode.differential.search import SearchResult
from latentcode.differential.steps import Input, Step, format_input

_MAX_DIFFERENCES, _MAX_FAILED_EXAMPLES, _EXCLUDED_DISTANCE = 48, 3, 3
_EFFECT_TEMPLATES = {
    "arguments": ("changes its mutable arguments to {}", "leaves its arguments unchanged"),
    "aliasing": ("returns {}", "returns no mutable object"),
    "output": ("prints {!r}", "prints nothing"),
    "calls": ("makes the calls {}", "makes no call"),
    "files": ("leaves the files {}", "changes no file"),
}


class Difference(BaseModel):
    """An input on whose last step some programs differ."""

    steps: tuple[Step, ...]
    channel: str
    labels: dict[int, int]  # by program; programs with equal labels behave alike
    observations: dict[int, list[Observation]]  # by label

    @property
    def source(self) -> str:
        return format_input(self.steps)

    def describe_outcome(self, program: int) -> str:
        """Return what `program` does in the last step, as a phrase such as "returns 0"."""
        return describe_observation(self.observations[self.labels[program]][-1], self.channel)


class FailedExample(BaseModel):
    input: str
    expected: str
    outcome: str


class ProgramReport(BaseModel):
    logit: float  # the weighed evidence that the program is correct
    passed_example_count: int
    failed_examples: list[FailedExample]  # the first few
    meets_expectations: bool  # those that the user stated
    majority_share: float  # of the candidates whose results equal its own on every input


class ExecutionReport(BaseModel):
    """What running one task's distinct programs showed."""

    entry_point: str
    example_count: int
    valid_input_count: int
    programs: list[ProgramReport]
    differences: list[Difference]  # the most ordinary and shortest inputs first
    failure: str = ""  # why the programs could not be run; the other fields then hold no evidence
    agreement: Difference | None = None  # an ordinary input on which the programs return the same value

    def find_difference(self, first: int, second: int) -> Difference | None:
        """Return the smallest input on which the programs `first` and `second` differ, if one was found."""
        for difference in self.differences:
            if {first, second} <= difference.labels.keys() and difference.labels[first] != difference.labels[second]:
                return difference
        return None


def describe_observation(observation: Observation, channel: str = "result") -> str:
    """Return what a step did in `channel`, as a phrase."""
    if channel in _EFFECT_TEMPLATES:
        effect = observation.get(channel)
        return _EFFECT_TEMPLATES[channel][not effect].format(effect)
    if "value" in observation:
        return f"returns {observation.get('repr', observation['value'])}"
    return f"raises {observation['error']}" if "error" in observation else "does not finish"


def build_report(
    result: SearchResult,
    examples: ExampleResults,
    expectations: Sequence[Input],
    logits: np.ndarray,
    counts: np.ndarray,
    description: Description,
) -> ExecutionReport:
    """Summarize `result`. `logits` and `counts` hold each program's evidence and how many candidates it stands for."""
    valid = [trial for trial in result.trials if count_valid_steps(trial) == len(trial.steps)]
    signatures = [
        hash(tuple(get_outcome(step, "result") for trial in valid for step in trial.observations[program]))
        for program in range(len(counts))
    ]
    stated = [trial for trial in result.trials if trial.steps in expectations]
    programs = []
    for program, passed in enumerate(examples.passed):
        failed = [
            FailedExample(
                input=format_input(steps := _translate_steps(trial, index, result)),
                expected=str(steps[-1].expected).replace("!", "raises ", steps[-1].is_error_expected),
                outcome=describe_observation((trial.observations[program][: index + 1] or [{}])[-1]),
            )
            for (trial, index), has_passed in zip(examples.checks, passed, strict=True)
            if not has_passed
        ]
        met_count = sum(step.get("is_expected", False) for trial in stated for step in trial.observations[program])
        programs.append(
            ProgramReport(
                logit=logits[program],
                passed_example_count=passed.sum(),
                failed_examples=failed[:_MAX_FAILED_EXAMPLES],
                meets_expectations=met_count
                == sum(step.expected is not None for trial in stated for step in trial.steps),
                majority_share=counts[np.equal(signatures, signatures[program])].sum() / counts.sum(),
            )
        )
    shown = [
        group[0]
        for group in result.groups
        if group[0].trial.distance < _EXCLUDED_DISTANCE and is_relevant(group[0], description)
    ]
    shown.sort(key=lambda item: (item.trial.distance >= 1, item.channel != "result", len(item.source)))
    return ExecutionReport(
        entry_point=result.entry_point,
        example_count=len(examples.checks),
        valid_input_count=len(valid),
        programs=programs,
        differences=[_build_difference(item, result) for item in shown[: max(_MAX_DIFFERENCES, 4 * len(counts))]],
        agreement=_find_agreement(valid, result),
    )


def _find_agreement(trials: Sequence[Trial], result: SearchResult) -> Difference | None:
    for trial in trials:
        outcomes = {
            program: own[-1].get("value")
            for program, own in enumerate(trial.observations)
            if len(own) == len(trial.steps)
        }
        if not trial.distance and len(values := set(outcomes.values())) == 1 and not values & {None, "None"}:
            agreement = Disagreement(trial, len(trial.steps) - 1, "result", dict.fromkeys(outcomes, ""))
            return _build_difference(agreement, result)
    return None


def build_failure_report(cause: str, program_count: int) -> ExecutionReport:
    """Return the report for `program_count` programs that cannot be run because of `cause`."""
    program = ProgramReport(
        logit=0, passed_example_count=0, failed_examples=[], meets_expectations=True, majority_share=1
    )
    return ExecutionReport(
        entry_point="",
        example_count=0,
        valid_input_count=0,
        programs=[program] * program_count,
        differences=[],
        failure=cause,
    )


def _build_difference(disagreement: Disagreement, result: SearchResult) -> Difference:
    outcomes, step_count = list(dict.fromkeys(disagreement.outcomes.values())), disagreement.step_index + 1
    labels = {program: outcomes.index(outcome) for program, outcome in disagreement.outcomes.items()}
    observations = {label: disagreement.trial.observations[program][:step_count] for program, label in labels.items()}
    steps = _translate_steps(disagreement.trial, disagreement.step_index, result)
    return Difference(steps=steps, channel=disagreement.channel, labels=labels, observations=observations)


def _translate_steps(trial: Trial, last_index: int, result: SearchResult) -> Input:
    steps = trial.steps[: last_index + 1]
    return result.translate_input(steps) or steps
