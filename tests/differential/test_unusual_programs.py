import pytest

from latentcode import RunOptions, Sample, Task
from latentcode.scorers import ExecutionScorer

SCRIPT_TASK = "Halve it.\n\nSample Input\n3\n\nSample Output\n1.500000"
# A task with an example, and a correct program.
CASES = {
    "lambda": ("Double it: 2 -> 4", "double = lambda x: 2 * x"),
    "dataclass": ("Write a class P(x) with twice().\np = P(2)\np.twice()  # 4", "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\n    def twice(self):\n        return 2 * self.x"),
    "deep expression": ("Multiply it: 1 -> 900", "def f(x):\n    return " + " + ".join(["x"] * 900)),
    "method chain": ("f('a') -> 'a'", "def f(text):\n    return text" + ".format(a=1, b=2)" * 30),
    "rewrapped output": ("f(1) -> 1", "import io, sys\ndef f(x):\n    sys.stdout = io.TextIOWrapper(sys.stdout.buffer)\n    print(x)\n    return x"),
    "closed output": ("f(1) -> 1", "import sys\ndef f(x):\n    print(x)\n    sys.stdout.close()\n    return x"),
    "printed string": ("print(f('a'))  # 'A'", "def f(text):\n    return text.upper()"),
    "printed number": (">>> f(1.5)\n1.50", "def f(x):\n    print(f'{x:.2f}')"),
    "special numbers": ("f(1j, 2j, Decimal('NaN')) -> 0", "def f(low, high, amount):\n    return 0"),
    "surrogates": (">>> f('é')\n'é'\n>>> f('a')\n'a'\n\n\ud800", "def f(text):\n    return text if text != '\\ud800' else 0"),
    "script with a named helper": ("Let f(x) be x / 2. " + SCRIPT_TASK, "def f(x):\n    return x / 2\nprint(f(int(open(0).read())))"),
    "script in a thread": (SCRIPT_TASK, "import threading\ndef main():\n    sum(range(10**5))\n    print(int(input()) / 2)\nthreading.Thread(target=main).start()"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_correct_program_passes_its_examples_and_runs_on_generated_inputs(sandbox, name):
    prompt, program = CASES[name]
    [execution] = ExecutionScorer(RunOptions(sandbox)).execute_samples([Sample(Task("t", prompt), program)])
    report = execution.report
    assert report.programs[0].passed_example_count == report.example_count > 0
    assert report.valid_input_count > 3


def test_surrogate_in_a_repr_is_escaped_in_the_report(sandbox):
    odd = "class Text(str):\n    def __repr__(self):\n        return '\\ud800'\ndef f(x):\n    return Text('a')"
    samples = [Sample(Task("t", "f(1) -> 1"), program) for program in (odd, "def f(x):\n    return x")]
    first, second = ExecutionScorer(RunOptions(sandbox)).execute_samples(samples)
    difference = first.report.find_difference(first.program, second.program)
    assert difference.describe_outcome(first.program) == "returns \\ud800"


def test_task_whose_starter_imports_a_missing_module_gets_a_failure_report(sandbox):
    starter = 'import absent_module\ndef task_func(x):\n    """Return x."""\n'
    task = Task("t", starter, entry_point="task_func", kind="bigcodebench", starter=starter)
    [execution] = ExecutionScorer(RunOptions(sandbox)).execute_samples(
        [Sample(task, "def task_func(x):\n    return x")]
    )
    assert "absent_module" in execution.report.failure
