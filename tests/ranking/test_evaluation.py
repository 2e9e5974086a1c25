from dataclasses import replace

import planted
import pytest

from latentcode import InputError, Ranker, evaluate
from latentcode.scorers import FunctionScorer, LengthScorer, LogprobScorer

COUNT_PLUS_SIGNS = FunctionScorer(lambda task, code: code.count("+"))


@pytest.fixture
def ranker(tiny_probe):
    return Ranker.load(tiny_probe, device="cpu")


def test_evaluate_excludes_training_tasks_under_any_id(ranker):
    seen = [
        replace(sample, task=replace(sample.task, task_id="other" + sample.task.task_id))
        for sample in planted.create_samples(3)
    ]
    assert evaluate(seen + planted.create_samples(6, "new"), ranker).result().tasks == 6
    with pytest.raises(InputError, match="No unseen task"):
        evaluate(seen, ranker)


def test_evaluate_excludes_training_tasks_of_a_probe_in_against(ranker):
    samples = planted.create_samples(3) + planted.create_samples(6, "new")
    assert evaluate(samples, COUNT_PLUS_SIGNS, {"tiny": ranker}).result("tiny").tasks == 6


def test_baselines_rank_unparsable_programs_last(ranker):
    samples = planted.create_samples(6, "new")
    samples += [replace(sample, text="def f(:", passed=False) for sample in samples[::6]] + samples[:1]
    evaluation = evaluate(samples, ranker)
    assert evaluation.result("random").auc.value == pytest.approx((4 * 0.5 + 1) / 5)
    assert evaluation.result("random", "no trivial stubs").auc.value == 0.5
    assert evaluation.result("n-grams").auc.value == evaluation.result("best possible").auc.value == 1
    assert len({round(curve[0].value, 9) for curve in evaluation.curves.values()}) == 1  # best of 1 involves no choice
    assert evaluation.curves["probe"][-1].value > evaluation.curves["random"][-1].value


def test_evaluate_takes_a_function_scorer_without_a_model():
    evaluation = evaluate(planted.create_samples(12), COUNT_PLUS_SIGNS, {"shortest": LengthScorer()})
    assert (evaluation.result().scorer, evaluation.result().auc.value) == ("scorer", 1)
    assert evaluation.result("shortest").auc_lead.value == 0.5
    assert "the scorer beats random" in evaluation.report().findings[0]


def test_logprob_scorer_matches_the_log_probability_baseline(ranker):
    evaluation = evaluate(planted.create_samples(6, "new"), ranker, {"logprob": LogprobScorer(ranker.engine)})
    assert evaluation.result("logprob").auc == evaluation.result("log-probability").auc


def test_evaluate_rejects_a_baseline_name_in_against():
    with pytest.raises(InputError, match="against uses the name 'random'"):
        evaluate(planted.create_samples(3), COUNT_PLUS_SIGNS, {"random": LengthScorer()})
