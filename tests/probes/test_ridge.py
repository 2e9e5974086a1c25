import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from latentcode.probes.ridge import predict_out_of_fold


@pytest.mark.parametrize("width", [7, 90])
def test_tall_and_wide_features_both_match_scikit_learn(width):
    rng = np.random.default_rng(0)
    features, targets, folds = rng.normal(size=(60, width)), rng.normal(size=(60, 3)), np.arange(60) % 4
    scores = predict_out_of_fold(torch.tensor(features), torch.tensor(targets), folds, 0.5).numpy()
    for in_fold in (folds == fold for fold in range(4)):
        expected = Ridge(0.5, fit_intercept=False).fit(
            features[~in_fold], targets[~in_fold] - targets[~in_fold].mean(0)
        )
        np.testing.assert_allclose(scores[in_fold], expected.predict(features[in_fold]), atol=1e-8)
