import numpy as np
import pytest
import torch

from latentcode.engine.sampling import sample_tokens


@pytest.mark.parametrize("top_p", [5e-324, 1e-300, 1e-46, 1e-9])
def test_a_tiny_top_p_selects_the_most_probable_token(top_p):
    logits = torch.linspace(0, 1, 50_000)
    assert sample_tokens(logits, 2.0, top_p, [np.random.default_rng(0)] * 3) == [49_999] * 3


def test_a_small_nucleus_is_sampled_in_proportion():
    logits = torch.zeros(1000)
    logits[[7, 900]] = torch.tensor([6.0, 2.0]).log()
    counts = np.bincount(sample_tokens(logits, 1.0, 0.007, [np.random.default_rng(0)] * 1000))
    assert np.flatnonzero(counts).tolist() == [7, 900] and counts[7] / 1000 == pytest.approx(0.75, abs=0.04)


def test_sampling_from_nan_logits_raises():
    with pytest.raises(FloatingPointError):
        sample_tokens(torch.tensor([0.0, float("nan")]), 1.0, 0.9, [np.random.default_rng(0)])
