"""`study directions`: how the method, framing, pooling and training data affect a correctness direction."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.ranking.studies.anova_tables import IN_DISTRIBUTION, anova_panels
from latentcode.ranking.studies.candidate_sets import (
    FOLD_COUNT,
    PROTOCOLS,
    FoldSplit,
    assign_task_folds,
    build_candidate_sets,
    build_nested_splits,
    build_outer_splits,
    equalize_sizes,
    truncate_sets,
)
from latentcode.ranking.studies.config import RankingSettings, StudyData
from latentcode.ranking.studies.summary import (
    Summary,
    build_sweep_tables,
    export_directions,
    plot_configurations,
    plot_layers,
)
from latentcode.ranking.studies.sweep import run_sweep
from latentcode.reporting.document import Report, Section, Table
from latentcode.study_settings import get_source_name

_MAX_SOURCE_TASKS = 200  # to generate samples for; about half then have both outcomes, and 96 are used
_MIN_REPORTED_VARIANCE = 0.02
_ACCURACY_PANEL = 3  # the others hold shares of variance


class DirectionSettings(RankingSettings):
    """Settings of `study directions`."""

    sources: list[str] | None = None  # out-of-distribution training tasks

    @property
    def training_sources(self) -> list[str]:
        """`sources`, or by default MBPP+ and the synthetic tasks."""
        if self.sources is not None:
            return [source for source in self.sources if source != "none"]
        # A study of only the bundled tasks downloads nothing.
        return [] if self.tasks == ["synthetic"] else ["mbpp+", "synthetic"]


def study_directions(settings: DirectionSettings) -> Report:
    """Sweep every configuration for the models and benchmarks in `settings`, and return the report.

    Raises:
        InputError: An input is invalid, or no benchmark has ten tasks with both a correct and a wrong program.
    """
    data = StudyData(settings, settings.training_sources)
    summaries, warnings = list[Summary](), list[str]()
    for engine in settings.create_engines():
        for benchmark in settings.tasks:
            designs = dict(_build_designs(benchmark, engine, data, settings, warnings))
            for (protocol, source), result in run_sweep(engine, designs, settings.framings).items():
                labels = {"model": engine.checkpoint.short_name, "benchmark": get_source_name(benchmark)}
                summaries.append(Summary({**labels, "protocol": protocol, "source": source}, result))
        engine.unload_weights()
    if not summaries:
        raise InputError(" ".join([*warnings, "Add samples with --samples, or more tasks."]))
    return _build_report(summaries, warnings, settings)


def _build_designs(
    benchmark: str, engine: Engine, data: StudyData, settings: DirectionSettings, warnings: list[str]
) -> Iterator[tuple[tuple[str, str], list[FoldSplit]]]:
    """Yield ((protocol, training source), splits). A protocol with too few tasks adds to `warnings` instead."""
    samples = data.get_graded_samples(benchmark, engine, settings.max_tasks)
    sources = {
        name: data.get_graded_samples(name, engine, None, _MAX_SOURCE_TASKS) for name in settings.training_sources
    }
    for protocol in settings.protocols:
        sets = equalize_sizes(build_candidate_sets(samples, protocol))
        if len(sets) < FOLD_COUNT:
            warnings.append(
                f"{get_source_name(benchmark)}, {PROTOCOLS[protocol]}: only {len(sets)} tasks have both a correct "
                f"and a wrong program, and {FOLD_COUNT} are needed."
            )
            continue
        pairs = truncate_sets(sets)  # as in the paper, training and validation use one pair per task
        outer = build_outer_splits(pairs, pairs, sets, assign_task_folds(sets, settings.seed))
        yield (protocol, IN_DISTRIBUTION), outer
        for name, source_samples in sources.items():
            source_sets = build_candidate_sets(source_samples, protocol)
            yield (protocol, get_source_name(name)), build_nested_splits(source_sets, outer, settings.seed)


def _build_report(summaries: Sequence[Summary], warnings: list[str], settings: DirectionSettings) -> Report:
    findings, sections = [], list[Section]()
    for title, group in groupby(summaries, lambda summary: "{model} on {benchmark}".format_map(summary.labels)):
        members = list(group)
        columns = {"{protocol}\n{source:.15}".format_map(summary.labels): summary for summary in members}
        by_protocol = {PROTOCOLS[s.labels["protocol"]]: s for s in members if s.labels["source"] == IN_DISTRIBUTION}
        findings += [summary.format_finding(f"{title}, {protocol}") for protocol, summary in by_protocol.items()]
        sections += [plot_layers(title, by_protocol.items()), plot_configurations(title, columns)]

    configuration_table, data = build_sweep_tables(summaries)
    anova_rows = []
    anova_note = (
        "Fractions of the variance in accuracy, of 2% or more. Panel 1: in distribution. 2: the same, by benchmark. "
        "4: construction, data and model."
    )
    for protocol in settings.protocols:
        rows = [row for row in data["sweep"] if row["protocol"] == protocol]
        try:
            anova_rows += [{"protocol": protocol, **row} for row in anova_panels(rows)]
        except InputError:
            anova_note += f" The {protocol} protocol has none, as some model lacks a benchmark or source."
    data["sources"] = [
        {"protocol": row["protocol"], "benchmark": row["benchmark"], "source": row["term"], "accuracy": row["value"]}
        for row in anova_rows
        if row["panel"] == _ACCURACY_PANEL
    ]
    data["anova"] = [row for row in anova_rows if row["panel"] != _ACCURACY_PANEL]
    reported_rows = [row for row in data["anova"] if row["panel"] > 2 or row["value"] >= _MIN_REPORTED_VARIANCE]
    note = (
        "Each fold chooses its configuration and layer on its own validation tasks. The 'model' protocol compares a "
        "model's passing answer with failures; the 'paper' protocol compares the reference with them, which also "
        "rewards identifying the author. Brackets are 95% intervals over tasks."
    )
    sections.append(Table("Directions and their controls", [summary.to_row() for summary in summaries], note))
    if data["sources"]:
        sections.append(Table("Accuracy by source", data["sources"], "The mean over models and configurations."))
    sections += [Table("Analysis of variance", reported_rows, anova_note, collapsed=True), configuration_table]
    data["directions"], directions = export_directions(summaries)
    return Report("Correctness directions", findings + warnings, sections, settings.to_report_dict(), data, directions)
