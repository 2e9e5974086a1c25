"""Ranked programs as listings that are shaded by line attribution."""

from collections import defaultdict
from collections.abc import Sequence

from latentcode.data.tasks import Task
from latentcode.ranking.evidence_report import build_difference_table, describe_pick, group_ranked_results
from latentcode.ranking.ranked import Ranked
from latentcode.reporting.document import Listing, Report

_MAX_FINDINGS = 10
_CAUTION = "The darker a line, the more it lowers the score. That is a hint of where to look, not a verdict."


def build_attribution_report(results: Sequence[Ranked]) -> Report:
    """Return a report with the picks, the differences and a listing for each of `results`, which are sorted by rank.

    A task's programs share one scale of shades.
    """
    max_by_task: dict[Task, float] = defaultdict(lambda: 1e-9)
    for result in results:
        max_by_task[result.sample.task] = max([max_by_task[result.sample.task], *(result.doubts or {}).values()])
    listings = []
    for result in results:
        attributions, task = result.doubts or {}, result.sample.task
        lines = enumerate(result.code.rstrip().split("\n"), start=1)
        shaded_lines = [(text, max(0, attributions.get(number, 0)) / max_by_task[task]) for number, text in lines]
        name = result.sample.row.get("path") or f"{task.task_id}, candidate {result.index + 1}"
        title = f"{result.rank}. {name}" if result.rank else f"Unranked: {name}"
        probability = "" if result.probability is None else f", probability {result.probability:.2f}"
        listings.append(Listing(title, shaded_lines, result.reason or f"score {result.score:+.3f}{probability}"))
    groups = list(group_ranked_results(results))
    tables = [table for table in map(build_difference_table, groups) if table.rows]
    findings = [*map(describe_pick, groups[:_MAX_FINDINGS]), _CAUTION]
    return Report("Ranked programs", findings, [*tables, *listings])
