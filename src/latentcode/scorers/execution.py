"""Evidence from running the candidates: the task's examples, and agreement on generated inputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from latentcode.backends.base import GenerationBackend, GenerationRequest, Sampling
from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.differential.examples import parse_expectation
from latentcode.differential.features import (
    check_examples,
    compute_disagreement_features,
    compute_program_features,
    find_hanging_programs,
)
from latentcode.differential.hints import Description
from latentcode.differential.model_inputs import build_input_prompt, parse_model_inputs
from latentcode.differential.report import ExecutionReport, build_failure_report, build_report
from latentcode.differential.search import SearchResult, infer_entry_point, search_inputs
from latentcode.differential.steps import Input
from latentcode.generation.samples import generate_completions
from latentcode.grading.verdict import CannotJudgeError
from latentcode.jobs.digest import compute_digest, compute_software_digest
from latentcode.jobs.runner import Job
from latentcode.languages import PYTHON, extract_sample_code, get_language, normalize_sample
from latentcode.sandbox.pool import Sandbox
from latentcode.sandbox.toolchain import compute_toolchain_identity
from latentcode.scorers.base import BatchScorer, Score, group_indices_by_task
from latentcode.scorers.execution_model import WEIGHTS_PATH, compute_execution_logits
from latentcode.scorers.run_options import RunOptions

_HANG_PENALTY = 4.0
_INPUT_SAMPLING, _INPUT_REPLY_COUNT = Sampling(temperature=0.7, max_tokens=400), 2


class ProgramGroup(NamedTuple):
    """One task's distinct programs in a canonical order, so that a result does not depend on the candidates' order."""

    task: Task
    programs: list[str]
    counts: list[int]  # of the candidates that each stands for
    model_inputs: tuple[Input, ...] = ()


class Execution(NamedTuple):
    """A candidate's task's report, and the candidate's index among its programs."""

    report: ExecutionReport
    program: int


@dataclass(frozen=True)
class ExecutionScorer(BatchScorer):
    """Scores candidates by running them in the sandbox. It needs no tests.

    Its components are the baselines `examples` (the share passed) and `majority` (the share of the candidates that
    behave the same on every input).
    """

    options: RunOptions = field(default_factory=RunOptions)

    def score_samples(self, samples: Sequence[Sample]) -> list[Score]:
        """Return the logit of each of `samples`, which is compared with the other samples of its task."""
        scores = []
        for sample, execution in zip(samples, self.execute_samples(samples), strict=True):
            if execution is None:
                scores.append(Score(failure=(program := normalize_sample(sample)).failure, detail=program.detail))
                continue
            own = execution.report.programs[execution.program]
            share = own.passed_example_count / max(execution.report.example_count, 1)
            scores.append(Score(own.logit, {"examples": share, "majority": own.majority_share}))
        return scores

    def execute_samples(self, samples: Sequence[Sample]) -> list[Execution | None]:
        """Run each task's distinct programs. A sample that holds no valid program gets None."""
        groups, positions = list[ProgramGroup](), dict[int, tuple[int, int]]()
        for task, indices in group_indices_by_task(samples).items():
            group, programs = build_program_group(task, [samples[index] for index in indices])
            positions |= {
                index: (len(groups), program)
                for index, program in zip(indices, programs, strict=True)
                if program is not None
            }
            groups += [group] * bool(group.programs)
        if self.options.input_backend:
            groups = _add_model_inputs(groups, self.options.input_backend, self.options.seed)
        with nullcontext(self.options.sandbox) if self.options.sandbox else Sandbox() as sandbox:
            reports = _build_job(sandbox, tuple(self.options.expectations), self.options.seed).run(groups)
        found = {index: Execution(reports[group], program) for index, (group, program) in positions.items()}
        return [found.get(index) for index in range(len(samples))]


def build_program_group(task: Task, candidates: Sequence[Sample]) -> tuple[ProgramGroup, list[int | None]]:
    """Return the distinct valid programs of `candidates`, and each candidate's index among them."""
    codes = [normalize_sample(candidate).code for candidate in candidates]
    counts = Counter(filter(None, codes))
    indices = {code: index for index, code in enumerate(sorted(counts, key=lambda code: (-counts[code], code)))}
    programs = list(indices)
    if get_language(task) is not PYTHON:  # the normal form lacks `main` and exports, so it is not run
        sources = sorted(zip(codes, map(extract_sample_code, candidates), strict=True))
        programs = list(map(dict(sources).__getitem__, indices))
    group = ProgramGroup(task, programs, [counts[code] for code in indices])
    return group, [indices.get(code) for code in codes]


def search_group(
    group: ProgramGroup, sandbox: Sandbox, expectations: Sequence[Input] = (), seed: int = 0
) -> SearchResult:
    """Run the programs of `group` on `expectations`, its task's examples and generated inputs."""
    return search_inputs(group.task, group.programs, sandbox, [*expectations, *group.model_inputs], seed)


def _build_job(sandbox: Sandbox, sources: tuple[str, ...], seed: int) -> Job[ProgramGroup, ExecutionReport]:
    prefix = compute_digest("execution", compute_software_digest(), WEIGHTS_PATH.read_bytes(), sources, seed)

    def get_key(group: ProgramGroup) -> str:
        task = group.task
        description: tuple[object, ...] = task.prompt, task.kind, task.entry_point, task.oracle.preamble
        if task.language or sandbox.run_command:
            description += (task.language, compute_toolchain_identity(sandbox))
        return compute_digest(prefix, sandbox.get_identity(*group.programs), description, *group[1:])

    def inspect_group(group: ProgramGroup) -> ExecutionReport:
        expectations = [parse_expectation(source, get_language(group.task).name) for source in sources]
        try:
            result, counts = search_group(group, sandbox, expectations, seed), np.array(group.counts)
        except CannotJudgeError as cause:
            return build_failure_report(str(cause), len(group.programs))
        examples, description = check_examples(result.trials, len(counts)), Description(group.task.prompt)
        features, programs = compute_disagreement_features(result, examples, counts, description)
        logits = compute_execution_logits(features, programs, compute_program_features(result, examples, counts))
        # Hangs are too rare in the training data to be learned.
        logits = np.where(find_hanging_programs(result), logits.min() - _HANG_PENALTY, logits)
        return build_report(result, examples, expectations, logits, counts, description)

    def compute_batch(groups: list[ProgramGroup]) -> Iterator[tuple[int, ExecutionReport]]:
        return sandbox.map(inspect_group, groups)

    return Job(
        label="Running",
        get_key=get_key,
        compute_batch=compute_batch,
        encode=lambda report: report.model_dump_json().encode(),
        decode=ExecutionReport.model_validate_json,
        should_cache=lambda report: not report.failure,  # the user may be about to install the toolchain
        get_group=lambda group: group.task,
    )


def _add_model_inputs(groups: list[ProgramGroup], backend: GenerationBackend, seed: int) -> list[ProgramGroup]:
    names = {
        index: name for index, group in enumerate(groups) if (name := infer_entry_point(group.task, group.programs))
    }
    requests = [
        GenerationRequest(build_input_prompt(groups[index].task.prompt, name), seed + offset)
        for index, name in names.items()
        for offset in range(_INPUT_REPLY_COUNT)
    ]
    replies, extended = iter(generate_completions(requests, backend, _INPUT_SAMPLING)), list(groups)
    for index, name in names.items():
        inputs = [steps for _ in range(_INPUT_REPLY_COUNT) for steps in parse_model_inputs(next(replies).text, name)]
        extended[index] = groups[index]._replace(model_inputs=tuple(inputs))
    return extended
