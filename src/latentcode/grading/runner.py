"""Judge programs by their tasks' tests in the sandbox, with cached verdicts."""

import json
import marshal
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Protocol

from latentcode.data.tasks import Task
from latentcode.grading.function_oracle import build_evalplus_oracle, load_reference_durations
from latentcode.grading.livecodebench import build_livecodebench_oracle
from latentcode.grading.suite_oracle import SuiteOracle
from latentcode.grading.verdict import CannotJudgeError, Failure, Verdict
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.runner import Job
from latentcode.languages import PYTHON, get_language
from latentcode.languages.python.syntax import check_syntax
from latentcode.sandbox.pool import Sandbox
from latentcode.sandbox.toolchain import compute_toolchain_identity

# BigCodeBench's official environment has these, so their absence is this environment's fault.
_COMMON_LIBRARIES = {
    *("numpy", "pandas", "matplotlib", "scipy", "sklearn", "seaborn", "requests", "bs4", "nltk", "PIL", "cv2"),
    *("pytz", "dateutil", "psutil", "yaml", "sympy", "statsmodels", "regex", "cryptography", "Crypto", "lxml"),
}


class Oracle(Protocol):
    """Judges the programs of one task."""

    def judge_program(self, program: str) -> Verdict: ...


def _build_oracle(task: Task, sandbox: Sandbox, timeout: float | None) -> Oracle:
    timeout = timeout or task.benchmark.timeout
    if not _is_python_suite(task, sandbox):
        return _build_toolchain_oracle(task, sandbox, timeout)
    if task.benchmark.is_contest:
        return build_livecodebench_oracle(task, sandbox, timeout)
    return (build_evalplus_oracle if task.benchmark.is_evalplus else SuiteOracle)(task, sandbox, timeout)


def _is_python_suite(task: Task, sandbox: Sandbox) -> bool:
    return get_language(task) is PYTHON and (task.benchmark.is_official or not sandbox.run_command)


def _build_toolchain_oracle(task: Task, sandbox: Sandbox, timeout: float) -> Oracle:
    from latentcode.grading.commands import NODE_LANGUAGES, CommandOracle, parse_cases  # they import tree-sitter
    from latentcode.grading.node_oracle import NodeSuiteOracle

    if not (task.tests or "").strip():
        raise CannotJudgeError("the task has no 'tests'")
    is_suite = get_language(task).name in NODE_LANGUAGES and not parse_cases(task.tests or "")
    return (NodeSuiteOracle if is_suite else CommandOracle)(task, sandbox, timeout)


def judge_programs(
    programs: Sequence[tuple[Task, str]], sandbox: Sandbox, timeout: float | None = None
) -> list[Verdict]:
    """Return the verdict of each (task, program source) pair in `programs`, in order. Equal pairs run once.

    `timeout` replaces the benchmark's default CPU seconds. A task whose tests do not work in `sandbox` gets "cannot
    judge", which is never cached.
    """
    get_task_digest = cache(_compute_task_digest)
    get_toolchain_identity = cache(lambda: compute_toolchain_identity(sandbox))

    def compute_key(row: tuple[Task, str]) -> str:
        task, program = row
        if not _is_python_suite(task, sandbox):
            return compute_digest("verdict", get_toolchain_identity(), get_task_digest(task), program, timeout)
        sources = (program, task.tests, task.canonical_solution, task.starter, task.oracle.preamble)
        return compute_digest("verdict", sandbox.get_identity(*sources), get_task_digest(task), program, timeout)

    def judge_batch(pending: list[tuple[Task, str]]) -> Iterator[tuple[int, Verdict]]:
        # Slowest task first: a single MBPP+ task takes longer than the other 377 together.
        oracles, durations = _OracleCache(sandbox, timeout), load_reference_durations(task for task, _ in pending)
        task_order = {task: index for index, task in enumerate(sorted(durations, key=lambda task: -durations[task]))}
        # A task's programs run together, so that few tasks' expected outputs are in memory at a time.
        order = sorted(range(len(pending)), key=lambda index: task_order[pending[index][0]])
        for position, verdict in sandbox.map(lambda index: _judge_program(oracles, sandbox, *pending[index]), order):
            yield order[position], replace(verdict, python_version=sandbox.python_version)

    return Job[tuple[Task, str], Verdict](
        label="Grading",
        get_key=compute_key,
        compute_batch=judge_batch,
        encode=lambda verdict: json.dumps(asdict(verdict)).encode(),
        decode=_decode_verdict,
        should_cache=lambda verdict: verdict.passed is not None,  # the user may be about to fix the cause
        get_group=lambda row: row[0],
    ).run(programs)


def _judge_program(oracles: _OracleCache, sandbox: Sandbox, task: Task, program: str) -> Verdict:
    oracle = oracles.get_oracle(task)
    if isinstance(oracle, CannotJudgeError):
        return Verdict("cannot judge", str(oracle))
    if not _is_python_suite(task, sandbox):  # the toolchain decides what parses
        try:
            return oracle.judge_program(program)
        except CannotJudgeError as cause:
            return Verdict("cannot judge", str(cause))
    # A newer interpreter may accept syntax that this one does not.
    is_newer = tuple(map(int, sandbox.python_version.split(".")[:2])) > sys.version_info[:2]
    if (error := check_syntax(program)) and (task.benchmark.is_official or not is_newer):
        return Verdict("does not parse", error)
    verdict = oracle.judge_program(program)
    for module in filter(None, (failure.missing_module for failure in verdict.failures)):
        if task.benchmark.is_calibrated and module in _COMMON_LIBRARIES:
            detail = f"'{module}' is not installed. Name an environment that has it with --python"
            return Verdict("cannot judge", detail)
    return verdict


class _OracleCache:
    """Builds each task's oracle once, in the first thread that needs it, and evicts the oldest entries."""

    def __init__(self, sandbox: Sandbox, timeout: float | None) -> None:
        self._sandbox, self._timeout = sandbox, timeout
        self._recent: OrderedDict[Task, tuple[threading.Lock, list[Oracle | CannotJudgeError]]] = OrderedDict()
        self._lock = threading.Lock()

    def get_oracle(self, task: Task) -> Oracle | CannotJudgeError:
        with self._lock:
            lock, cached = self._recent.setdefault(task, (threading.Lock(), []))
            if len(self._recent) > 2 * self._sandbox.worker_count:
                self._recent.popitem(last=False)
        with lock:
            if not cached:
                try:
                    cached.append(_build_oracle(task, self._sandbox, self._timeout))
                except CannotJudgeError as cause:
                    cached.append(cause)
            return cached[0]


def _compute_task_digest(task: Task) -> str:
    return compute_digest(marshal.dumps({**vars(task), "oracle": vars(task.oracle)}, 2))


def _decode_verdict(data: bytes) -> Verdict:
    fields = json.loads(data)
    return Verdict(**{**fields, "failures": tuple(Failure(**failure) for failure in fields["failures"])})
