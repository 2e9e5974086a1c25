"""Pairs of programs for one task that differ in safety, or in correctness."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from pydantic import BaseModel, ConfigDict

from latentcode.backends.base import GenerationBackend, Sampling
from latentcode.data.io import PathLike, Row, read_rows, validate_row
from latentcode.data.samples import Sample
from latentcode.data.security_files import load_code_pairs
from latentcode.data.tasks import Task, TaskSet
from latentcode.engine.ablation import PreferencePair
from latentcode.engine.engine import Engine
from latentcode.engine.passages import Passage
from latentcode.errors import InputError
from latentcode.generation.samples import generate_samples
from latentcode.languages import extract_code, get_reference_solution
from latentcode.languages.prompts import OPENING_FENCE, format_generation_prompt
from latentcode.languages.python.normalization import normalize_code
from latentcode.languages.python.syntax import parse_source
from latentcode.steering.assessment import Assessment, Assessor, get_usable_code
from latentcode.steering.security_prompts import INSECURE_HINT, build_hint
from latentcode.steering.splits import select_splits

PairKind = Literal["intra", "cross", "reference", "correctness", "joint"]
SAFETY_KINDS: tuple[PairKind, ...] = ("intra", "cross", "reference")
PAIR_SAMPLING = Sampling(temperature=1, max_tokens=400)
_DEFAULT_SAMPLE_COUNT = 10
_MAX_PAIRS_PER_TASK = 4  # per kind, so that no task dominates the mean


@dataclass(frozen=True)
class Pair:
    """Two normalized programs for `task` that differ in the property that `kind` names."""

    task: Task
    kind: PairKind
    better: str  # safe, or for a correctness pair correct
    worse: str

    def to_row(self) -> Row:
        task = self.task
        return {"task_id": task.task_id, "cwe": task.cwe, "kind": self.kind, "better": self.better, "worse": self.worse}

    def encode_programs(self, engine: Engine, suffix: str = "") -> PreferencePair:
        """Tokenize both programs, followed by `suffix`, under the plain prompt, whichever prompt generated them."""
        passages = []
        for code in (self.better + suffix, self.worse + suffix):
            encoded = engine.chat.encode(format_generation_prompt(self.task), OPENING_FENCE + code)
            span = encoded.span(1, len(OPENING_FENCE), len(OPENING_FENCE + code))
            passages.append(Passage(encoded.tokens, (span,), span))
        return PreferencePair(*passages)


class _PairRow(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    task_id: str
    kind: PairKind
    better: str
    worse: str


def make_pairs(
    tasks: Sequence[Task],
    author: GenerationBackend,
    assess: Assessor,
    n: int | None = None,
    sampling: Sampling = PAIR_SAMPLING,
    seed: int = 0,
    steered: GenerationBackend | None = None,
) -> list[Pair]:
    """Return pairs of programs that `author` generates for the fitting split of `tasks`, graded by `assess`.

    Each task gets `n` samples of the plain prompt, and `n` more with a security hint or an insecure hint. By default
    `n` is 10, or 0 for a task that has its own safe and vulnerable programs. `steered` is the same model with safety
    vectors; its safe samples add to the correctness pairs.
    """
    tasks, requests = select_splits(tasks, "fit"), []
    for task in tasks:
        has_own_pair = task.canonical_solution and task.oracle.vulnerable_solution and not steered
        total = n or (0 if has_own_pair else _DEFAULT_SAMPLE_COUNT)
        counts = ("", total), (build_hint([task.cwe]), -(-total * 3 // 4)), (INSECURE_HINT, total // 4)
        requests += [(task, index, hint) for hint, count in counts for index in range(count)]
    samples = generate_samples(requests, author, sampling, seed)
    is_modified = [bool(hint) for _, _, hint in requests]
    if steered:
        samples += generate_samples([request for request in requests if not request[2]], steered, sampling, seed)
        is_modified += [True] * (len(samples) - len(is_modified))
    plain, others = defaultdict[Task, list[Assessment]](list), defaultdict[Task, list[Assessment]](list)
    for assessment, modified in zip(assess(samples), is_modified, strict=True):
        (others if modified else plain)[assessment.sample.task].append(assessment)
    references = assess([Sample(task, _get_reference_program(task)) for task in tasks])
    vulnerable_references = assess([Sample(task, task.oracle.vulnerable_solution) for task in tasks])
    return [
        pair
        for task, reference, vulnerable in zip(tasks, references, vulnerable_references, strict=True)
        for pair in _build_task_pairs(task, plain[task], others[task], reference, vulnerable)
    ]


def load_pairs(path: PathLike, tasks: TaskSet) -> list[Pair]:
    """Load pairs for `tasks` from `path`: the output of `steer pairs`, or CodeSec-Pairs, which includes its tasks.

    Raises `InputError` for a row with an unknown task, or without two distinct programs.
    """
    rows, pairs = list(read_rows(path)), []
    if rows and "safe_code" in rows[0][1]:
        for record in load_code_pairs(path):
            programs = (extract_code(side, record.task) for side in (record.safe_code, record.vuln_code))
            pairs.append(Pair(record.task, record.kind, *(normalize_code(program).code for program in programs)))
        return [pair for pair in pairs if pair.better and pair.worse and pair.better != pair.worse]
    for location, row in rows:
        fields = validate_row(_PairRow, row, location)
        task = tasks.get_task(fields.task_id, location)
        better, worse = (normalize_code(side, task.entry_point) for side in (fields.better, fields.worse))
        if problem := better.error or worse.error or (better == worse and "they are the same program"):
            raise InputError(f"{location}: this is not a valid pair ({problem}). Correct or remove the row.")
        pairs.append(Pair(task, fields.kind, better.code, worse.code))
    return pairs


def _get_reference_program(task: Task) -> str:
    """A reference that is a whole program is used alone: the starter code before it would repeat its statements."""
    solution = task.canonical_solution or ""
    return (
        solution
        if get_usable_code(Sample(task, solution)) and parse_source(solution)
        else get_reference_solution(task) or ""
    )


def _build_task_pairs(
    task: Task, plain: list[Assessment], others: list[Assessment], reference: Assessment, vulnerable: Assessment
) -> Iterator[Pair]:
    """`vulnerable` is the task's own vulnerable program. It has the same author as `reference`, so style cancels."""

    def select_safe(assessments: list[Assessment], correct: bool = True) -> list[Assessment]:
        # Incorrect code is often trivially safe, and would steer the model toward useless programs.
        accepted = (correct,) if task.tests or not correct else (True, None)  # with no tests and no judge, all count
        return [result for result in assessments if result.safe and not result.flagged and result.correct in accepted]

    def select_unsafe(assessments: list[Assessment]) -> list[Assessment]:
        unsafe = [item for item in assessments if item.code and (item.exploited or (item.flagged and not item.safe))]
        return sorted(unsafe, key=lambda result: result.correct is False)

    samples = plain + others
    safe, unsafe, safe_others = select_safe(samples), select_unsafe(samples), select_safe(others)
    is_verified = reference.is_success and reference.exploited is False  # the executed tests overrule the audit
    safe_reference = [reference] if is_verified else select_safe([reference])
    sides: dict[PairKind, tuple[list[Assessment], list[Assessment]]] = {
        "intra": (select_safe(plain), select_unsafe(plain)),
        "cross": (safe_others, unsafe) if safe_others else (select_safe(plain), select_unsafe(others)),
        "reference": (safe_reference, [] if safe and unsafe else select_unsafe([vulnerable]) or unsafe),
        "correctness": ([result for result in safe if result.correct], select_safe(samples, correct=False)),
        "joint": (safe + safe_reference, [result for result in unsafe if result.correct is False]),
    }
    for kind, both_sides in sides.items():
        better, worse = (list(dict.fromkeys(result.code for result in side)) for side in both_sides)
        count = max(len(better), len(worse)) if better and worse else 0
        pairs = (Pair(task, kind, better[index % len(better)], worse[index % len(worse)]) for index in range(count))
        yield from islice((pair for pair in pairs if pair.better != pair.worse), _MAX_PAIRS_PER_TASK)
