import shutil

import pytest

from latentcode import Sample, Sandbox, Task
from latentcode.differential.examples import find_examples
from latentcode.differential.javascript.translation import translate_examples, translate_input
from latentcode.scorers.execution import ExecutionScorer
from latentcode.scorers.run_options import RunOptions

requires_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
SUM_TASK = "Read n, then n integers. Print the largest.\n\nInput:\n3\n1 5 2\n\nOutput:\n5\n"
C_MAX = (
    '#include <stdio.h>\nint main() { int n, x, best = 0; scanf("%d", &n);\n'
    'while (n-- > LAST) { scanf("%d", &x); if (x > best) best = x; } printf("%d\\n", best); }'
)


def execute_programs(sandbox, prompt, language, programs):
    """Return the report, and each program's index in it."""
    samples = [Sample(Task("t", prompt, language=language), program) for program in programs]
    executions = ExecutionScorer(RunOptions(sandbox)).execute_samples(samples)
    return executions[0].report, [execution.program for execution in executions]


@pytest.mark.parametrize(
    "example",
    [
        "f({a: 1, b: [true, null]}) // => 'x // y'",
        "console.log(f({a: 1, b: [true, null]})); // 'x // y'",
        "assert.deepStrictEqual(f({ a: 1, b: [true, null] }), 'x // y');",
        "expect(f({a: 1, b: [true, null]})).toEqual('x // y');",
        "For example, f({a: 1, b: [true, null]}) === 'x // y'.",
        "/**\n * >>> f({a: 1, b: [true, null]})\n * 'x // y'\n */",
    ],
)
def test_javascript_example_is_read_and_written_back(example):
    [steps] = find_examples(translate_examples(f"Write f, which isn't hard.\n{example}"), "f")
    [step] = translate_input(steps, ())
    assert (step.source, step.expected) == ("f({a: 1, b: [true, null]})", "'x // y'")


@requires_node
def test_generated_inputs_separate_javascript_functions_that_pass_the_example(sandbox):
    program = "const median = (values) => { const s = [...values].sort(ORDER); return s[s.length >> 1]; };"
    programs = [program.replace("ORDER", order) for order in ("(a, b) => a - b", "(x, y) => x - y", "")]
    report, (first, second, buggy) = execute_programs(sandbox, "Write median. median([3, 1, 2]) === 2", "js", programs)
    assert [program.passed_example_count for program in report.programs] == [1, 1, 1]
    assert report.find_difference(first, second) is None
    assert report.find_difference(first, buggy).source.startswith("median([")
    assert report.programs[buggy].logit < report.programs[first].logit


@requires_node
def test_typescript_annotations_give_inputs_without_examples(sandbox):
    program = """interface Order { price: number; status: 'paid' | 'open'; isGift?: boolean }
export function total(orders: Order[]): number | null {
  return orders.filter((order) => TEST).reduce((sum, order) => sum + order.price, 0) || null;
}"""
    programs = [program.replace("TEST", test) for test in ("order.status === 'paid'", "true")]
    report, (paid, unfiltered) = execute_programs(sandbox, "Write total(orders), the paid sum.", "ts", programs)
    difference = report.find_difference(paid, unfiltered)
    assert difference.source.startswith("total([{") and "status: 'open'" in difference.source
    assert difference.describe_outcome(paid) == "returns null"


@requires_node
def test_method_sequences_separate_javascript_classes(sandbox):
    program = "class Stack { constructor() { this.items = []; } push(x) { this.items.push(x); } pop() { return this.items.TAKE(); } }"
    programs = [program.replace("TAKE", method) for method in ("pop", "shift")]
    report, indices = execute_programs(sandbox, "Write class Stack with push(x) and pop().", "js", programs)
    lines = report.find_difference(*indices).source.split("\n")
    assert (lines[0], lines[-1]) == ("subject = new Stack()", "subject.pop()")


@requires_node
def test_javascript_loop_mutation_and_exception_are_observed(sandbox):
    bodies = [
        "return [...xs].reverse();",
        "return xs.reverse();",
        "while (xs.length === 1); return [...xs].reverse();",
        "if (xs.length === 1) throw new RangeError('one'); return [...xs].reverse();",
        "await new Promise((resolve) => setTimeout(resolve, 9000)); return [2];",
    ]
    programs = [f"async function flip(xs) {{ {body} }}" for body in bodies]
    prompt = "Write flip(xs), which does not modify xs. flip([1, 2]) returns [2, 1]."
    report, (correct, *others) = execute_programs(sandbox, prompt, "js", programs)
    outcomes = [report.find_difference(correct, other).describe_outcome(other) for other in others]
    assert outcomes[0].startswith(("changes its", "returns an argument"))
    assert outcomes[1:] == ["does not finish", "raises RangeError", "returns [2]"]
    assert report.programs[others[-1]].failed_examples[0].expected == "[2, 1]"


@requires_node
def test_javascript_that_reads_standard_input_needs_no_command(sandbox):
    program = "console.log(Math.max(...require('fs').readFileSync(0, 'utf8').split('\\n')[1].split(' ')))"
    report, _ = execute_programs(sandbox, SUM_TASK, "js", [program])
    assert report.programs[0].passed_example_count == 1


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_variations_of_the_sample_input_separate_compiled_programs(sandbox):
    programs = [C_MAX.replace("LAST", last) for last in ("0", "1", "undefined")]
    with Sandbox(build_command="gcc {file}", run_command="./a.out") as pool:
        report, (correct, buggy, unbuilt) = execute_programs(pool, SUM_TASK, "c", programs)
    assert [report.programs[index].passed_example_count for index in (correct, buggy, unbuilt)] == [1, 1, 0]
    assert report.find_difference(correct, buggy).steps[0].code.startswith("3\n")
    assert "the build failed" in report.programs[unbuilt].failed_examples[0].outcome


def test_missing_run_command_is_reported_and_gives_no_evidence(sandbox):
    report, _ = execute_programs(sandbox, SUM_TASK, "c", [C_MAX])
    assert "Give --run-command" in report.failure and not report.differences


@requires_node
def test_expectation_in_javascript_syntax_is_checked(sandbox):
    task = Task("t", "Write wrap(x).", language="js")
    samples = [Sample(task, f"const wrap = (x) => ({{ value: {value} }});") for value in ("x", "-x")]
    executions = ExecutionScorer(RunOptions(sandbox, expectations=["wrap(1) === {value: 1}"])).execute_samples(samples)
    assert [report.programs[index].meets_expectations for report, index in executions] == [True, False]
