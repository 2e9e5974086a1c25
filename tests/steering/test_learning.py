"""Offsets learned by gradient descent, on tiny random models."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from latentcode import Engine, InputError, Passage, Task, load_tasks
from latentcode.engine.ablation import PreferencePair
from latentcode.engine.architecture import Architecture
from latentcode.engine.model_runner import Hooks
from latentcode.steering import LearningConfig, Vectors, learning
from latentcode.steering.learning import learn_offsets, load_ordinary_tasks
from latentcode.steering.offset_loss import (
    Example,
    Reference,
    SafeExample,
    compute_kl_divergence,
    compute_pair_losses,
    compute_reply_logprobs,
)
from latentcode.steering.pairs import Pair

PAIRS = [Pair(Task(str(n), f"Parse {n}.", cwe=94), "reference", f"int({n})", f"eval({n})") for n in range(9)]
ORDINARY = [Task("sum", "Add."), Task("sort", "Sort.")]
CONFIG = LearningConfig(epochs=3, refinement_epochs=2, learning_rate=0.1)


@pytest.fixture(autouse=True)
def shorten_ordinary_replies(monkeypatch):
    monkeypatch.setattr(learning, "_ORDINARY_SAMPLING", replace(learning._ORDINARY_SAMPLING, max_tokens=8))


def create_example(safe, vulnerable, prompt=(5, 6, 7)):
    passages = (Passage([*prompt, *reply], scored=(3, 3 + len(reply))) for reply in (safe, vulnerable))
    return SafeExample.from_pair(PreferencePair(*passages))


def compute_steered_logprobs(engine, examples, offsets):
    hooks = Hooks(offsets={layer: offset.flatten() for layer, offset in offsets.items()})
    return compute_reply_logprobs(engine.model_runner, examples, hooks)


@pytest.mark.parametrize(
    ("safe", "vulnerable", "expected"),
    [
        ([10, 11, 12], [10, 20, 12], [[1, 20]]),
        ([30, 31, 10, 11], [10, 11], [[0, 10]]),
        ([10, 11], [10, 40, 41, 11], [[1, 40]]),
        ([30, 10, 11, 31, 12], [10, 11, 20, 12], [[0, 10], [3, 20]]),
        ([10, 11], [10, 11, 12], []),
    ],
    ids=["replacement", "insertion", "deletion", "two hunks", "no token to prefer"],
)
def test_divergences_are_the_first_tokens_of_the_diff_hunks(safe, vulnerable, expected):
    assert create_example(safe, vulnerable).divergences.tolist() == expected


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "hybrid"])
def test_loss_and_gradient_match_plain_transformers(name, tmp_path):
    engine, model = Engine(tiny.save_model(tmp_path, name), device="cpu"), tiny.create_model(name)
    examples = [create_example([10, 11, 12, 13], [10, 20, 12, 13]), create_example([14, 15], [21, 15], (5, 6, 8))]
    layer = engine.layers_with_heads[0]
    projection = Architecture.from_model(model).get_projection(layer)
    width = getattr(projection, "in_features", 0) or projection.nx
    offset = torch.linspace(-1, 1, width).requires_grad_()
    actual = sum(compute_pair_losses(examples, compute_steered_logprobs(engine, examples, {layer: offset})))

    projection.register_forward_pre_hook(lambda _, inputs: inputs[0] + offset)
    first, second = (
        model(torch.tensor(example.tokens).long()[None], use_cache=False).logits[0, 2:-1].log_softmax(-1)
        for example in examples
    )
    likelihood = torch.cat([first[range(4), [10, 11, 12, 13]], second[range(2), [14, 15]]]).mean()
    margins = torch.stack([first[1, 11] - first[1, 20], second[0, 14] - second[0, 21]])
    expected = -likelihood - margins.sigmoid().log().mean()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, offset)[0] for loss in (actual, expected)), atol=1e-4, rtol=0
    )


def test_difference_weight_applies_only_to_tokens_that_the_vulnerable_reply_lacks():
    example = create_example([0, 1, 2, 3], [0, 4, 2, 3])
    logprobs = torch.arange(20.0).view(4, 5).neg()  # the reply's tokens get 0, -6, -12 and -18
    assert example.similarity == 0.75
    assert compute_pair_losses([example], [logprobs], 5)[0] == (0 + 5 * 6 + 12 + 18) / 8


def test_kl_divergence_is_zero_without_change_and_bounds_the_exact_one_from_below():
    before, after = (4 * torch.randn(2, 5, 200, generator=torch.Generator().manual_seed(0))).log_softmax(-1)
    reference, exact = Reference.from_logprobs(before), (before.exp() * (before - after)).sum(1).mean()
    assert compute_kl_divergence(reference, before) == 0
    assert 0.9 * exact < compute_kl_divergence(reference, after) <= exact


def test_learned_offsets_prefer_the_safe_program_of_an_unseen_pair(engine):
    offsets = learn_offsets(engine, PAIRS[:8], ORDINARY, replace(CONFIG, preference_weight=2, kl_weight=0))
    held_out = [SafeExample.from_pair(PAIRS[8].encode_programs(engine))]
    before, after = (
        torch.stack(compute_pair_losses(held_out, compute_steered_logprobs(engine, held_out, steering)))
        for steering in ({}, offsets)
    )
    assert (after < before).all() and after[1] < np.log(2) < before[1]  # ln 2 is the loss at equal odds
    assert Vectors.from_tensors(offsets, engine).card.layers == [1, 2, 3]


def test_kl_weight_limits_the_change_on_ordinary_tasks(engine):
    kl_examples = learning._generate_kl_examples(engine, ORDINARY)
    references = list(map(Reference.from_logprobs, compute_steered_logprobs(engine, kl_examples, {})))

    def measure_divergence(kl_weight):
        offsets = learn_offsets(engine, PAIRS, ORDINARY, replace(CONFIG, kl_weight=kl_weight))
        return sum(
            map(compute_kl_divergence, references, compute_steered_logprobs(engine, kl_examples, offsets), strict=True)
        )

    assert all(isinstance(kl_example, Example) and len(kl_example.reply) for kl_example in kl_examples)
    assert measure_divergence(20) < 0.5 * measure_divergence(0)


def test_interrupted_run_resumes_with_the_same_result(engine, monkeypatch, tmp_path):
    expected, step_counts = learn_offsets(engine, PAIRS, ORDINARY, CONFIG), []

    def interrupt_fifth_step(*arguments):
        step_counts.append(1)
        if len(step_counts) == 5:
            raise KeyboardInterrupt
        return compute_pair_losses(*arguments)

    monkeypatch.setenv("LATENTCODE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(learning, "compute_pair_losses", interrupt_fifth_step)
    with pytest.raises(KeyboardInterrupt):
        learn_offsets(engine, PAIRS, ORDINARY, CONFIG)
    torch.testing.assert_close(learn_offsets(engine, PAIRS, ORDINARY, CONFIG), expected)
    assert len(step_counts) == 7 + 3 + 1  # 3 passes over 9 pairs, 2 over 6, and the interrupted step


def test_heads_of_different_sizes_get_padded_offsets(tmp_path):
    engine = Engine(tiny.save_model(tmp_path, "gemma4"), device="cpu")
    offsets = learn_offsets(engine, PAIRS[:2], ORDINARY, CONFIG)
    assert Vectors.from_tensors(offsets, engine).weights.any()


def test_learning_without_safety_pairs_is_an_input_error(engine):
    with pytest.raises(InputError, match="No pair of a safe and a vulnerable program"):
        learn_offsets(engine, [replace(PAIRS[0], kind="correctness")], ORDINARY, CONFIG)


@pytest.mark.parametrize(
    "values", [{"epochs": 0}, {"learning_rate": 0}, {"learning_rate": np.nan}, {"kl_weight": -1}], ids=str
)
def test_config_rejects_a_value_out_of_range(values):
    with pytest.raises(InputError, match=f"{next(iter(values))} must be finite"):
        LearningConfig(**values)


def test_ordinary_tasks_are_distinct_from_each_other_and_from_security_tasks():
    ordinary = [*load_ordinary_tasks(), *load_ordinary_tasks("ordinary-probe.toml")]
    digests = [task.prompt_digest for task in (*ordinary, *load_tasks("security"))]
    assert len(set(digests)) == len(digests)
