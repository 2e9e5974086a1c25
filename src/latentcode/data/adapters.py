"""One adapter for each benchmark: everything that depends on a task's `kind`."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["own", "humaneval", "humaneval+", "mbpp", "mbpp+", "bigcodebench", "livecodebench"]


@dataclass(frozen=True)
class Benchmark:
    """How the programs of one benchmark are written and judged. Get it as `Task.benchmark`."""

    timeout: float  # default CPU seconds for a suite, or for one input where outputs are compared
    is_official: bool = True  # False for a user's own tasks, which have no published harness
    is_evalplus: bool = False  # the reference solution gives the expected outputs on base and plus inputs
    is_contest: bool = False  # a program reads standard input, or is a method of the class `Solution`
    is_calibrated: bool = False  # the harness runs a stub of the starter code first, then only unittest cases
    has_implicit_imports: bool = False  # the harness star-imports common modules for the program
    body_indent: str = " " * 4  # of the function body that completes the starter code

    def build_calibration_stub(self, starter: str | None) -> str:
        """Return the code that the harness prepends to a program for `starter`, or "" if it prepends none."""
        return f"{starter}\n    pass\n" if self.is_calibrated else ""


BENCHMARKS: dict[Kind, Benchmark] = {
    "own": Benchmark(timeout=10, is_official=False),
    "humaneval": Benchmark(timeout=3),
    "humaneval+": Benchmark(timeout=1, is_evalplus=True),
    "mbpp": Benchmark(timeout=3),
    "mbpp+": Benchmark(timeout=1, is_evalplus=True),
    "bigcodebench": Benchmark(timeout=30, is_calibrated=True),
    "livecodebench": Benchmark(timeout=6, is_contest=True, has_implicit_imports=True, body_indent=" " * 8),
}
