"""Search for inputs that tell a task's programs apart, guided by coverage and by disagreement."""

import ast
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from latentcode.data.tasks import Task
from latentcode.differential.disagreement import (
    Disagreement,
    count_valid_steps,
    find_disagreements,
    group_disagreements,
)
from latentcode.differential.domain import Domain
from latentcode.differential.examples import find_examples
from latentcode.differential.hints import Description
from latentcode.differential.interface import Interface, Operation, find_entry_points, infer_interface
from latentcode.differential.observation import CHANNELS, ProgramRunner, Runner, RunSettings, Trial, get_outcome
from latentcode.differential.sampling import ValueSampler
from latentcode.differential.scenarios import (
    Scenario,
    mutate_scenario,
    read_example_scenario,
    render_steps,
    sample_scenario,
    shrink_scenario,
)
from latentcode.differential.script_inputs import mutate_script_input
from latentcode.differential.steps import Input, make_script_input
from latentcode.grading.livecodebench import PREAMBLE
from latentcode.languages import PYTHON, get_entry_point, get_language
from latentcode.languages.python.syntax import parse_source
from latentcode.sandbox.pool import Sandbox

# Steps in each round: one of sampling, then two of mutation. Counts, unlike a time budget, keep a run repeatable.
_ROUND_STEPS = (140, 110, 80)
_COST_BY_LIBRARY = {"pandas": 9.0, "asyncio": 3.0, "numpy": 1.5}
_COST_BY_FIXTURE = {"write_file(": 2, "make_directory(": 6}
_MAX_CONFIRMED_GROUPS, _MAX_SHRUNK_INPUTS = 16, 40
_SCRIPT_INPUT_DISTANCE = 1.0


@dataclass(frozen=True)
class SearchResult:
    """What running one task's programs showed."""

    entry_point: str
    trials: list[Trial] = field(default_factory=list)
    groups: list[list[Disagreement]] = field(default_factory=list)  # of disagreements that split programs alike
    translate_input: Callable[[Input], Input] = tuple  # to the programs' language, for display


def infer_entry_point(task: Task, programs: Sequence[str]) -> str:
    """Return the function or class of `programs` that inputs for `task` call, or "" if they are scripts."""
    if get_language(task) is not PYTHON:  # a model's tests are read as Python
        return ""
    return find_entry_points(list(map(_parse_program, programs)), get_entry_point(task), task.prompt)[0]


def search_inputs(
    task: Task, programs: Sequence[str], sandbox: Sandbox, extra_inputs: Sequence[Input] = (), seed: int = 0
) -> SearchResult:
    """Run `programs` on the examples of `task` and on generated inputs.

    Args:
        task: Its examples are run, and its wording bounds the inputs. Its tests are not used.
        programs: Whole programs that parse.
        sandbox: Where they run.
        extra_inputs: More inputs, from a model or from the user.
        seed: The same seed gives the same inputs.

    Raises:
        CannotJudgeError: The programs need a toolchain or a command that is missing.
    """
    language = get_language(task).name
    if sandbox.run_command or language != PYTHON.name:
        from latentcode.differential import javascript  # this imports tree-sitter

        if sandbox.run_command or not javascript.are_callable(programs, language):
            return _search_standard_input(task, programs, sandbox, seed)
        text, modules = javascript.translate_examples(task.prompt), javascript.outline_programs(programs, language)
    else:
        text, modules = task.prompt, list(map(_parse_program, programs))
    description = Description(text)
    name, own_names = find_entry_points(modules, get_entry_point(task), text)
    interface = infer_interface(name, modules, own_names, description) if name else None
    first = interface.setup[0] if interface else Operation(name)
    callee = first.template.removesuffix("({arguments})").rpartition(" ")[2]
    examples = find_examples(text, callee, sum(parameter.is_required for parameter in first.parameters))
    attributes = [method.template.removeprefix("subject.") for method in interface.methods] if interface else []
    preamble = PREAMBLE if task.benchmark.has_implicit_imports else task.benchmark.build_calibration_stub(task.starter)
    settings = RunSettings(
        name,
        tuple(attributes),
        tuple(description.error_names),
        task.oracle.preamble + preamble,
        task.benchmark.is_official,
    )
    if language == PYTHON.name:
        runner = ProgramRunner(sandbox, programs, own_names, settings)
    else:
        runner = javascript.NodeProgramRunner(sandbox, programs, own_names, settings, language, modules)
        javascript.apply_annotations(interface, programs, own_names)
    search = _Search(runner, interface, ValueSampler(description, random.Random(seed)))
    search.run_rounds(examples, extra_inputs)
    return SearchResult(name, search.trials, search.confirm_disagreements(), runner.translate_input)


def _search_standard_input(task: Task, programs: Sequence[str], sandbox: Sandbox, seed: int) -> SearchResult:
    from latentcode.differential.command_runner import CommandProgramRunner

    runner = CommandProgramRunner(sandbox, programs, get_language(task).name)
    search = _Search(runner, None, ValueSampler(Description(task.prompt), random.Random(seed)))
    search.run_rounds(find_examples(task.prompt, ""), ())
    return SearchResult("", search.trials, search.confirm_disagreements())


def _parse_program(program: str) -> ast.Module:
    return parse_source(program) or ast.Module([])


class _Search:
    def __init__(self, runner: Runner, interface: Interface | None, sampler: ValueSampler) -> None:
        self._runner, self._interface, self._sampler = runner, interface, sampler
        self._domain = Domain(sampler)
        self._cost = max((_COST_BY_LIBRARY[name] for name in runner.preloaded), default=1.0)
        self._scenarios: dict[Trial, Scenario] = {}
        self._seen: set[Input] = set()
        self.trials: list[Trial] = []

    def run_rounds(self, examples: Sequence[Input], extra_inputs: Sequence[Input]) -> None:
        interface, sampler, rng = self._interface, self._sampler, self._sampler.rng
        given = [Trial(steps) for steps in dict.fromkeys([*examples, *extra_inputs])]
        if interface is None:
            samples = [steps[0].code for steps in examples if steps[0].kind == "script"]
            mutated = dict.fromkeys(mutate_script_input(rng.choice(samples), rng) for _ in range(60 * bool(samples)))
            self._run_trials(given + [Trial(make_script_input(text), _SCRIPT_INPUT_DISTANCE) for text in mutated])
            return
        seeds = list(filter(None, (read_example_scenario(trial.steps, interface) for trial in given)))

        def draw_scenario(parents: Sequence[Scenario], mutation_share: float) -> Scenario:
            if not parents or rng.random() > mutation_share:
                return sample_scenario(interface, sampler)
            scenario = mutate_scenario(rng.choice(parents), interface, sampler)
            return mutate_scenario(scenario, interface, sampler) if rng.random() < 0.3 else scenario

        for number, step_count in enumerate(_ROUND_STEPS):
            parents = seeds + self._select_parents()
            scenarios = (draw_scenario(parents, 0.75 if number else 0.4) for _ in range(3 * step_count))
            scale = 4 if interface.methods else 1  # a method call is cheap, and one input needs many
            self._run_trials(given * (number == 0) + self._make_trials(scenarios, scale * step_count / self._cost))

    def confirm_disagreements(self) -> list[list[Disagreement]]:
        """Shrink the best input of each group, and run it again to find the programs that are nondeterministic."""
        groups = sorted(group_disagreements(self.trials), key=lambda group: (group[0].trial.distance, -len(group)))
        originals = list(dict.fromkeys(group[0].trial for group in groups[:_MAX_CONFIRMED_GROUPS]))
        repeats = [Trial(trial.steps, trial.distance) for trial in originals]
        smaller = (
            scenario
            for trial in originals
            if trial in self._scenarios and self._interface
            for scenario in islice(shrink_scenario(self._scenarios[trial], self._interface), 12)
        )
        shrunk = self._make_trials(smaller, _MAX_SHRUNK_INPUTS / self._cost)
        self._runner.run_trials(repeats[::-1] + shrunk, seed=1, includes_repr=True)
        nondeterministic = {
            (program, channel)
            for original, repeat in zip(originals, repeats, strict=True)
            for program, runs in enumerate(zip(original.observations, repeat.observations, strict=True))
            for first, second in zip(*runs, strict=False)
            for channel in CHANNELS
            if get_outcome(first, channel) != get_outcome(second, channel)
        }
        for original, repeat in zip(originals, repeats, strict=True):
            original.observations = [
                new or old for old, new in zip(original.observations, repeat.observations, strict=True)
            ]
        self.trials += shrunk
        return group_disagreements(self.trials, nondeterministic)

    def _make_trials(self, scenarios: Iterable[Scenario], step_count: float) -> list[Trial]:
        trials = []
        for scenario in scenarios:
            if step_count <= 0:
                break
            if (steps := render_steps(scenario)) not in self._seen:
                self._seen.add(steps)
                trials.append(Trial(steps, self._domain.measure_distance(scenario)))
                self._scenarios[trials[-1]] = scenario
                step_count -= len(steps) + sum(
                    cost * step.source.count(name) for step in steps for name, cost in _COST_BY_FIXTURE.items()
                )
        return trials

    def _run_trials(self, trials: list[Trial]) -> None:
        self._runner.run_trials(trials)
        self.trials += trials

    def _select_parents(self) -> list[Scenario]:
        """Return the valid inputs worth mutating, repeated by weight: those with a rare result or new coverage."""
        parents: list[Scenario] = []
        seen: set[object] = set()
        for trial, scenario in self._scenarios.items():
            if trial.distance < 3 and count_valid_steps(trial) == len(trial.steps):
                result = get_outcome(next(filter(None, trial.observations))[-1], "result")
                traits = {result, *(disagreement.partition for disagreement in find_disagreements(trial))} - seen
                seen |= traits
                weight = 3 * trial.has_new_coverage + (result in traits) + 2 * bool(traits - {result})
                parents += [scenario] * weight * (2 if trial.distance < 1 else 1)
        return parents
