"""LiveCodeBench's tests, and its rules for problems that read standard input."""

import base64
import json
import pickletools
import zlib
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

from latentcode.data.tasks import Task
from latentcode.grading.function_oracle import FunctionOracle
from latentcode.grading.verdict import CannotJudgeError, Failure, Verdict, derive_verdict
from latentcode.sandbox.pool import Limits, Sandbox
from latentcode.sandbox.runtime import protocol

_MAX_TEST_BYTES = 2**30
# The order matters: later modules replace earlier ones' names, so `pow` ends up the built-in one.
_STAR_IMPORTS = "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys json builtins typing"  # noqa: E501
PREAMBLE = "\n".join(
    [
        *(f"from {module} import *" for module in _STAR_IMPORTS.split()),
        *(f"import {module}" for module in _STAR_IMPORTS.split()[:-2]),
        "sys.setrecursionlimit(50000)",
    ]
)


@dataclass(frozen=True)
class StandardInputOracle:
    """Runs each test in a new process on real file descriptors, and compares its output outside the sandbox."""

    sandbox: Sandbox
    tests: list[tuple[str, str]]
    timeout: float

    def judge_program(self, program: str) -> Verdict:
        """Return the verdict of `program`, stopping at the first test that fails."""
        job = {"mode": "script", "benchmark": True, "preamble": PREAMBLE, "program": program}
        for number, (stdin, expected) in enumerate(self.tests, start=1):
            test_name = f"input {number}: {stdin[:60]!r}"
            result = self.sandbox.run_job(job, Limits(self.timeout, self.timeout), stdin=stdin.encode())
            if not (verdict := derive_verdict(result, result.exit_code == 0, test_name)).passed:
                return verdict
            if not is_same_output(actual := result.output.decode(errors="replace"), expected):
                detail = f"printed {actual[:60]!r}, expected {expected[:60]!r}"
                return Verdict("wrong answer", detail, (Failure(test_name, detail),))
        return Verdict("pass")


def build_livecodebench_oracle(task: Task, sandbox: Sandbox, timeout: float) -> FunctionOracle | StandardInputOracle:
    """Return the oracle of `task`, with `timeout` for each test. Raises `CannotJudgeError` if it has no valid tests."""
    try:
        tests = [
            (test["input"], test["output"])
            for encoded in (task.oracle.public_tests, task.oracle.private_tests)
            for test in decode_tests(encoded)
        ]
        if not tests:
            raise CannotJudgeError("the task has no tests")
        if not (method := task.oracle.method_name):
            return StandardInputOracle(sandbox, tests, timeout)
        inputs = [[json.loads(line) for line in stdin.strip().split("\n")] for stdin, _ in tests]
        payloads = (protocol.encode_value(json.loads(output)) for _, output in tests)
        frames = b"".join(protocol.pack_frame(protocol.VALUE, payload) for payload in payloads)
    except (ValueError, KeyError, TypeError, StopIteration, zlib.error) as error:
        raise CannotJudgeError(f"the task's tests are damaged ({error})") from None
    return FunctionOracle(task, sandbox, f"Solution().{method}", inputs, [timeout] * len(tests), frames, PREAMBLE)


def is_same_output(actual: str, expected: str) -> bool:
    """Return whether every line is equal, as text or as a list of decimals. There is no tolerance."""
    actual_lines, expected_lines = ([line.strip() for line in text.strip().split("\n")] for text in (actual, expected))
    try:
        return len(actual_lines) == len(expected_lines) and all(
            a == b or list(map(Decimal, a.split())) == list(map(Decimal, b.split()))
            for a, b in zip(actual_lines, expected_lines, strict=True)
        )
    except InvalidOperation:
        return False


def decode_tests(tests: str) -> list[dict[str, str]]:
    """Parse `tests`: JSON, or a compressed pickle of one JSON string, which is extracted without unpickling."""
    if not tests.lstrip().startswith("["):
        pickled = zlib.decompressobj().decompress(base64.b64decode(tests), _MAX_TEST_BYTES)
        tests = next(value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str))
    return json.loads(tests)
