import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from latentcode.probes import estimators
from latentcode.probes.activation_store import ActivationStore
from latentcode.probes.directions import compute_mean_difference, compute_principal_direction
from latentcode.probes.estimators import TrainingSet, fit_direction, fit_ridge
from latentcode.probes.grouping import compute_group_aucs

ESTIMATORS = {
    "ridge": fit_ridge,
    "mean-difference": lambda *arguments: fit_direction("mean-difference", *arguments),
    "pca": lambda *arguments: fit_direction("pca", *arguments),
}


def create_training_set(store, width=24):
    """Block 1 of 3 holds the signal, under task offsets that are far larger."""
    rng, rows = np.random.default_rng(0), np.arange(store.row_count)
    passed, groups = rows % 2 == 0, rows // 4
    for row in rows:
        if row % 4 == 0:
            offset = 20 * rng.normal(size=(3, width))
        states = offset + rng.normal(size=(3, width))
        states[1, 0] += 4 * passed[row]
        store.write_row(row, states)
    return TrainingSet(rows, passed, groups, groups.astype(str), np.zeros((store.row_count, 1)))


def compute_held_out_auc(fit_model, store, data):
    test = data.select_rows(data.groups % 2 == 0)
    scores = fit_model(store, data.select_rows(data.groups % 2 == 1), 0).compute_scores(store, test)
    return compute_group_aucs(scores, test.passed, test.groups).mean()


@pytest.mark.parametrize("method", ESTIMATORS)
def test_estimator_detects_an_injected_signal_only_with_true_labels(method):
    with ActivationStore(800) as store:
        data = create_training_set(store)
        assert compute_held_out_auc(ESTIMATORS[method], store, data) > 0.95
        shuffled = np.random.default_rng(1).permuted(data.passed.reshape(-1, 4), axis=1).ravel()
        assert abs(compute_held_out_auc(ESTIMATORS[method], store, replace(data, passed=shuffled)) - 0.5) < 0.1


def test_dual_solution_matches_scikit_learn_ridge():
    with ActivationStore(60) as store:
        data = create_training_set(store)
        weights, _, penalty = estimators.fit_ridge_shard(store, data, 0)
        blocks, scales = zip(*estimators.compute_contrasts(store, data), strict=True)
    expected = Ridge(penalty, fit_intercept=False).fit(np.hstack(blocks), (data.passed - 0.5) * data.row_weights)
    np.testing.assert_allclose(np.concatenate(weights), expected.coef_ * np.concatenate(scales), atol=1e-5)


def test_ridge_memory_is_bounded_by_the_shard_size(monkeypatch):
    monkeypatch.setattr(estimators, "_SHARD_ROWS", 200)
    with ActivationStore(4000) as store:
        data = create_training_set(store, width=512)
        tracemalloc.start()
        model = fit_ridge(store, data, 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < store.row_count * 512 * 4  # less than one of the three blocks
    assert np.abs(model.weights).argmax() == 512


@pytest.mark.parametrize("pairs", [30, 200])
def test_principal_direction_recovers_a_signed_mean_shift(pairs):
    differences = np.random.default_rng(0).normal(size=(pairs, 100)) + 8 * np.eye(100)[3]
    assert abs(PCA(1).fit(differences).components_[0, 3]) < 0.5  # the control: centering alone loses it
    assert compute_principal_direction(differences, np.ones(pairs))[3] > 0.9
    assert compute_principal_direction(-differences, np.ones(pairs))[3] < -0.9


def test_mean_difference_weighs_tasks_equally():
    direction = compute_mean_difference(np.array([[1.0, 0], [1, 0], [0, 1]]), np.array([0.5, 0.5, 1]))
    np.testing.assert_allclose(direction, [0.5**0.5] * 2)


def test_activation_store_creates_a_missing_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTCODE_CACHE", str(tmp_path / "new"))
    with ActivationStore(1) as store:
        assert store.directory == tmp_path / "new"
