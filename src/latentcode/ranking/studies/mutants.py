"""`study mutants`: whether pairs that differ in one fault give a better direction than a model's failures."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import NamedTuple

from pydantic import Field

from latentcode.backends.factory import BackendConfig, create_backend
from latentcode.data.io import Row
from latentcode.data.tasks import Task
from latentcode.errors import InputError
from latentcode.generation.samples import rewrite_programs
from latentcode.grading.mutants import Mutant, confounds, mutate
from latentcode.languages import get_reference_solution
from latentcode.ranking.studies.candidate_sets import (
    FOLD_COUNT,
    PROTOCOLS,
    CandidateSet,
    CandidateSets,
    FoldSplit,
    assign_task_folds,
    build_candidate_sets,
    build_outer_splits,
    equalize_sizes,
    normalize_program,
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
from latentcode.sandbox.pool import Sandbox
from latentcode.study_settings import get_source_name

log = logging.getLogger(__name__)
_HELD_OUT, _REAL_FAILURES = "held-out pairs", "real failures"
_SetsByKey = Mapping[tuple[str, str], CandidateSets]


class MutantSettings(RankingSettings):
    """Settings of `study mutants`."""

    max_mutants: int | None = Field(None, ge=1)  # tested per task, sampled at random
    max_confounds: int = Field(8, ge=1)  # mutants per task that are rewritten
    rewriter: str | None = None  # a model that generates the confounds; by default they are rule-based
    endpoint: str | None = Field(None, exclude=True)  # serves the rewriter; never reported, as it may contain a key
    python: str | None = Field(None, exclude=True)


class Design(NamedTuple):
    """The label columns of one experiment."""

    fitted_on: str
    pairs: str  # M-Only, MC, or real failures for comparison
    sampling: str
    tested_on: str
    protocol: str
    layer_from: str


def study_mutants(settings: MutantSettings) -> Report:
    """Fit directions on mutants of the benchmarks in `settings`, test them on real failures, and return the report.

    Raises:
        InputError: An input is invalid, or too few tasks have killed mutants.
    """
    data, engines = StudyData(settings), settings.create_engines()
    mutant_sets, count_rows = {}, []
    with Sandbox(settings.python) as sandbox:
        for source in settings.tasks:
            name, tasks = get_source_name(source), data.get_tasks(source, settings.max_tasks)
            log.info("Generating and testing the mutants of %d tasks of %s.", len(tasks), name)
            mutants = mutate(tasks, sandbox, settings.max_mutants)
            rewrites = _generate_confounds(mutants.killed, sandbox, settings)
            mutant_sets[name] = _build_mutant_sets(mutants.killed, rewrites, settings.seed)
            count = len({mutant.task for mutant in mutants.killed})
            count_rows.append({"benchmark": name, "tasks": count, **mutants.outcome_counts, "confounds": len(rewrites)})

    summaries = []
    for engine in engines:
        graded = {get_source_name(s): data.get_graded_samples(s, engine, settings.max_tasks) for s in settings.tasks}
        targets: _SetsByKey = {
            (name, protocol): sets
            for (name, samples), protocol in product(graded.items(), settings.protocols)
            if len(sets := equalize_sizes(build_candidate_sets(samples, protocol))) >= FOLD_COUNT
        }
        designs = dict(_build_designs(mutant_sets, targets, settings.seed))
        for design, result in run_sweep(engine, designs, settings.framings).items():
            summaries.append(Summary({"model": engine.checkpoint.short_name, **design._asdict()}, result))
        engine.unload_weights()
    if not any(summary.labels["tested_on"] == _HELD_OUT for summary in summaries):
        raise InputError(f"Too few tasks have killed mutants. Give {FOLD_COUNT} or more, with tests and a reference.")
    return _build_report(summaries, count_rows, settings)


def _build_mutant_sets(mutants: Sequence[Mutant], rewrites: Sequence[Mutant], seed: int) -> _SetsByKey:
    """Return candidate sets by (variant, sampling).

    Weighted sampling keeps one mutant per task, drawn by its operator's frequency, and one confound.
    """
    operator_counts = Counter(mutant.operator for mutant in mutants)
    by_task: dict[Task, tuple[list[Mutant], list[Mutant]]] = defaultdict(lambda: ([], []))
    for mutant in (*mutants, *rewrites):
        by_task[mutant.task][mutant.confound_of is not None].append(mutant)
    sets: dict[tuple[str, str], CandidateSets] = defaultdict(tuple)
    for task, groups in by_task.items():
        correct, rng = normalize_program(task, get_reference_solution(task)), random.Random(f"{seed}:{task.task_id}")
        # Skip mutants whose fault normalization removes, and those that empty the function.
        codes = {mutant.code: normalize_program(task, mutant.code) for group in groups for mutant in group}
        plain, rewritten = ([mutant for mutant in group if codes[mutant.code] not in ("", correct)] for group in groups)
        if not plain or not correct:
            continue
        sampled = rng.choices(plain, [operator_counts[mutant.operator] for mutant in plain])
        for key, wrong in {
            ("M-Only", "weighted"): sampled,
            ("MC", "weighted"): sampled + rng.sample(rewritten, min(1, len(rewritten))),
            ("M-Only", "paired"): plain,
            ("MC", "paired"): plain + rewritten,
        }.items():
            sets[key] += (CandidateSet(task, correct, tuple(dict.fromkeys(codes[mutant.code] for mutant in wrong))),)
    return dict(sets)


def _generate_confounds(mutants: list[Mutant], sandbox: Sandbox, settings: MutantSettings) -> list[Mutant]:
    selected = []
    for task, group in groupby(mutants, lambda mutant: mutant.task):
        task_mutants, rng = list(group), random.Random(f"{settings.seed}:{task.task_id}")
        selected += rng.sample(task_mutants, min(len(task_mutants), settings.max_confounds))
    if not settings.rewriter:
        return confounds(selected, sandbox)
    backend = create_backend(BackendConfig(settings.rewriter, settings.endpoint, settings.device, settings.dtype))
    return confounds(selected, sandbox, rewrite_programs([(mutant.task, mutant.code) for mutant in selected], backend))


def _build_designs(
    mutant_sets: Mapping[str, _SetsByKey], targets: _SetsByKey, seed: int
) -> Iterator[tuple[Design, list[FoldSplit]]]:
    # All designs share one fold assignment, so that a task used for training, even as a mutant, is never a test task.
    all_sets = [sets for by_key in (targets, *mutant_sets.values()) for sets in by_key.values()]
    folds = assign_task_folds((candidates for sets in all_sets for candidates in sets), seed)
    for source, by_key in mutant_sets.items():
        for (variant, sampling), train in by_key.items():
            design = Design(source, variant, sampling, _HELD_OUT, "", "pairs")
            yield design, build_outer_splits(train, train, by_key[variant, "weighted"], folds)
            for (target, protocol), test in targets.items():
                for layer_from, validation in (("pairs", train), ("benchmark", truncate_sets(test))):
                    design = Design(source, variant, sampling, target, protocol, layer_from)
                    yield design, build_outer_splits(train, validation, test, folds)
    for (target, protocol), test in targets.items():
        design = Design(target, _REAL_FAILURES, "", target, protocol, "benchmark")
        yield design, build_outer_splits(truncate_sets(test), truncate_sets(test), test, folds)


def _build_report(summaries: Sequence[Summary], count_rows: list[Row], settings: MutantSettings) -> Report:
    primary: dict[str, dict[str, Summary]] = defaultdict(dict)  # by title, then by test set
    for summary in summaries:
        labels = summary.labels
        if (labels["pairs"], labels["sampling"], labels["layer_from"]) == ("M-Only", "weighted", "pairs"):
            name = labels["tested_on"] + (f", {PROTOCOLS[labels['protocol']]}" if labels["protocol"] else "")
            primary["{model}, fitted on mutants of {fitted_on}".format_map(labels)][name] = summary
    findings, sections = [], list[Section]()
    for title, by_name in primary.items():
        findings += [summary.format_finding(f"{title} and tested on {name}") for name, summary in by_name.items()]
        columns = {"{tested_on:.15}\n{protocol}".format_map(summary.labels): summary for summary in by_name.values()}
        sections += [plot_layers(title, list(by_name.items())[:3]), plot_configurations(title, columns)]
    configuration_table, data = build_sweep_tables(summaries)
    note = (
        "M-Only pairs a reference with its mutants; MC adds rewrites that fail in the same way. The rows fitted "
        "on real failures are the baseline for the mutants. Brackets are 95% intervals over tasks."
    )
    sections += [
        Table("Isolation, transfer and crossed benchmarks", [summary.to_row() for summary in summaries], note),
        Table("Mutants", count_rows, "Only killed mutants are used; a timeout does not count as a kill."),
        configuration_table,
    ]
    data["mutants"] = count_rows
    data["directions"], directions = export_directions(summaries)
    return Report("Directions from mutants", findings, sections, settings.to_report_dict(), data, directions)
