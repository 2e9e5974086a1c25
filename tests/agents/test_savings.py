from dataclasses import replace

import numpy as np
import pytest
from scripted_runs import build_runs

from latentcode.agents.stopping.cross_validation import CrossValidation
from latentcode.agents.stopping.features import RunFeatures
from latentcode.agents.stopping.regression import compute_scores, fit_weights, predict_run
from latentcode.agents.stopping.savings import (
    StoppingRule,
    assign_repository_folds,
    build_savings_statistic,
    calibrate_threshold,
    compare_with_limits,
    compute_saved_costs,
    get_limit_scores,
)


@pytest.fixture(scope="module")
def runs():
    return [RunFeatures.from_run(run) for run in build_runs(90)]


def test_folds_keep_repositories_whole_and_balance_their_sizes():
    task_ids = [
        f"a__{name}-{n}" for name, count in zip("bcdefg", (9, 2, 2, 2, 1, 1), strict=True) for n in range(count)
    ]
    folds = assign_repository_folds(task_ids)
    assert len(set(folds[:9])) == 1 and sorted(np.bincount(folds)) == [2, 2, 2, 2, 9]


def test_folds_split_tasks_if_there_is_one_repository():
    folds = assign_repository_folds([f"a__b-{n}" for n in range(10)] * 2)
    assert np.bincount(folds).tolist() == [4] * 5 and np.array_equal(folds[:10], folds[10:])


def test_threshold_loses_the_requested_fraction_of_new_runs():
    peaks = np.random.default_rng(0).normal(size=(4000, 40))
    lost = [row[0] > calibrate_threshold(row[1:], 0.05) for row in peaks]
    assert np.mean(lost) == pytest.approx(0.05, abs=0.01)
    assert calibrate_threshold(peaks[0, :18], 0.05) == np.inf


def test_saving_starts_at_the_first_score_above_the_threshold(runs):
    run = replace(runs[0], cumulative_costs={"transcript": np.array([10, 30, 60, 100])})
    saved = compute_saved_costs([run], [np.array([1.0, 3, 2, 9])], np.array([[0, 1, 2.5, 3]]), "transcript")
    assert saved.tolist() == [[90, 70, 70, 0]]


def test_saving_at_equal_loss_matches_a_search_over_thresholds(runs):
    rng = np.random.default_rng(0)
    scores, counts = [rng.normal(size=len(run.signals)).round(1) for run in runs], rng.integers(3, size=len(runs))
    resolved, allowed = counts * [run.resolved for run in runs], []
    for threshold in np.unique(np.concatenate(scores)):
        stops = [np.flatnonzero(values[:-1] > threshold) for values in scores]
        if resolved @ [len(stop) > 0 for stop in stops] <= 0.1 * resolved.sum():
            saved = [run.get_remaining_costs("context")[stop[:1]].sum() for run, stop in zip(runs, stops, strict=True)]
            allowed.append(counts @ saved)
    statistic = build_savings_statistic(runs, scores, np.arange(len(runs)), "context", 0.1)
    assert statistic(counts[None] * 1.0)[0] == max(allowed) > 0


def test_limit_has_no_lead_over_itself(runs):
    rule = StoppingRule.from_scores(runs, get_limit_scores(runs)["transcript limit"], 0.1)
    results = {result.rule: result for result in compare_with_limits([(runs, rule)], "transcript", 0.1)}
    lead = results["transcript limit"].monitor_lead
    assert lead.low == lead.high == 0 and results["monitor"].saved == results["transcript limit"].saved


def test_held_out_rule_ignores_the_outcomes_of_its_own_fold(runs):
    validation, indexes = CrossValidation(runs), range(len(runs))
    is_held_out = validation.folds == 0
    flipped = [replace(run, resolved=run.resolved != flip) for run, flip in zip(runs, is_held_out, strict=True)]
    before, after = (source.build_held_out_rule(indexes, 0.1) for source in (validation, CrossValidation(flipped)))
    assert np.array_equal(before.thresholds == after.thresholds, is_held_out)
    assert all(np.array_equal(before.scores[index], after.scores[index]) for index in np.flatnonzero(is_held_out))


def test_predicted_remaining_length_is_unbiased(runs):
    weights = fit_weights(runs)
    ratios = [run.get_remaining_costs("transcript")[:-1] / np.exp(predict_run(weights, run)[:-1, 1]) for run in runs]
    assert np.concatenate(ratios).mean() == pytest.approx(1, abs=0.05)


def test_probe_predicts_a_length_that_only_the_activations_show(runs):
    rng = np.random.default_rng(0)
    probed = [replace(run, activations=50 + len(run.signals) + rng.normal(size=(len(run.windows), 8))) for run in runs]
    weights = fit_weights(probed[:60])
    predicted = [predict_run(weights, run)[0, 1] for run in probed[60:]]
    assert np.corrcoef(predicted, [len(run.signals) for run in probed[60:]])[0, 1] > 0.7


def test_score_rises_with_the_remaining_length_and_falls_with_the_probability():
    base, longer, likelier = compute_scores(np.array([[0.0, 5], [0, 6], [1, 5]]))
    assert likelier < base < longer
