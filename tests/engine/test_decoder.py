from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from latentcode.engine.capture import capture_activations
from latentcode.engine.decoder import Decoder
from latentcode.engine.model_runner import ModelRunner
from latentcode.engine.ngram_proposer import propose_draft_tokens
from latentcode.engine.passages import Passage, Taps, create_last_token_passage
from latentcode.engine.requests import DecodeRequest
from latentcode.engine.sampling import sample_tokens

PROMPTS = [(5, 6, 7, 8, 9, 10, 11), (5, 6, 40), tuple(range(20, 45))]


def generate_tokens(runner, requests, batch_size=64, eos_token_ids=()):
    sequences = dict(Decoder(runner, eos_token_ids, batch_size).run_requests(requests))
    return [sequences[index].tokens for index in range(len(requests))]


@torch.no_grad()
def generate_without_cache(model, prompt, token_count):
    """Greedy decoding by full forward passes: `generate` truncates its cache to an unused `sliding_window`."""
    tokens = list(prompt)
    for _ in range(token_count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def record_pass_sizes(runner):
    counts = []
    runner.architecture.blocks[0].register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
    return counts


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_greedy_output_matches_transformers(name):
    reference, runner = tiny.create_model(name), ModelRunner(tiny.create_model(name))
    runner.memory_budget.max_pass_tokens = 16
    requests = [DecodeRequest(prompt, 6 + 3 * index) for index, prompt in enumerate(PROMPTS)]
    for request, tokens in zip(requests, generate_tokens(runner, requests, batch_size=2), strict=True):
        assert tokens == generate_without_cache(reference, request.prompt, request.max_tokens)


def test_longrope_trace_has_one_state_per_token_when_the_cache_is_recomputed():
    runner = ModelRunner(tiny.create_model("phi3_longrope"))
    sequences = dict(
        Decoder(runner, ()).run_requests([DecodeRequest(prompt, 7, trace_layers=(3,)) for prompt in PROMPTS])
    )
    for sequence in sequences.values():
        tokens = (*sequence.request.prompt, *sequence.tokens)
        prefixes = [
            create_last_token_passage(tokens[:stop]) for stop in range(len(sequence.request.prompt) + 1, len(tokens))
        ]
        expected = [result.layers[0] for _, result in sorted(capture_activations(runner, prefixes, Taps((3,))))]
        np.testing.assert_allclose(sequence.trace, expected, atol=1e-4)


def test_longrope_cache_of_a_short_turn_is_not_reused_past_the_original_length():
    runner = ModelRunner(tiny.create_model("phi3_longrope"))
    [(_, first)] = Decoder(runner, ()).run_requests([DecodeRequest(PROMPTS[0], 2, keep_kv_cache=True)])
    prompt = (*PROMPTS[0], *first.tokens, 50, 51, 52)
    expected = generate_without_cache(tiny.create_model("phi3_longrope"), prompt, 8)
    assert generate_tokens(runner, [DecodeRequest(prompt, 8, cached_prefix=first.cached_prefix)]) == [expected]


def test_padded_steering_offset_applies_to_a_layer_with_smaller_heads():
    offset = torch.linspace(-4, 4, 32)
    padded = torch.cat([offset.view(4, 8), torch.zeros(4, 8)], 1).flatten()
    reference = tiny.create_model("gemma4")
    unsteered = generate_without_cache(reference, PROMPTS[0], 8)
    projection = reference.model.layers[1].self_attn.o_proj
    projection.bias = torch.nn.Parameter(projection.weight @ offset)
    [tokens] = generate_tokens(
        ModelRunner(tiny.create_model("gemma4")), [DecodeRequest(PROMPTS[0], 8, steering={2: padded})]
    )
    assert tokens == generate_without_cache(reference, PROMPTS[0], 8) != unsteered


@pytest.mark.parametrize("name", ["mistral", "hybrid"])
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(name):
    runner = ModelRunner(tiny.create_model(name))
    requests = [DecodeRequest(prompt, 4 + seed, 0.4, 0.9, seed) for prompt in PROMPTS for seed in range(7)]
    together = generate_tokens(runner, requests)
    assert together == generate_tokens(runner, requests, batch_size=1)
    assert together == generate_tokens(runner, requests[::-1], batch_size=11)[::-1]
    assert len({tuple(tokens[:4]) for tokens in together[:7]}) > 1


def test_kv_cache_grows_for_long_outputs():
    runner, prompt = ModelRunner(tiny.create_model("llama")), torch.tensor([PROMPTS[0]])
    expected = tiny.create_model("llama").generate(prompt, max_new_tokens=150, do_sample=False, eos_token_id=None)
    assert generate_tokens(runner, [DecodeRequest(PROMPTS[0], 150)]) == [expected[0, 7:].tolist()]


def test_identical_sequences_share_their_prefill_and_decode_steps():
    runner = ModelRunner(tiny.create_model("llama"))
    counts = record_pass_sizes(runner)
    generate_tokens(runner, [DecodeRequest(PROMPTS[2], 3, seed=seed) for seed in range(6)], batch_size=4)
    assert counts == [25, 1, 1, 1, 1]


def test_steering_affects_only_its_sequence():
    runner, steering = ModelRunner(tiny.create_model("llama")), {2: torch.linspace(-4, 4, 32)}
    plain, steered = DecodeRequest(PROMPTS[0], 8), DecodeRequest(PROMPTS[0], 8, steering=steering)
    biased = tiny.create_model("llama")
    projection = biased.model.layers[1].self_attn.o_proj
    projection.bias = torch.nn.Parameter(projection.weight @ steering[2])
    expected = biased.generate(torch.tensor([PROMPTS[0]]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    [alone] = generate_tokens(runner, [plain])
    zero = replace(plain, steering={2: torch.zeros(32)})
    assert generate_tokens(runner, [steered, plain, zero]) == [expected[0, 7:].tolist(), alone, alone]
    assert alone != expected[0, 7:].tolist()


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_cached_prefix_is_not_prefilled_again(name):
    runner = ModelRunner(tiny.create_model(name))
    [(_, first)] = Decoder(runner, ()).run_requests(
        [DecodeRequest(PROMPTS[2], 5, keep_kv_cache=True, prompt_layers=(0, 3))]
    )
    [(_, captured)] = capture_activations(runner, [Passage(PROMPTS[2], ((24, 25),))], Taps((0, 3)))
    np.testing.assert_allclose(first.prompt_activations, captured.layers[0], atol=1e-4)

    second = DecodeRequest((*PROMPTS[2], *first.tokens, 50, 51), 5)
    fresh, counts = generate_tokens(runner, [second]), record_pass_sizes(runner)
    assert generate_tokens(runner, [replace(second, cached_prefix=first.cached_prefix)]) == fresh
    assert counts[0] == 3


def test_cancelled_sequence_frees_its_slot_for_a_waiting_one():
    runner = ModelRunner(tiny.create_model("llama"))
    [expected] = generate_tokens(runner, [DecodeRequest(PROMPTS[1], 6)])
    decoder = Decoder(runner, (), batch_size=1)
    running, waiting = (
        decoder.submit_request(DecodeRequest(PROMPTS[0], 10**3)),
        decoder.submit_request(DecodeRequest(PROMPTS[1], 6)),
    )
    assert [decoder.run_step(), decoder.run_step()] == [[running], [running]] and len(running.tokens) == 2
    decoder.cancel_sequence(running)
    while decoder.is_busy:
        decoder.run_step()
    assert (running.finish_reason, len(running.tokens), waiting.finish_reason, waiting.tokens) == (
        "cancelled",
        2,
        "length",
        expected,
    )


def test_sequence_ends_at_its_stop_condition_or_an_eos_token():
    runner = ModelRunner(tiny.create_model("llama"))
    [expected] = generate_tokens(runner, [DecodeRequest(PROMPTS[1], 6)])
    assert generate_tokens(runner, [DecodeRequest(PROMPTS[1], 6, should_stop=lambda tokens: len(tokens) == 2)]) == [
        expected[:2]
    ]
    assert generate_tokens(runner, [DecodeRequest(PROMPTS[1], 6)], eos_token_ids=[expected[0]]) == [[]]


def test_sampled_tokens_follow_temperature_and_top_p():
    logits = torch.full((1000,), -30.0)
    logits[[3, 999, 300, 600]] = 2 * torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    frequencies = np.bincount(sample_tokens(logits, 2.0, 0.9, [np.random.default_rng(0)] * 6000), minlength=1000) / 6000
    np.testing.assert_allclose(frequencies[[3, 999, 300]], np.array([0.5, 0.3, 0.15]) / 0.95, atol=0.02)
    assert np.count_nonzero(frequencies) == 3


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_draft_tokens_change_only_the_forward_pass_count(name, monkeypatch):
    runner, steering = ModelRunner(tiny.create_model(name)), {2: torch.linspace(-4, 4, 32)}
    requests = [
        DecodeRequest(
            prompt,
            9 + seed,
            0.3,
            0.9,
            seed,
            steering=steering if seed % 2 else None,
            trace_layers=(2,),
            keep_kv_cache=True,
        )
        for prompt in PROMPTS
        for seed in range(7)
    ]
    passes = record_pass_sizes(runner)
    plain, plain_passes = dict(Decoder(runner, (), speculative=False).run_requests(requests)), len(passes)
    expected_tokens, rng = (
        [(*sequence.request.prompt, *sequence.tokens) for sequence in plain.values()],
        np.random.default_rng(0),
    )

    def propose_noisy_draft(tokens, max_count, sequences):
        following = next(candidate for candidate in expected_tokens if candidate[: len(tokens)] == tokens)[
            len(tokens) :
        ]
        return [token if rng.random() < 0.8 else 3 for token in following[: min(max_count, rng.integers(6))]]

    monkeypatch.setattr("latentcode.engine.decoder.propose_draft_tokens", propose_noisy_draft)
    for index, sequence in Decoder(runner, ()).run_requests(requests):
        assert sequence.tokens == plain[index].tokens
        np.testing.assert_allclose(sequence.trace, plain[index].trace, atol=1e-4)
        torch.testing.assert_close(
            sequence.cached_prefix.kv_cache.state, plain[index].cached_prefix.kv_cache.state, atol=1e-4, rtol=0
        )
    assert len(passes) < 2 * plain_passes


def test_draft_is_longer_for_a_longer_match_or_a_smaller_batch():
    copied = (*range(100), 200, *range(70))
    assert propose_draft_tokens(copied, 99, batch_size=1) == list(range(70, 80)) and propose_draft_tokens(
        copied, 2, batch_size=1
    ) == [70, 71]
    assert propose_draft_tokens(copied, 99, batch_size=64) == [70, 71, 72]
    assert [propose_draft_tokens((1, 2, 3, 4, 1), 9, sequences) for sequences in (1, 8)] == [[2, 3], []]
    assert propose_draft_tokens((1, 2, 3), 9, 1) == propose_draft_tokens((1,), 9, 1) == []


def test_chunked_prefill_interleaves_with_decoding_until_cancelled():
    runner = ModelRunner(tiny.create_model("llama"))
    runner.memory_budget.max_pass_tokens, counts = 16, record_pass_sizes(runner)
    decoder = Decoder(runner, (), speculative=False)
    short, long = (
        decoder.submit_request(DecodeRequest(PROMPTS[0], 5)),
        decoder.submit_request(DecodeRequest((9,) * 400, 2)),
    )
    assert [decoder.run_step() for _ in range(3)] == [[short]] * 3
    decoder.cancel_sequence(long)
    list(decoder.run_requests([]))
    assert counts == [7, 16, 1, 16, 1, 16, 1, 1] and not long.tokens
