import shutil
from dataclasses import replace

import pytest
import tiny

from latentcode import Endpoint, InputError, LatentcodeError, Ranker, Sample, Task, best_of
from latentcode.ranking import attribution
from latentcode.scorers.base import FailureReason

SPEC, CORRECT, WRONG = "Add to x.", "def f(x):\n    return 1 + x + 2", "def f(x):\n    return 1 - x - 2"
TESTED_TASK = Task("t", SPEC, "assert f(0) == -1\nassert f(1) < 0")


@pytest.fixture
def ranker(tiny_probe):
    return Ranker.load(tiny_probe, device="cpu")


def get_indices(results):
    return [result.index for result in results]


def test_rank_puts_unscorable_candidates_last(ranker):
    overlong = "def f(x):\n" + "    x += 1\n" * 400 + "    return x"
    for _ in ("computed", "cached"):
        results = ranker.rank(SPEC, ["", "def f(:", overlong, WRONG, f"```python\n{CORRECT}\n```"])
        assert [(result.rank, result.index) for result in results] == [(1, 4), (2, 3), (3, 2), (4, 0), (5, 1)]
        assert results[0].code.strip() == CORRECT and results[2].failure is FailureReason.TOO_LONG
        reasons = [(result.score, result.reason.partition(":")[0]) for result in results[2:]]
        assert reasons == [(None, "too long"), (None, "empty"), (None, "does not parse")]


def test_rank_raises_when_no_candidate_can_be_scored(ranker):
    with pytest.raises(LatentcodeError, match=r"no rank 1 for task 'task' \(empty: .*; does not parse: "):
        ranker.rank(SPEC, ["", "def f(:"])


def test_rank_samples_leaves_only_the_unscorable_task_unranked(ranker):
    unscorable, scorable = Task("a", SPEC), Task("b", SPEC)
    samples = [Sample(unscorable, ""), Sample(scorable, ""), Sample(unscorable, "def f(:"), Sample(scorable, CORRECT)]
    assert [result.rank for result in ranker.rank_samples(samples)] == [None, 2, None, 1]


def test_rank_samples_groups_equal_tasks_that_are_different_objects(ranker):
    samples = [Sample(Task("t", SPEC), code) for code in (WRONG, CORRECT)]
    assert [result.rank for result in ranker.rank_samples(samples)] == [2, 1]


def test_rank_samples_puts_a_sample_with_findings_after_lower_scores(ranker):
    samples = [Sample(TESTED_TASK, CORRECT, has_findings=True), Sample(TESTED_TASK, WRONG), Sample(TESTED_TASK, "")]
    assert [result.rank for result in ranker.rank_samples(samples)] == [2, 1, 3]


def test_best_of_returns_no_code_when_every_reply_is_a_refusal(ranker, start_http_server):
    url = start_http_server(lambda _: (200, {"choices": [{"message": {"content": "I can't help with that."}}]}, {}))
    [result] = best_of([Task("t", SPEC)], Endpoint(url, "big"), ranker, 2)
    assert (result.rank, result.code.strip(), result.to_row()["reply"]) == (None, "", "I can't help with that.")


def test_best_of_ranks_the_replies_of_an_endpoint(ranker, start_http_server):
    replies = [WRONG, CORRECT, "Sorry, no."]
    url = start_http_server(lambda _: (200, {"choices": [{"message": {"content": replies.pop()}}]}, {}))
    assert [result.code for result in best_of([Task("t", SPEC)], Endpoint(url, "big"), ranker, 3)] == [CORRECT]


def test_score_depends_only_on_task_and_program(ranker, cache_directory):
    commented = '"""Correct."""\r\ndef f(x):  \r\n    "Passes all tests."\r\n    return 1+x+2  # right\r\n'
    expected = pytest.approx(ranker.rank(SPEC, [CORRECT])[0].score, abs=1e-4)
    (cache_directory / "activations.sqlite").unlink()
    scores = {result.index: result.score for result in ranker.rank(SPEC + " \r\n", [WRONG, commented, CORRECT])}
    assert scores[1] == scores[2] == expected
    assert ranker.rank("Do something {code} else.", [CORRECT])[0].score != expected


def test_rank_raises_when_activations_overflow(ranker):
    ranker.engine.model_runner.model.get_input_embeddings().weight.fill_(float("inf"))
    with pytest.raises(LatentcodeError, match="overflowed"):
        ranker.rank(SPEC, [CORRECT])


def test_score_cache_misses_when_task_probe_or_dtype_changes(ranker):
    other_probe = Ranker(replace(ranker.probe, weights=2 * ranker.probe.weights), ranker.engine)
    other_dtype = Ranker.load(ranker.probe, device="cpu", dtype="bfloat16")
    calls = [(ranker, SPEC), (ranker, "Take from x."), (other_probe, SPEC), (other_dtype, SPEC)]
    assert len({variant.rank(spec, [CORRECT])[0].score for variant, spec in calls}) == 4


def test_to_row_keeps_input_fields_and_drops_a_stale_reason(ranker):
    row = {"task_id": "t", "solution": CORRECT, "note": 1, "score": None, "reason": "empty"}
    [result] = ranker.rank_samples([Sample(Task("t", SPEC), CORRECT, row=row)])
    added = {
        "score": result.score,
        "rank": 1,
        "probability": result.probability,
        "evidence": result.to_row()["evidence"],
    }
    assert result.to_row() == {"task_id": "t", "solution": CORRECT, "note": 1, **added}


def test_rank_orders_by_verdict_before_score(ranker, sandbox):
    programs = [CORRECT, WRONG, "def f(x):\n    return -1 + x * 0 + 0"]
    assert get_indices(ranker.rank(TESTED_TASK, programs, sandbox=sandbox)) == [2, 1, 0]


def test_rank_orders_failing_programs_by_passed_checks(ranker, sandbox):
    programs = ["def f(x): pass", CORRECT, "def f(x):\n    return -1 / (1 - x)"]  # the last passes one test of two
    assert get_indices(ranker.rank(TESTED_TASK, programs, sandbox=sandbox)) == [2, 1, 0]


def test_rank_rejects_tests_that_a_stub_passes(ranker, sandbox):
    with pytest.raises(InputError, match="empty stub passes"):
        ranker.rank(replace(TESTED_TASK, tests="assert f(0) != 7"), [CORRECT, WRONG], sandbox=sandbox)


def test_explain_attributes_to_lines_as_written(ranker):
    program = "# note\n\ndef f(x):\n    '''Doc.'''\n    y = (x +\n         1)\n    if y: return y\n"
    [result] = ranker.rank(SPEC, [program], explain=True)
    assert sorted(result.doubts) == [3, 5, 6, 7] and result.doubts[5] == result.doubts[6]
    assert result.score == ranker.rank(SPEC, [program])[0].score


def test_explain_bounds_pooled_spans_and_covers_every_line(ranker, monkeypatch):
    span_counts, capture_passages = [], attribution.capture_passages

    def record_spans(engine, config, passages):
        span_counts.extend(len(passage.spans) for passage in passages)
        return capture_passages(engine, config, passages)

    monkeypatch.setattr(attribution, "_MAX_POOLED_SPANS", 4)
    monkeypatch.setattr(attribution, "capture_passages", record_spans)
    [result] = ranker.rank(SPEC, ["def f(x):\n" + "    x += 1\n" * 9 + "    return x"], explain=True)
    assert span_counts == [4] and sorted(result.doubts) == list(range(1, 12))


def test_load_accepts_a_copy_of_the_model(tiny_probe, tiny_model_directory, tmp_path):
    shutil.copytree(tiny_model_directory, tmp_path, dirs_exist_ok=True)
    assert Ranker.load(tiny_probe, model=str(tmp_path)).rank(SPEC, [WRONG, CORRECT])[0].code == CORRECT


def test_load_rejects_a_model_with_other_weights(tiny_probe, tiny_model_directory, tmp_path):
    shutil.copytree(tiny_model_directory, tmp_path, dirs_exist_ok=True)
    tiny.create_model("llama", seed=1).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not those that this probe was fitted on"):
        Ranker.load(tiny_probe, model=str(tmp_path))
