"""Join one task's evidence into probabilities, an order and the confidence in the pick."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from latentcode.grading.verdict import Verdict
from latentcode.languages import PYTHON, get_language
from latentcode.languages.base import FailureReason
from latentcode.probes.probe import Probe
from latentcode.ranking.evidence import Confidence, Evidence, assess_confidence
from latentcode.ranking.ranked import Ranked
from latentcode.scorers.base import Score
from latentcode.scorers.calibration import Signals, compute_logit_terms, compute_probability

if TYPE_CHECKING:
    from latentcode.scorers.execution import Execution

type Candidate = tuple[Ranked, Score, Execution | None]  # with its consensus, and its execution if it was run

_NO_INPUTS = (
    "No valid input was found, so running showed little. Add an example to the task, or let a model write inputs."
)


def order_candidates(candidates: Sequence[Candidate], probe: Probe) -> list[Ranked]:
    """Return one task's results, best first, with `rank`, `probability`, `evidence` and the pick's `confidence`.

    If no candidate has a score or passes its tests, the results are returned unranked.
    """
    failure = next((execution.report.failure for _, _, execution in candidates if execution), "")
    if failure:
        note = f"Running cannot judge: {failure}. The candidates are ranked without it."
        results = order_candidates([(result, consensus, None) for result, consensus, _ in candidates], probe)
        return [replace(result, evidence=_add_note(result.evidence, note)) for result in results]
    terms: dict[int, dict[str, float]] = {}
    is_python = get_language(candidates[0][0].sample.task) is PYTHON
    for was_run in (False, True):  # with tests, only the programs that pass them are run
        scored = [item for item in candidates if item[0].score is not None and (item[2] is not None) == was_run]
        rows = compute_logit_terms(list(map(_build_signals, scored)), probe, is_python) if scored else []
        terms |= {result.index: row for (result, _, _), row in zip(scored, rows, strict=True)}
    results = [_add_evidence(result, terms.get(result.index, {}), execution) for result, _, execution in candidates]
    if not any(map(_has_score_or_pass, results)):
        return results
    results.sort(key=_get_sort_key)
    pick_program = execution.program if (execution := results[0].evidence.execution) else None
    results = [
        replace(result, rank=rank, evidence=replace(result.evidence, pick_program=pick_program))
        for rank, result in enumerate(results, start=1)
    ]
    return [replace(results[0], confidence=_assess_pick(*results)), *results[1:]]


def _build_signals(candidate: Candidate) -> Signals:
    result, consensus, execution = candidate
    logit = execution.report.programs[execution.program].logit if execution else None
    return Signals(Score(result.score, result.components), consensus, logit)


def _add_evidence(result: Ranked, terms: dict[str, float], execution: Execution | None) -> Ranked:
    evidence = Evidence(
        terms, execution, note=_NO_INPUTS if execution and not execution.report.valid_input_count else ""
    )
    if not terms:
        return replace(result, evidence=evidence)
    if (language := get_language(result.sample.task)) is not PYTHON:
        note = f"There is no probability, because it is calibrated for Python and not for {language.title}."
        return replace(result, evidence=_add_note(evidence, note))
    is_refuted = (result.verdict and result.verdict.passed is False) or not evidence.meets_expectations
    return replace(result, evidence=evidence, probability=0.0 if is_refuted else compute_probability(terms))


def _add_note(evidence: Evidence, note: str) -> Evidence:
    return replace(evidence, note=f"{evidence.note} {note}".lstrip())


def _assess_pick(pick: Ranked, *others: Ranked) -> Confidence | None:
    if pick.probability is None:
        return None
    distinct = [
        other.probability or 0
        for other in others
        if (other.evidence.difference if pick.evidence.execution else other.score != pick.score)
    ]
    execution = pick.evidence.execution
    fails_example = bool(execution and execution.report.programs[execution.program].failed_examples)
    confidence = assess_confidence(pick.probability, distinct, fails_example)
    has_passed = bool(pick.verdict and pick.verdict.passed) and pick.evidence.meets_expectations
    return Confidence.CLEAR if has_passed and confidence is Confidence.NONE_CORRECT else confidence


def _has_score_or_pass(result: Ranked) -> bool:
    return result.score is not None or bool(result.verdict and result.verdict.passed)


def _get_sort_key(result: Ranked) -> tuple[float, ...]:
    """Lower is better. Verdicts order programs as passing, not judged, then failing by the checks that passed."""
    is_too_long = result.failure is FailureReason.TOO_LONG  # it may be correct, unlike one that cannot run
    is_invalid = not (_has_score_or_pass(result) or is_too_long)
    verdict = result.verdict or Verdict("pass")
    test_order = {True: (0, 0), None: (1, 0), False: (2, -verdict.passed_check_count)}[verdict.passed]
    constraints = is_invalid, result.sample.has_findings, *test_order, not result.evidence.meets_expectations
    return *constraints, is_too_long, -round(sum(result.evidence.terms.values()), 9)
