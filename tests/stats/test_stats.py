import csv
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.multitest import multipletests

from latentcode import InputError, anova
from latentcode.ranking.studies import anova_panels
from latentcode.stats.bootstrap import bootstrap_mean
from latentcode.stats.metrics import compute_auc, compute_best_of_n_accuracy, compute_pass_at_k, compute_top1_accuracy
from latentcode.stats.paired import (
    apply_holm_correction,
    compute_mcnemar_p_value,
    compute_newcombe_interval,
    compute_sign_flip_p_value,
    compute_wilson_interval,
)
from latentcode.stats.rates import estimate_rate, estimate_rate_difference
from latentcode.stats.splits import assign_folds

SCORED_CANDIDATES = st.lists(st.tuples(st.sampled_from([-np.inf, 0, 1, 2]), st.booleans()), min_size=2, max_size=7)


@given(SCORED_CANDIDATES)
def test_metrics_match_brute_force(rows):
    scores, passed = map(np.array, zip(*rows, strict=True))
    for n in range(1, len(rows) + 1):
        subsets = [list(subset) for subset in combinations(range(len(rows)), n)]
        assert compute_best_of_n_accuracy(scores, passed, n) == pytest.approx(
            np.mean([compute_top1_accuracy(scores[s], passed[s]) for s in subsets])
        )
        assert compute_pass_at_k(len(rows), passed.sum(), n) == pytest.approx(
            np.mean([passed[s].any() for s in subsets])
        )
    assume(0 < passed.sum() < len(rows))
    assert compute_auc(scores, passed) == pytest.approx(roc_auc_score(passed, np.maximum(scores, -1)))


def test_mcnemar_and_newcombe_match_published_values():
    gains, losses = [44, 39, 8, 6, 7, 17, 23, 15, 15], [16, 19, 8, 3, 3, 12, 14, 12, 7]
    expected = [0.0, 0.012, 1, 0.508, 0.344, 0.458, 0.188, 0.701, 0.134]
    assert [round(p, 3) for p in map(compute_mcnemar_p_value, gains, losses, strict=False)] == expected
    change = compute_newcombe_interval(gains=15, losses=7, total=378)
    assert [round(100 * value, 1) for value in vars(change).values()] == [2.1, -0.4, 4.8]


@given(st.integers(0, 300), st.integers(1, 300))
def test_mcnemar_and_wilson_match_scipy(gains, losses):
    exact = binomtest(gains, gains + losses)
    interval = compute_wilson_interval(gains, gains + losses)
    assert compute_mcnemar_p_value(gains, losses) == pytest.approx(exact.pvalue)
    assert (interval.low, interval.high) == pytest.approx(tuple(exact.proportion_ci(method="wilson")), abs=1e-9)


@pytest.mark.parametrize("shares", [(0.04, 0.02, 0.94), (0.35, 0.25, 0.4)])
def test_newcombe_interval_has_nominal_coverage(shares):
    runs = np.random.default_rng(0).multinomial(150, shares, 2000)
    intervals = [compute_newcombe_interval(gains, losses, 150) for gains, losses, _ in runs]
    assert np.mean([interval.low <= shares[0] - shares[1] <= interval.high for interval in intervals]) > 0.935


@settings(max_examples=12)  # statsmodels collects garbage on each call, which is slow
@given(st.lists(st.floats(0, 1), min_size=1, max_size=9))
def test_holm_correction_matches_statsmodels(p_values):
    assert apply_holm_correction(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


def test_sign_flip_test_matches_mcnemar_on_binary_outcomes():
    assert compute_sign_flip_p_value(np.array([1] * 15 + [-1] * 7 + [0] * 50)) == pytest.approx(
        compute_mcnemar_p_value(15, 7), abs=0.01
    )


def test_bootstrap_interval_has_nominal_coverage():
    estimates = [bootstrap_mean(row) for row in np.random.default_rng(0).random((200, 60))]
    assert 0.9 <= np.mean([interval.low < 0.5 < interval.high for interval in estimates]) <= 0.99


@pytest.mark.parametrize("rates", [[1.0] * 40, [0.0] * 40, [1, 0, 0.5] * 9])
def test_estimate_rate_uses_wilson_interval_for_few_or_equal_tasks(rates):
    assert estimate_rate(rates) == compute_wilson_interval(sum(rates), len(rates))


def test_estimate_rate_difference_uses_newcombe_interval_for_few_tasks():
    assert estimate_rate_difference([1, 0.5, 0, -0.5]) == compute_newcombe_interval(1.5, 0.5, 4)


@pytest.mark.parametrize("estimate", [estimate_rate, estimate_rate_difference])
def test_rate_estimates_bootstrap_thirty_varied_tasks(estimate):
    rates = np.linspace(0, 1, 30)
    assert estimate(rates) == bootstrap_mean(rates)


@pytest.mark.parametrize("estimate", [estimate_rate, estimate_rate_difference])
@pytest.mark.parametrize("rates", [np.ones(7), np.linspace(0, 1, 7), np.linspace(0, 1, 30)])
def test_rate_estimates_count_each_group_once(estimate, rates):
    repeated = estimate(np.repeat(rates, 11), np.repeat(np.arange(len(rates)), 11))
    assert vars(repeated) == pytest.approx(vars(estimate(rates)))


def test_repeated_samples_do_not_narrow_bootstrap_interval():
    values = np.random.default_rng(0).random(30)
    repeated = bootstrap_mean(np.repeat(values, 8), np.repeat(np.arange(30), 8))
    assert vars(repeated) == pytest.approx(vars(bootstrap_mean(values)))


def test_assign_folds_groups_equal_keys_in_any_order():
    keys = [f"task{n % 20}" for n in range(60)]
    folds = assign_folds(keys, 5)
    assert (folds[:20] == folds[20:40]).all() and set(np.bincount(folds)) == {12}
    assert (assign_folds(keys[::-1], 5) == folds[::-1]).all()


def test_anova_matches_statsmodels():
    rng = np.random.default_rng(0)
    rows = [{"a": a, "b": b, "c": c, "y": rng.normal()} for a, b, c, _ in product("xy", "pqr", "uv", range(2))]
    squares = anova_lm(ols("y ~ a * b * c", pd.DataFrame(rows)).fit())["sum_sq"]
    shares = anova(rows, ["a", "b", "c"], "y")
    assert {":".join(term): share for term, share in shares.items()} == pytest.approx(
        (squares / squares.sum()).drop("Residual").to_dict()
    )


def test_anova_rejects_unbalanced_design():
    rows = [{"a": a, "b": b, "y": index} for index, (a, b) in enumerate(product("xy", "pq"))]
    with pytest.raises(InputError, match="not a balanced"):
        anova(rows[1:], ["a", "b"], "y")


def test_anova_panels_match_published_table(external_data_directory):
    with (external_data_directory / "published/direction_sweep.csv").open() as file:
        table = {
            (row["panel"], row["benchmark"], row["term"]): row["value"] for row in anova_panels(csv.DictReader(file))
        }
    expected = {
        (1, "all"): {"fit_framing x test_framing": 14.5, "model": 14.1, "benchmark x readout": 11.7, "method": 7.3},
        (2, "bigcodebench"): {"model": 10.9},
        (2, "humaneval"): {"model": 51.0},
        (4, "bigcodebench"): {"construction": 15.8, "data": 75.4, "model": 8.8},
        (4, "humaneval"): {"construction": 42.1, "data": 17.5, "model": 40.3},
    }
    for key, terms in expected.items():
        assert {term: round(100 * table[*key, term], 1) for term in terms} == terms
    assert round(100 * table[1, "all", "all terms with benchmark"], 1) == 47.2
    assert [round(value) for key, value in table.items() if key[0] == 3] == [52, 35, 22, 50, 43, 42]


@pytest.mark.parametrize(("gains", "losses"), [(1, 0), (5, 0), (7, 7), (3, 40), (500_000, 498_000)])
def test_mcnemar_matches_binomial_test_at_any_size(gains, losses):
    assert compute_mcnemar_p_value(gains, losses) == pytest.approx(binomtest(gains, gains + losses).pvalue, rel=1e-7)
