"""`grade`, `compare` and `mutate`."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from latentcode.cli import options
from latentcode.cli.output import (
    check_output,
    emit_rows,
    emit_table,
    escape_control_characters,
    format_count,
    list_sample_inputs,
    print_status,
    print_table,
)
from latentcode.cli.output_checks import list_model_files
from latentcode.errors import InputError

if TYPE_CHECKING:
    from latentcode.data.io import Row
    from latentcode.data.samples import Sample
    from latentcode.grading.grader import GradedSample


def grade_samples(
    samples: Annotated[Path, Argument(help="A table of samples, or - for standard input.")],
    tasks: options.OptionalTasks = None,
    column: options.Column = None,
    output: options.TableOutput = None,
    python: options.Python = None,
    allow_read: options.AllowRead = None,
    timeout: Annotated[float | None, Option(min=0.01, max=86400, help="CPU seconds. Default: by benchmark.")] = None,
    build_command: options.BuildCommand = None,
    run_command: options.RunCommand = None,
    as_json: options.AsJson = False,
) -> None:
    """Run samples against their tests, in the sandbox."""
    from latentcode import grade, load_tasks
    from latentcode.data.output_columns import GRADE_COLUMNS
    from latentcode.data.sample_table import SampleTable

    check_output(output, *(tasks or ()), *list_sample_inputs(samples), allow_tables=True)
    summary = _GradingSummary()

    def grade_batch(batch: list[Sample], _: list[int]) -> list[Row]:
        results = grade(
            batch,
            python=python,
            allow_read=allow_read or (),
            timeout=timeout,
            build_command=build_command,
            run_command=run_command,
        )
        summary.add_results(results)
        return [result.to_fields() for result in results]

    with SampleTable(GRADE_COLUMNS, load_tasks(*tasks) if tasks else None, options.parse_columns(column)) as table:
        table.add_file(samples)
        table.process_batches(grade_batch)
        emit_table(table, output, as_json)
    _print_causes(summary.causes, "Cannot judge")
    if not as_json:
        _print_grading_summary(summary)


@dataclass
class _GradingSummary:
    status_counts: Counter[str] = field(default_factory=Counter)
    weakness_counts: Counter[bool | None] = field(default_factory=Counter)
    truncated_count: int = 0
    causes: dict[str, str] = field(default_factory=dict)  # by the id of a task that cannot be judged
    verdicts: list[tuple[str, bool | None]] = field(default_factory=list)

    def add_results(self, results: list[GradedSample]) -> None:
        for result in results:
            task, verdict = result.sample.task, result.verdict
            self.status_counts[verdict.status] += 1
            self.weakness_counts[result.vulnerable] += bool(task.weakness_tests)
            self.truncated_count += result.sample.stop_reason == "cut off"
            self.verdicts.append((sys.intern(task.task_id), verdict.passed))
            if verdict.passed is None:
                self.causes[task.task_id] = verdict.detail


def _print_grading_summary(summary: _GradingSummary) -> None:
    from latentcode.grading.comparison import estimate_pass_rates, group_verdicts_by_task

    print_table({"status": status, "programs": count} for status, count in summary.status_counts.most_common())
    if summary.truncated_count:
        print(f"{summary.truncated_count} of the replies were cut off at --max-tokens.")
    if tested_count := summary.weakness_counts.total():
        print(f"{summary.weakness_counts[True]} of the {tested_count} programs with a test of a weakness showed it.")
    verdicts_by_task = group_verdicts_by_task(summary.verdicts)
    program_count = sum(map(len, verdicts_by_task.values()))
    task_count = sum(map(bool, verdicts_by_task.values()))
    judged = f"{format_count(program_count, 'judged program')} of {format_count(task_count, 'task')}"
    for k, rate in estimate_pass_rates(verdicts_by_task).items():
        print(f"pass@{k}: {rate}, from {judged}")


def compare_runs(
    before: Annotated[Path, Argument(help="A graded file.")],
    after: Annotated[Path, Argument(help="A graded file on the same tasks.")],
    output: options.TableOutput = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare two graded runs, task by task."""
    from latentcode import compare

    check_output(output, before, after, allow_tables=True)
    result = compare(before, after)
    emit_rows([result.to_row()], output, as_json)
    if as_json:
        return
    print(f"Pass rate over {format_count(result.tasks, 'task')}: {result.before:.3f} before, {result.after:.3f} after.")
    print(
        f"Gains {result.gains}, losses {result.losses}; change {result.difference}, "
        f"p = {result.p:.3g} ({result.method})."
    )
    omitted = {
        f"Only in {before}": result.only_before,
        f"Only in {after}": result.only_after,
        "Not judged": result.unjudged,
    }
    for cause, task_ids in omitted.items():
        if task_ids:
            print(escape_control_characters(f"{cause}, so left out: {_format_names(task_ids, 20)}"))


def generate_mutants(
    program: Annotated[Path | None, Argument(help="Your own code, in place of --tasks.", show_default=False)] = None,
    tests: Annotated[Path | None, Option(metavar="FILE", help="The tests of your own code.")] = None,
    function: Annotated[str | None, Option(metavar="NAME", help="The one function to mutate. Default: all.")] = None,
    tasks: options.OptionalTasks = None,
    output: options.TableOutput = None,
    max_mutants: Annotated[int | None, Option(min=1, help="Try at most this many a task.")] = None,
    confounds: Annotated[bool, Option("--confounds", help="Add rewrites that fail in the same way.")] = False,
    rewriter: Annotated[str | None, Option(metavar="MODEL", help="A model to generate them. Default: rules.")] = None,
    endpoint: options.Endpoint = None,
    python: options.Python = None,
    allow_read: options.AllowRead = None,
    as_json: options.AsJson = False,
) -> None:
    """Make single-fault mutants, and keep those that the tests kill."""
    import latentcode
    from latentcode.backends.factory import BackendConfig, create_backend
    from latentcode.data.io import read_text
    from latentcode.data.tasks import Task
    from latentcode.generation.samples import rewrite_programs

    check_output(output, program, tests, *(tasks or ()), *list_model_files(rewriter), allow_tables=True)
    if program and tests and not tasks:
        test_fields = options.load_test_fields(tests, [program])
        reference = read_text(program)
        selected_tasks = [Task(program.stem, "", entry_point=function, canonical_solution=reference, **test_fields)]
    elif tasks and not (program or tests or function):
        selected_tasks = list(latentcode.load_tasks(*tasks))
    else:
        raise InputError("Give either --tasks, or a program with --tests.")
    backend = create_backend(BackendConfig(rewriter, endpoint)) if rewriter or endpoint else None
    with latentcode.Sandbox(python, allow_read or ()) as sandbox:
        result = latentcode.mutate(selected_tasks, sandbox, max_mutants)
        if program and result.skipped:
            raise InputError(f"{program}, the reference solution, cannot be mutated: {result.skipped[program.stem]}.")
        if not result.outcome_counts:
            raise InputError("No task can be mutated. The first, {}: {}.".format(*next(iter(result.skipped.items()))))
        rewrites = (
            rewrite_programs([(mutant.task, mutant.code) for mutant in result.killed], backend) if backend else None
        )
        rewritten = latentcode.confounds(result.killed, sandbox, rewrites) if confounds or backend else []
    emit_rows([mutant.to_row() for mutant in result.killed + rewritten], output, as_json)
    _print_causes(result.skipped, "Skipped")
    if not as_json:
        counts = Counter(mutant.operator for mutant in result.killed)
        print_table({"operator": operator, "killed": count} for operator, count in counts.most_common())
        print(
            f"{len(result.killed):,} killed in {format_count(len({mutant.task for mutant in result.killed}), 'task')}; "
            f"{result.outcome_counts['survived']:,} survived; {result.outcome_counts['timeout']:,} timed out; "
            f"{len(rewritten):,} confounds."
        )


def _print_causes(causes: dict[str, str], heading: str) -> None:
    common = Counter(causes.values()).most_common()
    for cause, _ in common[:5]:
        task_ids = [task_id for task_id in causes if causes[task_id] == cause]
        print_status(f"{heading} {_format_names(task_ids, 3)}: {cause}.")
    if common[5:]:
        print_status(f"{heading} {sum(count for _, count in common[5:])} more tasks, for other causes.")


def _format_names(names: list[str], max_count: int) -> str:
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")
