"""Mutants that the tests kill, and confounds: rewrites of them that fail in the same way."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field, replace

from latentcode.data.io import Row
from latentcode.data.tasks import Task
from latentcode.grading.runner import judge_programs
from latentcode.jobs.digest import compute_digest, compute_software_digest
from latentcode.jobs.runner import Job
from latentcode.languages import get_entry_point, get_reference_solution
from latentcode.languages.python.mutation import Mutation, generate_mutations
from latentcode.languages.python.normalization import normalize_code
from latentcode.languages.python.refactoring import refactor_code
from latentcode.languages.python.syntax import check_syntax
from latentcode.sandbox.pool import Sandbox
from latentcode.stats.splits import shuffle_keys

# CPU seconds, or four times the reference's if that is more. Many mutants loop forever, and those are discarded.
_MUTANT_TIMEOUT = 0.3


@dataclass(frozen=True)
class Mutant:
    """A single-fault program that the tests of `task` kill, or a confound of one."""

    task: Task
    code: str
    operator: str
    line: int  # of the fault, in the mutant
    fingerprint: str
    confound_of: str | None = None  # the mutant that this rewrites

    def to_row(self) -> Row:
        """Return the output row of `latentcode mutate`."""
        row = {"task_id": self.task.task_id, "solution": self.code, "operator": self.operator}
        row |= {"confound_of": self.confound_of} if self.confound_of else {}
        line = None if self.confound_of else self.line
        return {**row, "line": line, "fingerprint": self.fingerprint, "passed": False}


@dataclass
class MutationResult:
    """The result of `mutate`."""

    killed: list[Mutant] = field(default_factory=list)
    outcome_counts: Counter[str] = field(default_factory=Counter)  # of every mutant tried: killed, survived, timeout
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by task id


def sample_mutations(tasks: Iterable[Task], max_count: int | None) -> dict[Task, list[Mutation]]:
    """Return up to `max_count` mutations of each task that has a reference. Cached, because type inference is slow."""

    def sample_task(task: Task) -> list[Mutation]:
        mutations = generate_mutations(references[task], get_entry_point(task))
        selected = set(shuffle_keys([mutation.code for mutation in mutations])[:max_count])
        return [mutation for mutation in mutations if mutation.code in selected]

    references = {task: source for task in tasks if (source := get_reference_solution(task)) is not None}
    job = Job[Task, list[Mutation]](
        label="Mutating",
        get_key=lambda task: compute_digest(
            "mutations", compute_software_digest("astroid"), references[task], get_entry_point(task), max_count
        ),
        compute_batch=lambda pending: enumerate(map(sample_task, pending)),
        encode=lambda mutations: json.dumps(list(map(astuple, mutations))).encode(),
        decode=lambda data: [Mutation(*fields) for fields in json.loads(data)],
    )
    return dict(zip(references, job.run(list(references)), strict=True))


def mutate(tasks: Iterable[Task], sandbox: Sandbox, max_count: int | None = None) -> MutationResult:
    """Mutate the reference solution of each of `tasks`, and test up to `max_count` random mutants in `sandbox`."""
    result, mutations = MutationResult(), sample_mutations(tasks := list(tasks), max_count)
    result.skipped = {task.task_id: _explain_no_mutations(task) for task in tasks if not mutations.get(task)}
    candidates = [(task, mutation) for task, task_mutations in mutations.items() for mutation in task_mutations]
    verdicts = judge_programs([(task, mutation.code) for task, mutation in candidates], sandbox, _MUTANT_TIMEOUT)
    for (task, mutation), verdict in zip(candidates, verdicts, strict=True):
        if verdict.passed is None:
            result.skipped[task.task_id] = verdict.detail
            continue
        outcome = {"pass": "survived", "timeout": "timeout"}.get(verdict.status, "killed")
        result.outcome_counts[outcome] += 1
        if outcome == "killed":
            result.killed.append(Mutant(task, mutation.code, mutation.operator, mutation.line, verdict.fingerprint))
    return result


def _explain_no_mutations(task: Task) -> str:
    if (source := get_reference_solution(task)) is None:
        return "it has no 'canonical_solution'"
    if error := check_syntax(source):
        return f"it does not parse ({error})"
    if (name := get_entry_point(task)) and not re.search(rf"\b(def|class)\s+{re.escape(name)}\b", source):
        return f"it has no function '{name}'"
    return "no operator applies to it"


def confounds(mutants: Sequence[Mutant], sandbox: Sandbox, rewrites: Sequence[str] | None = None) -> list[Mutant]:
    """Return the `rewrites` that differ from their mutant in more than comments and keep its failure fingerprint.

    `rewrites` holds one program for each of `mutants`. By default they are rule-based refactorings.
    """
    if rewrites is None:
        rewrites = [refactor_code(mutant.code, seed=mutant.code) or "" for mutant in mutants]
    changed = [
        replace(mutant, code=rewrite, confound_of=mutant.code)
        for mutant, rewrite in zip(mutants, rewrites, strict=True)
        if normalize_code(rewrite).code not in ("", normalize_code(mutant.code).code)
    ]
    verdicts = judge_programs([(confound.task, confound.code) for confound in changed], sandbox, _MUTANT_TIMEOUT)
    pairs = zip(changed, verdicts, strict=True)
    return [confound for confound, verdict in pairs if verdict.fingerprint == confound.fingerprint]
