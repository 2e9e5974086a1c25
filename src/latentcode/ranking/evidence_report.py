"""The evidence behind each task's pick, as sentences and as tables."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from latentcode.ranking.evidence import Confidence
from latentcode.ranking.ranked import Ranked
from latentcode.reporting.document import Table

_MAX_SHOWN = 3  # differences for each task
_ADVICE = "Answer with --expect, as in --expect {!r}."


def get_candidate_name(result: Ranked) -> str:
    """Return the file of `result`, or its position in the input."""
    return str(result.sample.row.get("path") or f"candidate {result.index + 1}")


def group_ranked_results(results: Sequence[Ranked]) -> Iterator[list[Ranked]]:
    """Yield the candidates of each task that has a pick. `results` must be in the order of `sort_by_rank`."""
    groups = (list(group) for _, group in groupby(results, lambda result: result.sample.task))
    return (group for group in groups if group[0].rank)


def describe_pick(results: Sequence[Ranked]) -> str:
    """Return a sentence on the first of one task's `results`, with any limit of its evidence."""
    pick = results[0]
    details = [f"probability {pick.probability:.2f}"] if pick.probability is not None else []
    if execution := pick.evidence.execution:
        report = execution.report
        passed_count = report.programs[execution.program].passed_example_count
        details += [f"passes {passed_count} of {report.example_count} examples"] * bool(report.example_count)
        details.append(f"compared on {report.valid_input_count} inputs")
    sentences = [f"Pick: {get_candidate_name(pick)}" + f" ({', '.join(details)})" * bool(details) + "."]
    if pick.confidence not in (None, Confidence.CLEAR):
        sentences.append(f"{str(pick.confidence).capitalize()}.")
    return " ".join(filter(None, [*sentences, pick.evidence.note]))


def build_difference_table(results: Sequence[Ranked]) -> Table:
    """Return the smallest input on which each of the best of one task's `results` differs from the first."""
    pick, advice = results[0], ""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for result in results:
        if not (execution := result.evidence.execution):
            continue
        name = get_candidate_name(result)
        for example in execution.report.programs[execution.program].failed_examples[:1]:
            row = {
                "input": example.input,
                "candidate": f"{name} {example.outcome}",
                "against": f"expected: {example.expected}",
            }
            rows.setdefault((example.input, example.outcome), row)
        if (difference := result.evidence.difference) and pick.evidence.execution:
            outcome, expected = (
                difference.describe_outcome(item.program) for item in (execution, pick.evidence.execution)
            )
            row = {
                "input": difference.source,
                "candidate": f"{name} {outcome}",
                "against": f"{get_candidate_name(pick)} {expected}",
            }
            rows.setdefault((difference.source, outcome), row)
            if not advice and difference.channel == "result" and len(difference.steps) == 1:
                advice = _ADVICE.format(
                    difference.source
                    + expected.replace("returns", " ==", 1).replace("raises", " raises", expected.startswith("raises"))
                )
    title = f"Where the candidates differ: {pick.sample.task.task_id}"
    return Table(title, list(rows.values())[:_MAX_SHOWN], advice)
