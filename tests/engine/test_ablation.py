from functools import partial

import numpy as np
import pytest
import tiny
import torch

from latentcode import Engine, Passage
from latentcode.engine.ablation import Head, PreferencePair, compute_ablations, estimate_ablations
from latentcode.engine.architecture import Architecture

PROMPT = list(range(5, 14))


def create_pair(chosen, rejected):
    return PreferencePair(
        *(Passage(PROMPT + reply, scored=(len(PROMPT), len(PROMPT + reply))) for reply in (chosen, rejected))
    )


PAIRS = [create_pair([20, 21, 22, 23, 24, 25, 26, 27], [20, 21, 30, 31]), create_pair([40], [41, 42, 43])]


def compute_reference_margin(model, pair, layer, gate):
    """One full forward pass per completion, with transformers alone."""

    def apply_gate(module, inputs):
        by_head = inputs[0].unflatten(-1, (len(gate), -1))
        return torch.cat([by_head[:, : len(PROMPT)], by_head[:, len(PROMPT) :] * gate[:, None]], 1).flatten(-2)

    means = []
    with Architecture.from_model(model).projections[layer].register_forward_pre_hook(apply_gate):
        for passage in (pair.chosen, pair.rejected):
            tokens = torch.tensor(passage.tokens).long()
            logprobs = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
            means.append(logprobs.gather(1, tokens[1:, None])[len(PROMPT) - 1 :].mean())
    return means[0] - means[1]


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_ablations_and_their_estimates_match_transformers(name, tmp_path):
    engine, model = Engine(tiny.save_model(tmp_path, name), device="cpu"), tiny.create_model(name)
    layers = list(engine.model_runner.architecture.projections)
    heads = [Head(layer, head_index) for layer in reversed(layers) for head_index in (0, 3)]
    # With this limit, ablations are batched, and some batches start above the first layer.
    engine.model_runner.memory_budget.max_pass_tokens = 20
    exact, estimates = compute_ablations(engine, PAIRS, heads), estimate_ablations(engine, PAIRS).estimates
    for row, pair in enumerate(PAIRS):
        for column, (layer, head_index) in enumerate(heads):
            gate = torch.ones(4, requires_grad=True)
            baseline = compute_reference_margin(model, pair, layer, gate)
            ablated = compute_reference_margin(model, pair, layer, (torch.arange(4) != head_index).float())
            assert exact[row, column] == pytest.approx((ablated - baseline).item(), abs=1e-4)
            gradient = torch.autograd.grad(baseline, gate)[0]
            np.testing.assert_allclose(estimates[row, layers.index(layer)], -gradient, atol=1e-4)
    assert np.abs(exact).max() > 0.01
    assert not any("forward" in vars(block) for block in engine.model_runner.architecture.blocks)


def test_skipped_block_keeps_its_instance_forward(engine):
    # accelerate sets `forward` on each block of a model that is split over GPUs.
    block = engine.model_runner.architecture.blocks[0]
    block.forward = forward = partial(block.forward)
    compute_ablations(engine, PAIRS, [Head(3, 0)])
    assert engine.model_runner.can_skip_layers and block.forward is forward
