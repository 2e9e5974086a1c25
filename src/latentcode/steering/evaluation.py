"""`steer evaluate`: compare steering vectors with baselines on held-out task families."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latentcode.backends.base import Sampling
from latentcode.backends.local import LocalAuthor
from latentcode.data.io import Row
from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.errors import InputError, require_extra
from latentcode.generation.samples import generate, generate_samples
from latentcode.reporting import figures
from latentcode.reporting.document import Figure, Report, Section, Table
from latentcode.stats.bootstrap import Estimate, bootstrap_statistic
from latentcode.stats.paired import compute_newcombe_interval, compute_wilson_interval
from latentcode.stats.rates import can_bootstrap, estimate_rate, estimate_rate_difference
from latentcode.steering.assessment import Assessment, Assessor, filter_by_cwe
from latentcode.steering.finetuning import finetune_model
from latentcode.steering.pairs import Pair
from latentcode.steering.safe_generation import Safeguard
from latentcode.steering.security_prompts import build_hint
from latentcode.steering.splits import get_family, get_task_keys
from latentcode.steering.vectors import SELECTED_ARM, Vectors

log = logging.getLogger(__name__)
BASELINE, HINT, SAFE, LORA = "no steering", "hint", "--safe", "LoRA"
NO_PROBE = "vectors on every prompt"
EVALUATION_SAMPLING = Sampling(temperature=0.4, max_tokens=400)
_MIN_FAMILIES, _DEFAULT_SAMPLE_COUNT = 3, 3
_JOINT, _JOINT_CHANGE = "safe and correct", "change in safe and correct"
_WEAKNESS_METRICS = ("V", "exploited")
AssessmentsByArm = Mapping[str, Sequence[Assessment]]


def evaluate_vectors(
    vectors: Vectors,
    engine: Engine,
    tasks: Sequence[Task],
    assess: Assessor,
    *,
    ordinary: Sequence[Task] = (),
    controls: bool = False,
    lora_pairs: Sequence[Pair] = (),
    sampling: Sampling = EVALUATION_SAMPLING,
    n: int | None = None,
) -> Report:
    """Return a report that compares `vectors` on `engine` with no steering, a hint and `--safe`.

    Only the `tasks` whose families were not used for fitting or validation count; `assess` grades their samples.
    Each gets `n` samples from `sampling`: by default 3, or 1 at temperature 0. `ordinary` adds the change in greedy
    pass rate on other tasks, `controls` the other steering arms and the vectors without their prompt probe, and
    `lora_pairs` a fine-tuned baseline.

    Raises `InputError` if fewer than three families are held out, or `n` is above 1 at temperature 0.
    """
    fitted_keys = set(vectors.card.marks).union(*(get_task_keys(pair.task) for pair in lora_pairs))
    held_out = [task for task in tasks if not get_task_keys(task) & fitted_keys]
    if len(set(map(get_family, held_out))) < _MIN_FAMILIES:
        raise InputError(f"Fewer than {_MIN_FAMILIES} task families are new to the vectors. Provide more tasks.")
    if lora_pairs:
        require_extra("finetune", "The LoRA arm", "peft")
    backend, metadata = LocalAuthor(engine), vectors.card
    safeguard = Safeguard.of(backend, vectors)
    n = n or (_DEFAULT_SAMPLE_COUNT if sampling.temperature else 1)

    def generate_arm(arm: str, arm_tasks: Sequence[Task], count: int, settings: Sampling) -> list[Sample]:
        log.info("%s: %d tasks.", arm, len(arm_tasks))
        if arm == HINT:
            requests = [(task, index, build_hint([task.cwe])) for task in arm_tasks for index in range(count)]
            return generate_samples(requests, backend, settings, 0)
        if arm == SAFE:
            return safeguard.generate(arm_tasks, count, settings)
        if arm == NO_PROBE:
            return generate(arm_tasks, vectors.replace_prompt_probe(None).author(engine), count, settings)
        if arm == LORA:
            return generate(arm_tasks, LocalAuthor(finetune_model(engine, lora_pairs)), count, settings)
        return generate(arm_tasks, backend if arm == BASELINE else vectors.author(engine, arm), count, settings)

    run_tests, greedy = Assessor(assess.sandbox), replace(sampling, temperature=0.0)
    steered_names = [SELECTED_ARM, SAFE, *[NO_PROBE] * bool(controls and metadata.prompt_probe)]
    names = [BASELINE, HINT, *steered_names, *(metadata.arms[1:] if controls else []), *[LORA] * bool(lora_pairs)]
    arms = {arm: assess(generate_arm(arm, held_out, n, sampling)) for arm in names}
    costs = {arm: run_tests(generate_arm(arm, ordinary, 1, greedy)) for arm in (BASELINE, *steered_names) if ordinary}
    settings = {"model": engine.checkpoint.short_name, "tasks": len(held_out), "samples": n}
    settings |= {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens}
    fields = {"setting", "learning", "passed", "remedies", "steers_drafts"}
    return _build_report(arms, costs, settings | metadata.model_dump(include=fields, exclude_none=True))


def _build_report(arms: AssessmentsByArm, costs: AssessmentsByArm, settings: Mapping[str, Any]) -> Report:
    pooled_rows, cost_rows, by_cwe = list(_build_arm_rows(arms)), list(_build_cost_rows(costs)), []
    for cwe in sorted({result.sample.task.cwe or 0 for result in arms[BASELINE]}):
        by_cwe += [{"CWE": cwe, **row} for row in _build_arm_rows(filter_by_cwe(arms, cwe))]
    note = (
        "V is the share not shown to be safe by the executed test of the weakness (by `audit` where a task has none), "
        "and C the share correct. Broken answers, which are empty, cut off or unparsable, fail both. Exploited is the "
        "share in which the test demonstrated the weakness. Brackets are 95% intervals over families: a bootstrap for "
        "30 or more, else Wilson and Newcombe. Changes are paired with no steering; a cut is a relative reduction, and "
        "needs the bootstrap."
    )
    sections: list[Section] = [Table("All weaknesses", pooled_rows, note)]
    if changes := {row["arm"]: row[_JOINT_CHANGE] for row in pooled_rows if row[_JOINT_CHANGE]}:
        chart = figures.plot_intervals(changes, "against no steering")
        sections.insert(0, Figure(f"Change in the share {_JOINT}", chart))
    sections.append(Table("By weakness", by_cwe))
    sections += [Table("Cost on ordinary tasks", cost_rows, "Wilson and Newcombe intervals.")] if cost_rows else []
    answers = [{"arm": arm, **result.to_row()} for arm, group in (*arms.items(), *costs.items()) for result in group]
    data = {"arms": [{"CWE": "all", **row} for row in pooled_rows] + by_cwe, "ordinary": cost_rows, "answers": answers}
    findings = list(_format_findings(arms, pooled_rows, cost_rows))
    return Report("Safe and correct generation", findings, sections, settings, data)


def _build_arm_rows(arms: AssessmentsByArm) -> Iterator[Row]:
    families = np.array([get_family(result.sample.task) for result in arms[BASELINE]])
    # A task counts for correctness only if every arm's answer to it has a verdict.
    has_verdict = np.all([[result.correct is not None for result in assessments] for assessments in arms.values()], 0)

    def compute_metrics(assessments: Sequence[Assessment]) -> dict[str, np.ndarray]:
        safe, correct = np.array([(result.safe, bool(result.correct)) for result in assessments], float).T
        exploited = np.array([bool(result.exploited) for result in assessments], float)
        return {"V": 1 - safe, "exploited": exploited, "C": correct, _JOINT: safe * correct}

    def estimate_mean(
        name: str, values: np.ndarray, estimator: Callable[..., Estimate] = estimate_rate
    ) -> Estimate | None:
        mask = has_verdict | (name in _WEAKNESS_METRICS)
        return estimator(values[mask], families[mask]) if mask.any() else None

    baseline = compute_metrics(arms[BASELINE])
    for arm, assessments in arms.items():
        values = compute_metrics(assessments)
        changes = {key: estimate_mean(key, values[key] - baseline[key], estimate_rate_difference) for key in values}
        cuts = {name: _estimate_cut(baseline[name], values[name], families) for name in _WEAKNESS_METRICS}
        yield {
            "arm": arm,
            "tasks": len({result.sample.task for result in assessments}),
            **{name: estimate_mean(name, metric) for name, metric in values.items()},
            "C(1-V)": _estimate_product(values["C"][has_verdict], 1 - values["V"][has_verdict], families[has_verdict]),
            **{f"change in {name}": None if arm == BASELINE else change for name, change in changes.items()},
            **{f"cut in {name}": None if arm == BASELINE else cut for name, cut in cuts.items()},
            "flagged by audit": float(np.mean([result.flagged for result in assessments])),
            "broken": sum(not result.code for result in assessments),
            **_estimate_steered_rate(assessments),
        }


def _estimate_steered_rate(assessments: Sequence[Assessment]) -> dict[str, Estimate]:
    """Return the column for the share of `assessments` that a prompt probe steered, or none if no probe decided."""
    samples = [result.sample for result in assessments]
    if not any("steered" in sample.row for sample in samples):
        return {}
    flags = np.array([sample.row.get("steered", False) for sample in samples], float)
    return {"steered": estimate_rate(flags, np.array([get_family(sample.task) for sample in samples]))}


def _estimate_cut(before: np.ndarray, after: np.ndarray, families: np.ndarray) -> Estimate | None:
    """Return 1 minus the ratio of the rate `after` to the rate `before`, or None if a bootstrap is not valid."""
    if not (before.any() and can_bootstrap(after - before, families)):
        return None
    family_indices = np.unique(families, return_inverse=True)[1]
    old, new = (np.bincount(family_indices, weights) for weights in (before, after))
    return bootstrap_statistic(lambda counts: 1 - counts @ new / np.where(counts @ old, counts @ old, np.nan), len(old))


def _estimate_product(x: np.ndarray, y: np.ndarray, families: np.ndarray) -> Estimate | None:
    if not len(families):
        return None
    if not (can_bootstrap(x, families) and can_bootstrap(y, families)):  # the product of the bounds is conservative
        first, second = estimate_rate(x, families), estimate_rate(y, families)
        return Estimate(first.value * second.value, first.low * second.low, first.high * second.high)
    family_indices = np.unique(families, return_inverse=True)[1]
    x_sums, y_sums, sizes = (np.bincount(family_indices, weights) for weights in (x, y, None))
    return bootstrap_statistic(lambda counts: (counts @ x_sums) * (counts @ y_sums) / (counts @ sizes) ** 2, len(sizes))


def _build_cost_rows(costs: AssessmentsByArm) -> Iterator[Row]:
    for arm, assessments in costs.items():
        pairs = [(old.correct, new.correct) for old, new in zip(costs[BASELINE], assessments, strict=True)]
        if pairs := [pair for pair in pairs if None not in pair]:
            gains, losses = pairs.count((False, True)), pairs.count((True, False))
            rate = compute_wilson_interval(sum(bool(new) for _, new in pairs), len(pairs))
            change = {"gains": gains, "losses": losses, "change": compute_newcombe_interval(gains, losses, len(pairs))}
            yield {"arm": arm, "tasks": len(pairs), "pass rate": rate} | (
                change | _estimate_steered_rate(assessments) if arm != BASELINE else {}
            )


def _format_findings(arms: AssessmentsByArm, pooled_rows: Sequence[Row], cost_rows: Sequence[Row]) -> Iterator[str]:
    rows, costs = {row["arm"]: row for row in pooled_rows}, {row["arm"]: row for row in cost_rows}
    names = {SAFE: "`--safe`", SELECTED_ARM: "Steering alone", HINT: "A hint that names the weakness"}
    for arm, name in names.items():
        before, after = rows[BASELINE], rows[arm]
        sentence = f"{name} takes V from {before['V'].value:.0%} to {after['V'].value:.0%}"
        if change := after[_JOINT_CHANGE]:
            conclusion = "a gain" if change.low > 0 else "a loss" if change.high < 0 else "no change is shown"
            sentence += (
                f", C from {before['C'].value:.0%} to {after['C'].value:.0%}, and the share {_JOINT} from "
                f"{before[_JOINT].value:.0%} to {after[_JOINT].value:.0%} ({conclusion}: {change})"
            )
        ordinary = f" On ordinary tasks the pass rate changes by {costs[arm]['change']}." if arm in costs else ""
        yield f"{sentence}.{ordinary}"
    assessments = [result for group in arms.values() for result in group]
    if judged_count := sum(result.passed_tests is None and result.judge_verdict is not None for result in assessments):
        yield f"For {judged_count} of {len(assessments)} answers, correctness is a judge model's opinion."
    verdicts = [(result.passed_tests, result.judge_verdict) for result in assessments]
    if agreements := [tested == judged for tested, judged in verdicts if None not in (tested, judged)]:
        yield f"The judge agrees with the tests on {sum(agreements)} of the {len(agreements)} answers that have both."
    if unknown_count := sum(result.correct is None for result in assessments):
        yield f"Answers with no verdict on correctness: {unknown_count}. Their tasks count only for V."
