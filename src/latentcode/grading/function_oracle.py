"""Judge a function by what it returns: HumanEval+, MBPP+ and LiveCodeBench's functional problems."""

import json
import marshal
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from latentcode.data.tasks import Task
from latentcode.grading.mbpp_inputs import restore_types
from latentcode.grading.verdict import CannotJudgeError, Verdict, derive_verdict
from latentcode.jobs.cache import DiskCache
from latentcode.jobs.digest import compute_digest
from latentcode.languages import get_reference_solution
from latentcode.sandbox.pool import ExecutionResult, Limits, Sandbox
from latentcode.sandbox.runtime import protocol
from latentcode.sandbox.runtime.comparators import Comparator

_REFERENCE_FACTOR, _TOTAL_TIMEOUT = 4, 120
_LOAD_TIMEOUT = 10
_RESULT_FORM = {
    **dict.fromkeys(("similar_elements", "find_char_long", "common_in_nested_lists", "extract_singly"), "set"),
    **dict.fromkeys(("larg_nnum", "intersection_array", "find_dissimilar", "Diff"), "set"),
    **dict.fromkeys(("check_str", "text_match_three", "text_starta_endb"), "presence"),
}


@dataclass(frozen=True)
class FunctionOracle:
    """Calls run in order and stop at the first that fails, as in the official harnesses."""

    task: Task
    sandbox: Sandbox
    function: str  # an expression, evaluated in the program's module
    inputs: list[list[Any]]
    timeouts: list[float]
    expected_frames: bytes = b""  # one frame for each input
    preamble: str = ""
    encoding: Literal["whole", "digests", "text"] = "whole"  # with digests, a large value is replaced by its digest
    first_input_number: int = 1

    def judge_program(self, program: str) -> Verdict:
        """Return the verdict of `program` against `expected_frames`."""
        task = self.task
        rules = {
            "harness": task.kind,
            "function": self.function,
            "atol": task.oracle.atol,
            "plus_start_index": len(task.oracle.base_inputs),
            "inputs": self.inputs if self.function in Comparator.FUNCTIONS_NEEDING_INPUTS else None,
        }
        rules_frame = protocol.pack_frame(protocol.EVENT, marshal.dumps(rules, 2))
        verdict, result = self.run_program(program, rules_frame + self.expected_frames)
        if not verdict.passed:
            return verdict
        rechecks = (self._judge_without_digests(program, index) for index in result.summary["digest_mismatches"])
        return next((recheck for recheck in rechecks if not recheck.passed), verdict)

    def _judge_without_digests(self, program: str, index: int) -> Verdict:
        """Where digests differ, run both programs again on that input and compare the values themselves."""
        oracle = replace(self, inputs=[self.inputs[index]], timeouts=[_TOTAL_TIMEOUT], encoding="whole")
        oracle = replace(oracle, first_input_number=index + 1)
        verdict, result = oracle.run_program(get_reference_solution(self.task) or "", b"")
        if not verdict.passed:
            return Verdict("cannot judge", f"the task's reference fails its tests here ({verdict.detail})")
        return replace(oracle, expected_frames=result.recorded_frames).judge_program(program)

    def run_program(self, program: str, expected: bytes) -> tuple[Verdict, ExecutionResult]:
        """Run `program` on `inputs`. With `expected` empty, its return values are recorded instead of compared."""
        job = {
            "mode": "calls",
            "benchmark": self.task.benchmark.is_official,
            "preamble": self.preamble,
            "program": program,
            "function": self.function,
            "result": _RESULT_FORM.get(self.function, "as is") if self.task.kind == "mbpp+" else "as is",
            "inputs": marshal.dumps(self.inputs, 2),
            "seconds": self.timeouts,
            "encoding": self.encoding,
            "load_seconds": _LOAD_TIMEOUT,
        }
        total_timeout = min(_LOAD_TIMEOUT + sum(self.timeouts), max(_TOTAL_TIMEOUT, 4 * max(self.timeouts)))
        result = self.sandbox.run_job(job, Limits(total_timeout), expected)
        call_count = len(result.summary.get("seconds", ()))
        if call_count >= len(self.inputs):
            return derive_verdict(result, finished=True), result
        arguments = ", ".join(map(reprlib.repr, self.inputs[call_count]))
        test_name = f"input {self.first_input_number + call_count}: {self.function}({arguments})"
        return derive_verdict(result, False, test_name), result


def build_evalplus_oracle(task: Task, sandbox: Sandbox, timeout: float) -> FunctionOracle:
    """Return an oracle whose expected values and timeouts come from one cached run of the reference solution.

    `timeout` is the minimum for each input. Raises `CannotJudgeError` if the reference or the inputs are unusable.
    """
    reference = get_reference_solution(task)
    if not reference or not task.entry_point:
        raise CannotJudgeError("the task has no reference to take the expected values from")
    try:
        inputs = restore_types(task.task_id, [list(call) for call in task.oracle.base_inputs + task.oracle.plus_inputs])
    except TypeError, ValueError:
        inputs = []
    if not inputs:
        raise CannotJudgeError("'base_input' and 'plus_input' must be lists of argument lists")

    oracle = FunctionOracle(task, sandbox, task.entry_point, inputs, [_TOTAL_TIMEOUT] * len(inputs), encoding="digests")
    disk_cache = DiskCache("references")
    identity = sandbox.get_identity(reference)
    key = compute_digest(identity, task.kind, reference, task.entry_point, marshal.dumps(inputs, 2))
    if (cached := disk_cache.get(key)) is None:
        verdict, result = oracle.run_program(reference, b"")
        if not verdict.passed:
            raise CannotJudgeError(f"the task's reference fails its tests here ({verdict.detail})")
        cached = json.dumps(result.summary["seconds"]).encode() + b"\n" + result.recorded_frames
        disk_cache.put(key, cached)
        disk_cache.put(_compute_duration_key(task), str(sum(result.summary["seconds"])).encode())
    durations, _, expected_frames = cached.partition(b"\n")
    timeouts = [max(timeout, _REFERENCE_FACTOR * duration) for duration in json.loads(durations)]
    return replace(oracle, timeouts=timeouts, expected_frames=expected_frames)


def load_reference_durations(tasks: Iterable[Task]) -> dict[Task, float]:
    """Return the CPU seconds of each task's last reference run on this machine, or 0 if there was none."""
    keys = {task: _compute_duration_key(task) for task in tasks}
    durations = dict(DiskCache("references").get_many(list(keys.values())))
    return {task: float(durations.get(key, 0)) for task, key in keys.items()}


def _compute_duration_key(task: Task) -> str:
    return compute_digest("seconds", task.kind, task.task_id)
