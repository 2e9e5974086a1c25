import pytest

from latentcode import Sample, Task
from latentcode.languages import get_language, normalize_sample
from latentcode.languages.base import FailureReason

TASK = Task("t", 'def size(x):\n    """Return the length."""\n')


@pytest.mark.parametrize(
    ("code", "expected_defects"),
    [
        ("def size(x):\n    return len(x)", set()),
        ("def size(x):\n    return count(x)", {"undefined_name"}),
        ("from itertools import *\ndef size(x):\n    return count(x)", set()),
        ("def length(x):\n    return len(x)", {"no_entry_point"}),
        ("def size(x):\n    print(len(x))", {"no_result"}),
    ],
)
def test_compute_features_flags_each_defect(code, expected_defects):
    features = get_language(TASK).compute_features(code, TASK)
    assert features == {name: name in expected_defects for name in ("undefined_name", "no_entry_point", "no_result")}


def test_compute_features_is_empty_for_invalid_code():
    assert get_language(TASK).compute_features("def size(:", TASK) == {}


@pytest.mark.parametrize(
    ("text", "expected_failure"),
    [("    return len(x)", None), ("", FailureReason.EMPTY), ("def size(x:\n    return", FailureReason.SYNTAX_ERROR)],
)
def test_normalize_sample_returns_typed_failure(text, expected_failure):
    assert normalize_sample(Sample(TASK, text)).failure is expected_failure
