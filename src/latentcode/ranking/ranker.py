"""Order a task's candidate programs, best first."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from latentcode.data.io import PathLike
from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.errors import InputError, LatentcodeError
from latentcode.grading.runner import judge_programs
from latentcode.grading.verdict import Verdict
from latentcode.languages import extract_sample_code
from latentcode.languages.detection import assign_languages
from latentcode.probes.probe import Probe, load_probe_for_model
from latentcode.ranking.attribution import compute_line_attributions
from latentcode.ranking.ordering import order_candidates
from latentcode.ranking.ranked import Ranked
from latentcode.sandbox.pool import Sandbox
from latentcode.scorers.base import group_indices_by_task
from latentcode.scorers.consensus import ConsensusScorer
from latentcode.scorers.probe import ProbeScorer
from latentcode.scorers.run_options import RunOptions
from latentcode.settings import FASTEST_DTYPE

if TYPE_CHECKING:
    from latentcode.scorers.execution import Execution

_MAX_LISTED = 3  # tasks, and reasons per task, in an error message


@dataclass(frozen=True)
class Ranker:
    """Ranks programs with `probe`. Raises `InputError` if `engine` lacks the weights that it was fitted on."""

    probe: Probe
    engine: Engine
    scorer: ProbeScorer = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scorer", ProbeScorer(self.probe, self.engine))

    @classmethod
    def load(
        cls,
        probe: Probe | PathLike | None = None,
        *,
        model: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        share: Engine | None = None,
    ) -> Ranker:
        """Return a ranker for a probe and the model that it names. The weights load on first use.

        Args:
            probe: A probe, or a path or name for `Probe.load`. By default, the bundled probe for `model` or for a
                `share` that was loaded from a directory, and else that of `Probe.load()`.
            model: The name or directory of a copy of the probe's model.
            device: Passed to `Engine`.
            dtype: Passed to `Engine`. By default "fastest", which is int8 on most x86 CPUs.
            share: An engine to reuse if it has the weights of the probe's model, whatever its dtype.

        Raises:
            InputError: The probe file is missing or damaged, or `model` has other weights.
        """
        if not isinstance(probe, Probe):
            # A user who gives a model's directory may be offline, so a probe for that model is preferred.
            local_model = share.checkpoint.name if share and Path(share.checkpoint.name).is_absolute() else None
            probe = load_probe_for_model(name) if (name := model or local_model) and not probe else Probe.load(probe)
        if share and probe.card.model.matches_engine(share):
            return cls(probe, share)
        return cls(probe, probe.card.model.load_engine(model, device, dtype or FASTEST_DTYPE))

    def rank(
        self,
        spec: str | Task,
        candidates: Sequence[str],
        *,
        explain: bool = False,
        sandbox: Sandbox | None = None,
        run: bool | RunOptions = False,
    ) -> list[Ranked]:
        """Return one task's candidates, best first.

        Args:
            spec: The task, or its prompt.
            candidates: Function bodies, whole programs or chat replies.
            explain: As in `rank_samples`.
            sandbox: As in `rank_samples`.
            run: As in `rank_samples`.

        Raises:
            InputError: `spec` is blank, or `candidates` is not a list of strings.
            LatentcodeError: No candidate has a score or passes the tests. `rank_samples` gives each reason.
        """
        if isinstance(candidates, str) or not all(isinstance(text, str) for text in candidates):
            raise InputError("candidates must be a list of strings, one for each program.")
        task = spec if isinstance(spec, Task) else Task("task", spec)
        if not isinstance(task.prompt, str) or not task.prompt.strip():
            raise InputError("spec must hold the task's text: programs are scored against it.")
        results = self.rank_samples(
            [Sample(task, text) for text in candidates], explain=explain, sandbox=sandbox, run=run
        )
        require_winners(results)
        return sort_by_rank(results)

    def rank_samples(
        self,
        samples: Sequence[Sample],
        *,
        explain: bool = False,
        sandbox: Sandbox | None = None,
        run: bool | RunOptions = False,
    ) -> list[Ranked]:
        """Return a result for each sample, in input order. Candidates with equal evidence rank in that order.

        If no candidate of a task has a score or passes its tests, each of them has `rank` None and a `reason`.

        Args:
            samples: Candidates of any tasks.
            explain: Also compute line attributions, as `doubts`.
            sandbox: Run the tasks' tests in it. Verdicts then decide the order, and the other evidence breaks ties.
            run: Also run the candidates on the task's examples and on generated inputs, and compare their behavior.
                Without `run` or `sandbox`, no program is run.

        Raises:
            InputError: `sandbox` is given, and the tests can judge none of the programs.
        """
        samples = assign_languages(samples)
        # Tests run first, so that unusable ones are reported before the model loads.
        verdicts = _run_tests(samples, sandbox) if sandbox else [None] * len(samples)
        executions = _run_candidates(samples, verdicts, run, sandbox) if run else [None] * len(samples)
        results = [
            Ranked(samples[index], index, score.value, score.components, score.failure, score.detail, None, verdict)
            for index, (score, verdict) in enumerate(zip(self.scorer.score_samples(samples), verdicts, strict=True))
        ]
        if explain:
            scored = {result.index: result.sample for result in results if result.score is not None}
            attributions = compute_line_attributions(self.engine, self.probe, list(scored.values()))
            for index, doubts in zip(scored, attributions, strict=True):
                results[index] = replace(results[index], doubts=doubts)
        consensus = ConsensusScorer().score_samples(samples)
        for indices in group_indices_by_task(samples).values():
            group = [(results[index], consensus[index], executions[index]) for index in indices]
            for result in order_candidates(group, self.probe):
                results[result.index] = result
        return results


def sort_by_rank(results: Sequence[Ranked]) -> list[Ranked]:
    """Return `results` grouped by task in input order, best first. Unranked candidates keep their input order."""
    task_indices = {task: index for index, task in enumerate(dict.fromkeys(result.sample.task for result in results))}
    return sorted(results, key=lambda result: (task_indices[result.sample.task], result.rank or 0))


def require_winners(results: Iterable[Ranked], other_count: int = 0) -> None:
    """Raise `LatentcodeError`, with the task ids and the reasons, if any task in `results` has no rank 1.

    The message also counts `other_count` such tasks that are not in `results`.
    """
    reasons_by_task: dict[Task, list[str]] = defaultdict(list)
    for result in results:
        if result.rank is None:
            reasons_by_task[result.sample.task].append(str(result.reason))
    if not reasons_by_task:
        return
    details = [
        f"'{task.task_id}' ({'; '.join(list(dict.fromkeys(reasons))[:_MAX_LISTED])})"
        for task, reasons in list(reasons_by_task.items())[:_MAX_LISTED]
    ]
    if (omitted_count := max(len(reasons_by_task) - _MAX_LISTED, 0) + other_count) > 0:
        details.append(f"and {omitted_count:,} more")
    raise LatentcodeError(
        f"No candidate can be scored, so there is no rank 1 for task {', '.join(details)}. "
        "Provide a program that parses and fits the model's context."
    )


def _run_tests(samples: Sequence[Sample], sandbox: Sandbox) -> Sequence[Verdict | None]:
    verdicts = judge_programs([(sample.task, extract_sample_code(sample)) for sample in samples], sandbox)
    if verdicts and all(verdict.passed is None for verdict in verdicts):
        raise InputError(f"The tests cannot judge these programs: {verdicts[0].detail}. Fix or omit the tests.")
    return verdicts


def _run_candidates(
    samples: Sequence[Sample], verdicts: Sequence[Verdict | None], run: bool | RunOptions, sandbox: Sandbox | None
) -> list[Execution | None]:
    """Programs that failed their tests are known to be wrong, so they get no vote unless all of their task's did."""
    from latentcode.scorers.execution import ExecutionScorer

    options = run if isinstance(run, RunOptions) else RunOptions()
    has_failed = [bool(verdict and verdict.passed is False) for verdict in verdicts]
    groups = group_indices_by_task(samples).values()
    indices = [index for group in groups for index in [index for index in group if not has_failed[index]] or group]
    scorer = ExecutionScorer(replace(options, sandbox=options.sandbox or sandbox))
    executions = dict(zip(indices, scorer.execute_samples([samples[index] for index in indices]), strict=True))
    return list(map(executions.get, range(len(samples))))
