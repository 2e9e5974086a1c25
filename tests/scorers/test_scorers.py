import pytest

from latentcode import InputError, Ranker, Sample, Task
from latentcode.scorers import FunctionScorer, Score, score_samples
from latentcode.scorers.base import FailureReason

TASK, OTHER_TASK = Task("a", "Set x."), Task("b", "Set y.")
SAMPLES = [Sample(TASK, "x = 1"), Sample(OTHER_TASK, "x = 1"), Sample(TASK, "x = 2"), Sample(TASK, "x = 1")]


def test_score_samples_gives_a_scorer_whole_groups_and_keeps_input_order():
    class VoteScorer:
        def score_candidates(self, task, candidates):
            texts = [candidate.text for candidate in candidates]
            return [Score(texts.count(text)) for text in texts]

    assert [score.value for score in score_samples(VoteScorer(), SAMPLES)] == [2, 1, 1, 2]


@pytest.mark.parametrize("scores", [[Score(1)], [1.0, 2.0, 3.0]])
def test_score_samples_rejects_a_result_that_is_not_one_score_per_candidate(scores):
    class BrokenScorer:
        def score_candidates(self, task, candidates):
            return scores

    with pytest.raises(InputError, match="a Score for each of 3 candidates"):
        score_samples(BrokenScorer(), SAMPLES)


def test_function_scorer_gets_only_valid_normalized_code():
    candidates = [Sample(TASK, text) for text in ("", "x=1  # one", "def f(:")]
    scores = FunctionScorer(lambda task, code: len(code)).score_candidates(TASK, candidates)
    expected = [(None, FailureReason.EMPTY), (len("x = 1"), None), (None, FailureReason.SYNTAX_ERROR)]
    assert [(score.value, score.failure) for score in scores] == expected


def test_probe_scorer_captures_all_tasks_in_one_batch_and_then_uses_its_cache(tiny_probe, monkeypatch):
    scorer, batch_sizes = Ranker.load(tiny_probe, device="cpu").scorer, []
    capture = scorer.engine.capture

    def record_batch(engine, passages, taps):
        batch_sizes.append(len(passages))
        return capture(passages, taps)

    monkeypatch.setattr(type(scorer.engine), "capture", record_batch)
    scores = score_samples(scorer, SAMPLES)
    assert scorer.score_candidates(OTHER_TASK, SAMPLES[1:2]) == scores[1:2] and batch_sizes == [3]
    assert scores[0].components.keys() >= {"activations", "mean_logprob", "undefined_name"}
