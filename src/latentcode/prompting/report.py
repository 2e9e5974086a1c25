"""The report of `study tests`: the conclusion, then pass rates, then activations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from latentcode.data.io import Row
from latentcode.generation.test_cases import GeneratedTests
from latentcode.prompting import activation_shift, pass_rates
from latentcode.prompting.completions import Answer
from latentcode.prompting.conditions import MAIN, SHUFFLED, TESTS, Condition
from latentcode.prompting.decodability import evaluate_probes
from latentcode.prompting.pass_rates import AnswersByCondition, Contrast
from latentcode.reporting.document import Figure, Report, Section, Table
from latentcode.reporting.figures import Panel, plot_curves, plot_intervals


@dataclass(frozen=True)
class StudyRun:
    """The answers of one model on one benchmark. Conditions are compared only within a run."""

    model: str
    benchmark: str
    answers: Sequence[Answer]
    skipped_task_count: int = 0  # tasks with no test to show
    generated_tests: GeneratedTests = field(default_factory=GeneratedTests)
    has_engine: bool = True  # whether activations could be captured


def build_report(runs: Sequence[StudyRun], margin: float, seed: int, settings: Mapping[str, Any]) -> Report:
    """Return the report of `runs` with its `settings`, for the equivalence `margin` and the probes' fold `seed`."""
    findings, sections, data = list[str](), list[Section](), dict[str, list[Row]]()
    for run in runs:
        builder = _SectionBuilder(run, data, f"{run.model} on {run.benchmark}. " if len(runs) > 1 else "")
        groups = pass_rates.group_by_condition(run.answers)
        contrasts = pass_rates.compute_contrasts(groups)
        conclusion, explanation = pass_rates.derive_conclusion(contrasts, margin)
        builder.add_csv_rows("verdicts", [{"verdict": conclusion, "margin": margin}])
        builder.add_csv_rows("answers", map(Answer.to_row, run.answers))
        paragraphs = [explanation, pass_rates.format_recommendation(contrasts), " ".join(_format_caveats(run, groups))]
        findings += [builder.prefix + paragraph for paragraph in paragraphs if paragraph]
        sections += _build_pass_rate_sections(builder, groups, contrasts)
        sections += _build_activation_sections(builder, groups, seed)
    return Report("Does the model use the tests in its prompt?", findings, sections, settings, data)


@dataclass(frozen=True)
class _SectionBuilder:
    """Builds the tables of one run, with `prefix` before each title, and adds their rows to the CSV files in `data`."""

    run: StudyRun
    data: dict[str, list[Row]]
    prefix: str

    def add_csv_rows(self, file_stem: str, rows: Iterable[Row]) -> None:
        labels = {"model": self.run.model, "benchmark": self.run.benchmark}
        self.data.setdefault(file_stem, []).extend(labels | row for row in rows)

    def build_table(self, file_stem: str, title: str, rows: Iterable[Row], note: str) -> Iterator[Table]:
        if rows := list(rows):
            self.add_csv_rows(file_stem, rows)
            yield Table(self.prefix + title, rows, note)


def _format_caveats(run: StudyRun, groups: AnswersByCondition) -> Iterator[str]:
    tested, shuffled = groups[Condition(MAIN, TESTS)], groups[Condition(MAIN, SHUFFLED)]
    if count := sum(answer.prompt.text == shuffled[task].prompt.text for task, answer in tested.items()):
        yield f"Shuffling changes nothing for {count} of {len(tested)} tasks, so that contrast excludes them."
    if count := run.skipped_task_count:
        yield f"{count} tasks are excluded, as they lack a short test on literals or a second test to keep hidden."
    if unjudged := [answer for answer in run.answers if answer.passed is None]:
        yield f"{len(unjudged)} answers could not be judged, and are excluded (first: {unjudged[0].verdict.detail})."
    if count := sum(not examples for examples in run.generated_tests.examples.values()):
        yield f"{count} tasks have no synthetic test that passed the filters."
    if not run.has_engine:
        yield "No activations were captured. For those, name a local copy of the endpoint's model with --reader."
    elif count := sum(answer.activations is None for answer in run.answers):
        yield f"{count} of {len(run.answers)} prompts have no activations: token ids differed, or the capture failed."


def _build_pass_rate_sections(
    builder: _SectionBuilder, groups: AnswersByCondition, contrasts: Sequence[Contrast]
) -> Iterator[Section]:
    note = (
        "One greedy answer per prompt, graded on all of the task's tests, and again without those that a prompt shows. "
        "Truncated answers are graded as they are. Brackets are 95% Wilson intervals."
    )
    yield from builder.build_table("pass_rates", "Pass rates", pass_rates.build_pass_rate_rows(groups), note)
    differences = {
        f"{c.control} → {c.treatment}" + (f" ({c.difficulty})" if c.difficulty else ""): c.difference for c in contrasts
    }
    if differences:
        yield Figure(builder.prefix + "Paired differences", plot_intervals(differences, "change in pass rate"))
    note = (
        "Exact McNemar tests and 95% Newcombe intervals. Holm's correction is applied to the planned contrasts, which "
        f"end in '{TESTS}', and separately to the rest."
    )
    rows = [contrast.to_row() for contrast in contrasts if not contrast.difficulty]
    yield from builder.build_table("contrasts", "Gains and losses", rows, note)
    rows = [contrast.to_row() for contrast in contrasts if contrast.difficulty]
    yield from builder.build_table("strata", "By difficulty", rows, "Exploratory, with its own Holm correction.")
    counts = builder.run.generated_tests.outcome_counts.most_common()
    rows = [{"outcome": outcome, "tests": count} for outcome, count in counts]
    yield from builder.build_table("synthetic_tests", "Synthetic tests", rows, "Model-written tests, by filter result.")


def _build_activation_sections(builder: _SectionBuilder, groups: AnswersByCondition, seed: int) -> Iterator[Section]:
    if not (shifts := activation_shift.compute_shifts(groups)):
        return
    curves = {condition: activation_shift.average_by_layer(group).tolist() for condition, group in shifts.items()}
    layers = range(1, len(next(iter(curves.values()))) + 1)
    rows = [{**key.to_row(), "layer": n, "shift": curve[n - 1]} for key, curve in curves.items() for n in layers]
    builder.add_csv_rows("shift_by_layer", rows)
    plotted = {str(key): curve for key, curve in curves.items() if key.selection == MAIN or key.name == TESTS}
    chart = plot_curves([Panel("", layers, plotted)], "layer", "cosine distance")
    yield Figure(builder.prefix + "Shift by layer", chart)
    note = "The cosine distance from the description's activations at the prompt's last token, averaged over layers."
    rows = [condition.to_row() | activation_shift.summarize_shifts(group) for condition, group in shifts.items()]
    yield from builder.build_table("shifts", "Shift by condition", rows, note)
    note = "Rows may cover different tasks. Add, for example, --select original1 to vary the number on the same tasks."
    rows = list(activation_shift.build_test_count_rows(shifts))
    yield from builder.build_table("shift_by_count", "Shift by number of tests", rows, note)

    rows = list(activation_shift.build_outcome_rows(shifts))
    if estimates := {row["outcome"]: row["shift"] for row in rows if row["shift"]}:
        yield Figure(builder.prefix + "Shift by outcome", plot_intervals(estimates, "standard deviations"))
    note = (
        "Exploratory. Within each condition the prompt's added length is regressed out and the residual standardized. "
        "Intervals resample tasks 20,000 times. An outcome that fewer than five tasks have is left blank."
    )
    yield from builder.build_table("shift_by_outcome", "Shift by outcome, in figures", rows, note)

    probes = list(evaluate_probes(groups, seed))
    if panels := [panel for _, panel in probes if panel]:
        yield Figure(builder.prefix + "Probes by layer", plot_curves(panels, "layer", "AUC"))
    note = (
        "Five folds by task. Each fold uses the layer that did best on the other four; the best layer overall is an "
        "upper bound. Rescue is passing with tests, among the tasks that fail without them."
    )
    yield from builder.build_table("probes", "Probes and their baselines", (row for row, _ in probes), note)
