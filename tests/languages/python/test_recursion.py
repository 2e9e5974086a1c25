import sys

import pytest

from latentcode import Task, audit
from latentcode.languages import extract_code
from latentcode.languages.python.mutation import generate_mutations
from latentcode.languages.python.normalization import map_source_lines, normalize_code, returns_constant
from latentcode.languages.python.refactoring import refactor_code

EXPRESSIONS = {
    "sum": "x" + " + x" * 350,
    "mixed operators": "x" + " + 1 - x" * 1500,
    "method chain": "x" + ".strip()" * 1500,
    "conditional": "1 if x else " * 1000 + "x",
    "long integer": "x or 0x" + "f" * 5000,
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_program_that_compiles_is_processed_at_any_depth(expression):
    recursion_limit = sys.getrecursionlimit()
    code = f"def f(x):\n    eval(x)\n    return {expression}"
    assert extract_code(f"```\n{code}\nprint(f(1))\n```", Task("t", "", entry_point="f")) == code + "\n"
    assert normalize_code(code, "f").code == code
    assert map_source_lines(code, "f")[3] == range(3, 4)
    assert not returns_constant(code, "f")
    assert refactor_code(code, "seed").startswith("def f(x):")
    assert [finding.line for finding in audit(code).findings] == [2]
    assert sys.getrecursionlimit() == recursion_limit


@pytest.mark.parametrize("expression", ["x" + ".real" * 1200, "0x" + "f" * 5000], ids=["deep", "long integer"])
def test_program_that_compiles_is_mutated_at_any_depth(expression):
    assert "RVM" in {mutation.operator for mutation in generate_mutations(f"def f(x):\n    return {expression}\n")}
