import pytest

from latentcode import InputError, compare
from latentcode.grading.comparison import estimate_pass_rates


def test_pass_rates_omit_unjudged_tasks():
    rates = estimate_pass_rates({"a": [True, False], "b": [False, False], "c": []})
    assert {k: rate.value for k, rate in rates.items()} == {1: 0.25, 2: 0.5}


def test_compare_pairs_tasks_and_treats_their_samples_as_dependent(write_jsonl):
    def write_verdicts(name, verdicts, copies=1, prefix=""):
        return write_jsonl(
            name, [{"task_id": f"{prefix}{index}", "passed": passed} for index, passed in enumerate(verdicts)] * copies
        )

    before, after = [False] * 15 + [True] * 7 + [None, True], [True] * 15 + [False] * 7 + [True]
    single = compare(write_verdicts("a", before), write_verdicts("b", after, prefix="Mbpp/"))
    assert (single.gains, single.losses, round(single.p, 3)) == (15, 7, 0.134)
    assert (single.only_before, single.unjudged) == (["23"], ["Mbpp/22"])
    # Ten copies of each sample are no more evidence than one.
    assert compare(write_verdicts("a", before, 10), write_verdicts("b", after, 10)).p == pytest.approx(
        single.p, abs=0.01
    )


def test_compare_rejects_ungraded_file(write_jsonl):
    path = write_jsonl("raw", [{"task_id": 1, "solution": ""}])
    with pytest.raises(InputError, match="latentcode grade"):
        compare(path, path)
