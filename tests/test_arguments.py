import pickle
import re
from pathlib import Path

import pytest

import latentcode
from latentcode import InputError, Sample, Task
from latentcode.arguments import add_argument_checks

TASK = Task("t", "Write f().")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: latentcode.audit(Path("a.py")), "must be str, got PosixPath"),
        (lambda: latentcode.compare([{}], "b"), "compare(): before must be str or a path, got list"),
        (lambda: latentcode.grade("s.jsonl"), "samples must be a list of Sample, got str 's.jsonl'"),
        (lambda: latentcode.grade([{"task_id": "t"}]), "samples[0] must be Sample, got dict"),
        (lambda: latentcode.grade([Sample("t", "x = 1")]), "samples[0].task must be Task, got str"),
        (lambda: latentcode.grade([], allow_read="data"), "allow_read must be a list of str or a path"),
        (lambda: latentcode.generate([TASK], "gpt"), "author must be GenerationBackend, got str"),
        (lambda: latentcode.Sampling(temperature="0.8"), "temperature must be"),
        (lambda: latentcode.Ranker.load(3), "Ranker.load(): probe must be Probe or str or a path or None, got int"),
        (lambda: latentcode.anova([{"a": 1}], "size", "a"), "factors must be a list of str"),
        (lambda: latentcode.write_rows("unwritten.jsonl", {"id": "t"}), "rows must be a list of Mapping, got dict"),
        (lambda: latentcode.write_rows("unwritten.jsonl", [{"ids": {1}}]), "rows[0] has no JSON form"),
    ],
)
def test_wrong_argument_type_raises_input_error_that_names_the_parameter(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call()


def test_type_error_is_unchanged_when_the_arguments_match():
    def add_one(text: str):
        return text + 1

    with pytest.raises(TypeError, match="can only concatenate") as error_info:
        add_argument_checks(add_one, __name__)("text")
    assert type(error_info.value) is TypeError


def test_duck_typed_argument_is_accepted_when_the_call_succeeds():
    def count_items(items: list[int]):
        return len(items)

    assert add_argument_checks(count_items, __name__)({"a": 1}) == 1


def test_public_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(latentcode.audit)) is latentcode.audit


def test_wrong_argument_is_reported_for_the_outer_call_when_a_nested_call_refuses_it():
    assert latentcode.Probe.load  # importing the export adds its checks
    with pytest.raises(InputError, match=r"Ranker\.load\(\): probe must be"):
        latentcode.Ranker.load(3)
