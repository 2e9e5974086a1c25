"""What `rank` and `generate --best-of` share: the options of `--run`, its output, and the gates on the picks."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import latentcode
from latentcode.cli.output import escape_control_characters, print_status
from latentcode.errors import InputError, LatentcodeError

if TYPE_CHECKING:
    from latentcode import Ranked, RunOptions, Sandbox
    from latentcode.backends.base import GenerationBackend

Run = Annotated[
    bool, Option("--run", help="Run the candidates in the sandbox on the task's examples and generated inputs.")
]
Expect = Annotated[
    list[str] | None,
    Option(metavar="CHECK", help="With --run: a fact such as 'f([]) == 0', which comes first. May repeat."),
]
InputModel = Annotated[
    str | None,
    Option(metavar="NAME|DIRECTORY", help="With --run: a model that writes more inputs, local or at --endpoint."),
]
SaveTests = Annotated[
    Path | None, Option(metavar="FILE", help="With --run: write the distinguishing inputs as a pytest file.")
]
MinProbability = Annotated[
    float | None, Option(min=0, max=1, metavar="P", help="Exit with status 1 if a pick's probability is below this.")
]
_MAX_DESCRIBED_TASKS = 5


def check_run_options(run: bool, is_one_task: bool, **dependent_options: object) -> None:
    """Raise `InputError` if an option in `dependent_options` is set without `--run`, or needs a single task."""
    for name in (name for name, value in dependent_options.items() if value):
        option = "--" + name.replace("_", "-")
        if not run:
            raise InputError(f"{option} needs --run, which runs the candidates in the sandbox. Add it.")
        if not is_one_task and name in ("expect", "save_tests"):
            raise InputError(f"{option} applies to one task. Rank that task's candidates alone.")


def build_run_options(
    run: bool, sandbox: Sandbox | None, input_backend: GenerationBackend | None, expect: list[str] | None, seed: int
) -> RunOptions | bool:
    """Return the `run` argument of the ranker for these options."""
    return run and latentcode.RunOptions(sandbox, input_backend, tuple(expect or ()), seed)


def format_evidence(results: Sequence[Ranked]) -> str:
    """Return each task's pick and differences as text. `results` must be sorted by rank."""
    from latentcode.ranking.evidence_report import build_difference_table, describe_pick, group_ranked_results

    groups, lines = list(group_ranked_results(results)), []
    for group in groups if len(groups) <= _MAX_DESCRIBED_TASKS else ():
        table = build_difference_table(group)
        lines += ["", f"{group[0].sample.task.task_id}: " * (len(groups) > 1) + describe_pick(group)]
        for row in table.rows:
            lines += [
                "",
                *(f"  {line}" for line in row["input"].split("\n")),
                f"    {row['against']}",
                f"    {row['candidate']}",
            ]
        lines += ["", table.note] * bool(table.note and len(groups) == 1)
    return escape_control_characters("\n".join(lines))


def save_distinguishing_tests(pick: Ranked, path: Path) -> None:
    """Write the inputs on which other candidates differ from `pick` to `path`, as a pytest file."""
    from latentcode.data.io import write_bytes
    from latentcode.differential.export import format_pytest_file
    from latentcode.languages import PYTHON, get_language

    if (language := get_language(pick.sample.task)) is not PYTHON:
        print_status(
            f"{path} was not written: --save-tests writes pytest files, and these programs are {language.title}."
        )
    elif source := format_pytest_file(*pick.evidence.execution) if pick.evidence.execution else "":
        write_bytes(path, source.encode(errors="backslashreplace"))
        print_status(f"Wrote {path}. Correct any expected value that is wrong, then rank with --tests {path}.")
    else:
        print_status(f"{path} was not written: no input that a test can check tells the candidates apart.")


def enforce_gates(results: Sequence[Ranked], min_probability: float | None) -> None:
    """Raise `LatentcodeError` if a pick in `results` fails its tests or expectations, or is under `min_probability`."""
    for pick in (result for result in results if result.rank == 1):
        task_id = pick.sample.task.task_id
        if pick.verdict and pick.verdict.passed is False:
            raise LatentcodeError(
                f"No candidate for '{task_id}' passes the tests. The closest fails with: {pick.verdict.detail}"
            )
        if not pick.evidence.meets_expectations:
            raise LatentcodeError(f"No candidate for '{task_id}' satisfies every --expect.")
        if min_probability and (pick.probability or 0) < min_probability:
            actual = "no probability" if pick.probability is None else f"probability {pick.probability:.2f}"
            raise LatentcodeError(f"The pick for '{task_id}' has {actual}, and --min-probability is {min_probability}.")
