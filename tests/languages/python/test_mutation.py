import difflib

from hypothesis import given
from hypothesis import strategies as st

from latentcode.data.benchmarks import load_synthetic_rows
from latentcode.languages.python.mutation import generate_mutations
from latentcode.languages.python.refactoring import refactor_code
from latentcode.languages.python.syntax import parse_source

SOURCE = '''
def helper(x):
    return x + 1

def f(count: int, limit: int, name: str):
    """Keep 1 + 1 as it is."""
    seen = set()
    label = "é" + name;  total = count  *  ( limit - 2 )   # odd + spacing
    if not seen and total<limit:
        total |= 4
    return total == count
'''


def test_all_twenty_operators_apply_only_to_named_function():
    mutations = generate_mutations(SOURCE, "f")
    operators = "AOR AOD AOI ROR BOR NEG CR VCR CVR VVR CRN SD COR COD UOI UOD RC RVM TR FR"
    assert {mutation.operator for mutation in mutations} == set(operators.split())
    assert min(mutation.line for mutation in mutations) == 7


def test_mutant_preserves_bytes_outside_edit():
    codes = {mutation.code for mutation in generate_mutations(SOURCE, "f")}
    for old, new in [("( limit - 2 )", "( limit + 2 )"), ("total<", "total<="), ("count  *", "(count + 1)  *")]:
        assert SOURCE.replace(old, new) in codes


def test_operators_skip_operands_of_incompatible_type():
    codes = "".join(mutation.code for mutation in generate_mutations(SOURCE, "f"))
    assert not any(fault in codes for fault in ('"é" - name', '"é" * name', "-name", "name + 1", "total<name"))


@given(st.sampled_from(load_synthetic_rows()))
def test_each_mutant_is_distinct_compiles_and_changes_its_own_line(task):
    source = task["canonical_solution"]
    mutations = generate_mutations(source, task["entry_point"])
    assert len({mutation.code for mutation in mutations}) == len(mutations) > 0
    for mutation in mutations:
        edits = difflib.SequenceMatcher(None, source.split("\n"), mutation.code.split("\n")).get_opcodes()
        assert parse_source(mutation.code)
        assert [(start + 1, stop) for kind, start, stop, *_ in edits if kind != "equal"] == [(mutation.line,) * 2]


def test_refactorings_are_seeded_and_varied():
    rewrites = [refactor_code(SOURCE, str(seed)) for seed in range(8)]
    assert all(map(parse_source, rewrites)) and len(set(rewrites)) > 4 and refactor_code(SOURCE, "0") == rewrites[0]
