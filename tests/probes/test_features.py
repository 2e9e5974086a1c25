import pytest

from latentcode import Task
from latentcode.probes.features import FEATURE_NAMES, compute_features


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import math\ndef f(x):\n    return [math.floor(y) for y in x]", []),
        ("def f(x):\n    return math.floor(x)", ["undefined_name"]),
        ("def g(x):\n    return x", ["no_entry_point"]),
        ("def f(x):\n    print(x)", ["no_result"]),
    ],
)
def test_static_feature_is_set_only_for_its_fault(code, expected):
    values = compute_features(Task("t", "Return it.", entry_point="f"), code, [])
    assert [name for name, value in zip(FEATURE_NAMES, values, strict=True) if value] == expected


def test_no_result_is_unset_when_the_task_asks_for_no_return_value():
    assert not compute_features(Task("t", "Print it.", entry_point="f"), "def f(x):\n    print(x)", []).any()
