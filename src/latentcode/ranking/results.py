"""An evaluation's metrics, as rows, tables and a report."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentcode.data.io import Row
from latentcode.reporting import figures
from latentcode.reporting.document import Figure, Report, Section, Table, flatten_estimates
from latentcode.stats.bootstrap import Estimate

ALL_PROGRAMS, NO_STUBS, ALL_SAMPLES = "all programs", "no trivial stubs", "all samples"


@dataclass(frozen=True)
class ScorerMetrics:
    """One scorer's metrics on the tasks that have both verdicts."""

    subset: str
    scorer: str
    tasks: int
    auc: Estimate  # within a task
    top1: Estimate
    auc_lead: Estimate  # of the evaluated scorer over this one, paired by task
    top1_lead: Estimate
    gap_closed: Estimate  # (top-1 - random) / (1 - random), where random is the share of programs that pass


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    results: list[ScorerMetrics]  # the evaluated scorer is first
    curves: dict[str, list[Estimate]]  # by scorer: the best-of-N pass rate over all tasks and samples, N from 1
    settings: dict[str, object]

    def result(self, scorer: str | None = None, subset: str = ALL_PROGRAMS) -> ScorerMetrics:
        """Return the metrics of `scorer`, by default the evaluated one, on `subset`."""
        key = (scorer or self.results[0].scorer, subset)
        return next(result for result in self.results if (result.scorer, result.subset) == key)

    def to_rows(self) -> list[Row]:
        """Return a row for each subset and scorer."""
        return [flatten_estimates(vars(result)) for result in self.results]

    @property
    def summary(self) -> str:
        """How the evaluated scorer compares with log-probability or, without that baseline, with random order."""
        evaluated, chance = self.result(), self.result("random")
        baseline = self.result("log-probability") if "log-probability" in self.curves else chance
        lead = baseline.auc_lead
        picker = "rank" if "rank" in self.curves else evaluated.scorer
        gap_closed = self.result(picker, ALL_SAMPLES).gap_closed.value
        relation = "beats" if lead.low > 0 else "does worse than" if lead.high < 0 else "is not shown to beat"
        return (
            f"On {evaluated.tasks} unseen tasks with both outcomes, the {evaluated.scorer} {relation} {baseline.scorer}"
            f": within-task AUC {evaluated.auc.value:.3f} against {baseline.auc.value:.3f}, a lead of {lead}. Its first"
            f" pick passes in {evaluated.top1.value:.0%} of them, against {chance.top1.value:.0%} for a random one."
            f" Over all samples, '{picker}' closes {gap_closed:.0%} of the gap between a random pick and the best."
        )

    def build_tables(self) -> Iterator[Table]:
        """Yield a table of all scorers for each subset."""
        for subset in dict.fromkeys(result.subset for result in self.results):
            evaluated = self.result(subset=subset)
            headings = {
                "scorer": "scorer",
                "auc": "AUC",
                "top1": "top-1",
                "gap_closed": "gap closed",
                "auc_lead": f"{evaluated.scorer}'s AUC lead",
            }
            results = (result for result in self.results if result.subset == subset)
            rows = [{heading: getattr(result, name) for name, heading in headings.items()} for result in results]
            title = f"{subset.capitalize()}: {evaluated.tasks} tasks"
            note = "Duplicates are kept." if subset == ALL_SAMPLES else "Duplicates are removed."
            yield Table(title, rows, f"{note} Brackets are 95% intervals over tasks.")

    def report(self) -> Report:
        """Return a report with the summary, the tables and the best-of-N curves."""
        sizes = range(1, len(self.curves["random"]) + 1)
        points = [{"N": n, **{name: curve[n - 1] for name, curve in self.curves.items()}} for n in sizes]
        panel = figures.Panel("", sizes, {name: [rate.value for rate in curve] for name, curve in self.curves.items()})
        note = "Over all unseen tasks, from N samples drawn at random, duplicates included."
        figure = Figure("Best of N", figures.plot_curves([panel], "N", "pass rate"), note)
        sections: list[Section] = [figure, *self.build_tables(), Table("Best of N, as a table", points, collapsed=True)]
        return Report("Ranking without tests", [self.summary], sections, self.settings)
