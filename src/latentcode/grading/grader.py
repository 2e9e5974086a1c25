"""`grade`: label samples with their verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from latentcode.data.io import PathLike, Row
from latentcode.data.output_columns import GRADE_COLUMNS
from latentcode.data.samples import Sample
from latentcode.grading.runner import judge_programs
from latentcode.grading.verdict import Verdict
from latentcode.grading.weakness import judge_weakness
from latentcode.languages import extract_sample_code
from latentcode.languages.detection import assign_languages
from latentcode.sandbox.pool import Sandbox


@dataclass(frozen=True)
class GradedSample:
    """One result of `grade`."""

    sample: Sample  # with `passed` set, and the verdict's fields in its row
    verdict: Verdict
    vulnerable: bool | None = None  # by the task's `weakness_tests`; None if it has none or they cannot judge

    def to_fields(self) -> Row:
        """Return the fields that `grade` adds to the sample's row."""
        return self.verdict.to_fields() | ({"vulnerable": self.vulnerable} if self.sample.task.weakness_tests else {})


def grade(
    samples: Sequence[Sample],
    *,
    python: PathLike | None = None,
    allow_read: Sequence[PathLike] = (),
    timeout: float | None = None,
    build_command: str | None = None,
    run_command: str | None = None,
) -> list[GradedSample]:
    """Run `samples` against their tasks' tests in the sandbox, and return the results in the same order.

    `python` is the interpreter or environment under test, `allow_read` lists paths that tests may read, and `timeout`
    replaces the benchmark's default CPU seconds. `build_command` and `run_command` are as in `Sandbox`.
    Raises `LatentcodeError` if the sandbox is unavailable.
    """
    samples = assign_languages(samples)
    programs = [(sample.task, extract_sample_code(sample)) for sample in samples]
    with Sandbox(python, allow_read, build_command=build_command, run_command=run_command) as sandbox:
        verdicts = judge_programs(programs, sandbox, timeout)
        weaknesses = judge_weakness(programs, sandbox, timeout)
    graded = []
    for sample, verdict, vulnerable in zip(samples, verdicts, weaknesses, strict=True):
        row = GRADE_COLUMNS.add_fields(sample.to_row(), GradedSample(sample, verdict, vulnerable).to_fields())
        graded.append(GradedSample(replace(sample, passed=verdict.passed, row=row), verdict, vulnerable))
    return graded
