"""The GPU path. On a CPU, a plain loop replaces the attention kernel, and static steps run without a graph."""

import numpy as np
import pytest
import tiny
import torch
from torch.nn.functional import scaled_dot_product_attention

from latentcode.engine import varlen_attention
from latentcode.engine.batch_sampling import sample_on_device
from latentcode.engine.capture import capture_activations
from latentcode.engine.decoder import Decoder
from latentcode.engine.fused_norm import fuse_rms_norms
from latentcode.engine.kv_cache import BatchedKVCacheManager
from latentcode.engine.kv_pool import PooledKVCacheManager, supports_static_decoding
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.passages import Passage, Taps
from latentcode.engine.requests import DecodeRequest, DecodeSequence

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
ARCHITECTURES = ["llama", "qwen3", "mistral", "gemma3", "granite", "gpt2"]
PROMPTS = [(5, 6, 7, 8, 9, 10, 11), (5, 6, 40), tuple(range(20, 45))]


def run_reference_kernel(query, key, value, batch, scale, window):
    outputs, offsets = [], batch.query_offsets.tolist()
    assert {part.dtype for part in batch[:3]} == {torch.int32} and len(batch.key_starts) == len(offsets)
    for index, length in enumerate(batch.key_lengths.tolist()):
        queries, start = query[offsets[index] : offsets[index + 1]], int(batch.key_starts[index])
        assert len(queries) <= batch.max_query_length and length <= batch.max_key_length
        distances = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        inputs = (
            part.transpose(0, 1) for part in (queries, key[start : start + length], value[start : start + length])
        )
        mask = (distances >= 0) & (distances < (window or length))
        outputs.append(scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def create_runners(monkeypatch):
    """Return a function that gives a runner on the GPU path and one on the plain path, with equal weights."""

    def create_pair(name, device="cpu", kernel=run_reference_kernel):
        # float16 is precise enough for tiny models, whose large weights amplify rounding.
        models = [tiny.create_model(name).to(device, torch.float16 if device == "cuda" else None) for _ in range(2)]
        with monkeypatch.context() as patch:
            patch.setattr(varlen_attention, "is_kernel_available", lambda *_: False)
            plain = ModelRunner(models[0])
        if device == "cpu":
            monkeypatch.setattr(varlen_attention, "run_kernel", kernel)
        with monkeypatch.context() as patch:
            patch.setattr(varlen_attention, "is_kernel_available", lambda *_: True)
            return ModelRunner(models[1]), plain

    return create_pair


def assert_close(actual, expected, device="cpu"):
    actual, expected = (torch.as_tensor(values).float().cpu() for values in (actual, expected))
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < (0.03 if device == "cuda" else 1e-4)


def create_forked_passages():
    rng, sequences = np.random.default_rng(0), [[3]]
    for _ in range(14):
        parent = sequences[rng.integers(len(sequences))]
        sequences.append(parent[: rng.integers(len(parent) + 1)] + rng.integers(3, 260, rng.integers(2, 20)).tolist())
    return [
        Passage(tokens, ((0, len(tokens)), (len(tokens) - 1, len(tokens))), (1, len(tokens)))
        for tokens in sequences[1:]
    ]


def capture_rows(runner):
    captures = sorted(capture_activations(runner, create_forked_passages(), Taps((1, 3), (2,))))
    return [np.concatenate([values.ravel() for values in vars(capture).values()]) for _, capture in captures]


def decode_requests(runner, requests, batch_size=64, **options):
    return [sequence for _, sequence in sorted(Decoder(runner, (), batch_size, **options).run_requests(requests))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("pass_tokens", "max_keys"), [(512, 2**16), (17, 2**16), (512, 30)])
@pytest.mark.parametrize("name", [*ARCHITECTURES, "gemma4"])
def test_varlen_capture_matches_masked_attention(name, pass_tokens, max_keys, device, create_runners, monkeypatch):
    fused, plain = create_runners(name, device)
    assert fused.uses_fused_kernels and not plain.uses_fused_kernels
    fused.memory_budget.max_pass_tokens = pass_tokens
    monkeypatch.setattr(varlen_attention, "_MAX_GATHERED_KEYS", max_keys)
    for actual, expected in zip(capture_rows(fused), capture_rows(plain), strict=True):
        assert_close(actual, expected, device)


def test_capture_makes_one_kernel_call_per_layer(create_runners):
    calls = []
    fused, _ = create_runners("llama", kernel=lambda *inputs: calls.append(1) or run_reference_kernel(*inputs))
    calls.clear()
    capture_rows(fused)
    assert len(calls) == 3


def test_captures_are_yielded_after_the_next_pass_is_launched():
    runner, events = ModelRunner(tiny.create_model("llama")), []
    runner.memory_budget.max_pass_tokens = 16
    runner.architecture.blocks[0].register_forward_pre_hook(lambda *_: events.append("pass"))
    passages = [Passage([token] * 16, ((0, 16),)) for token in (3, 4, 5)]
    events.extend(index for index, _ in capture_activations(runner, passages, Taps((1,))))
    assert events == ["pass", "pass", 0, "pass", 1, 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.inference_mode()
def test_static_steps_match_plain_steps_as_slots_fork_grow_and_leave(name, device, create_runners, monkeypatch):
    monkeypatch.setattr("latentcode.engine.kv_cache._GROWTH_TOKENS", 2)
    monkeypatch.setattr("latentcode.engine.kv_pool._INITIAL_SLOT_TOKENS", 1)
    monkeypatch.setattr("latentcode.engine.kv_pool._MIN_STEP_LENGTH", 4)
    (fused, plain), rng = create_runners(name, device), np.random.default_rng(0)
    managers, slot_count = (PooledKVCacheManager(fused, 16), BatchedKVCacheManager(plain, 16)), 0
    for step in range(14):
        prompt, slot = rng.integers(3, 260, rng.integers(1, 12), np.int32), rng.integers(max(1, slot_count))
        slot_count += -1 if step % 4 == 3 else 1
        tokens = [rng.integers(3, 260, rng.integers(1, 4)).tolist() for _ in range(slot_count)]
        offsets = {2: torch.randn(sum(map(len, tokens)), 32, device=device)} if step % 2 else {}
        results = []
        for manager in managers:
            if step % 4 == 3:
                manager.remove_slot(slot)
            else:
                manager.append_slot(
                    manager.get_state(slot) if step % 2 else manager.prefill_prompt(prompt, None, Hooks())[0].state
                )
            states = []
            logits = manager.run_decode_step(tokens, Hooks({2: states.append}, offsets=offsets))
            results.append(torch.cat([logits, *states], 1))
            if len(tokens[0]) > 1:
                manager.accept_draft_token(0)
        assert_close(*results, device)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_static_decoding_gives_the_plain_samples_and_a_reusable_cache(name, create_runners):
    (fused, plain), steering = create_runners(name), {2: torch.linspace(-4, 4, 32)}
    requests = [
        DecodeRequest(prompt, 5 + seed, 0.4, 0.9, seed, steering=steering if seed % 2 else None, keep_kv_cache=True)
        for prompt in PROMPTS
        for seed in (0, 2, 4, 1)
    ]
    actual, expected = (decode_requests(runner, requests, 5) for runner in (fused, plain))
    assert fused.supports_static_decoding and [seq.tokens for seq in actual] == [seq.tokens for seq in expected]
    prompt = (*PROMPTS[0], *actual[0].tokens, 50)
    [continued] = decode_requests(fused, [DecodeRequest(prompt, 5, cached_prefix=actual[0].cached_prefix)])
    assert continued.tokens == decode_requests(plain, [DecodeRequest(prompt, 5)])[0].tokens


@pytest.mark.parametrize("device", DEVICES)
def test_short_prompts_are_prefilled_in_one_pass(device, create_runners):
    (fused, plain), pass_sizes = create_runners("mistral", device), []
    steering = {2: torch.linspace(-4, 4, 32, device=device)}
    prompts = [*PROMPTS, PROMPTS[0][:4], PROMPTS[1]]
    requests = [
        DecodeRequest(prompt, 2, steering=steering, prompt_layers=(1, 3), trace_layers=(3,)) for prompt in prompts
    ]
    assert supports_static_decoding(fused)
    fused.architecture.blocks[0].register_forward_pre_hook(lambda _, inputs: pass_sizes.append(inputs[0].shape[1]))
    for actual, expected in zip(decode_requests(fused, requests), decode_requests(plain, requests), strict=True):
        assert_close(actual.prompt_activations, expected.prompt_activations, device)
        assert_close(actual.trace[0], expected.trace[0], device)
    assert pass_sizes[0] == 7 + 1 + 25 and set(pass_sizes[1:]) == {8}


def test_steps_of_similar_sizes_share_one_graph(create_runners):
    decoder = Decoder(create_runners("llama")[0], (), speculative=False)
    list(decoder.run_requests([DecodeRequest(prompt, 2 + len(prompt)) for prompt in PROMPTS]))
    assert len(decoder._kv._steps) == 1


@requires_cuda
@pytest.mark.parametrize("name", [*ARCHITECTURES, "qwen2_moe", "gemma4"])
def test_decoder_on_cuda_follows_the_plain_greedy_output(name, create_runners):
    fused, plain = create_runners(name, "cuda")
    requests = [DecodeRequest(prompt, 3) for prompt in PROMPTS]
    actual, expected = ([seq.tokens for seq in decode_requests(runner, requests)] for runner in (fused, plain))
    assert fused.supports_static_decoding or name not in ARCHITECTURES
    assert np.equal(actual, expected).mean() > 0.6  # a numerical tie may divert one sequence


def test_wrong_attention_kernel_is_not_used(create_runners, caplog):
    def ignore_window(*inputs):
        return run_reference_kernel(*inputs[:-1], None)

    fused, plain = create_runners("mistral", kernel=ignore_window)
    assert not fused.uses_fused_kernels and "without fused attention" in caplog.text
    assert_close(capture_rows(fused)[0], capture_rows(plain)[0])


def test_kernel_that_misreads_the_pool_is_not_used_for_decoding(create_runners, caplog):
    def drop_first_key(query, key, value, batch, scale, window):
        if batch.max_query_length == 1:
            batch = batch._replace(key_starts=batch.key_starts + 1, key_lengths=(batch.key_lengths - 1).clamp(min=1))
        return run_reference_kernel(query, key, value, batch, scale, window)

    runners, requests = create_runners("llama", kernel=drop_first_key), [DecodeRequest(PROMPTS[0], 6)]
    [actual], [expected] = (decode_requests(runner, requests) for runner in runners)
    assert runners[0].uses_fused_kernels and "without CUDA graphs" in caplog.text and actual.tokens == expected.tokens


def test_layers_with_different_head_sizes_decode_without_a_pool(create_runners):
    runners = create_runners("gemma4")
    [actual], [expected] = (decode_requests(runner, [DecodeRequest(PROMPTS[0], 6)]) for runner in runners)
    assert runners[0].supports_static_decoding is False and actual.tokens == expected.tokens


@pytest.mark.parametrize(("name", "fused_count"), [("llama", 7), ("qwen3", 13), ("gemma3", 0), ("gpt2", 0)])
@torch.no_grad()
def test_only_equivalent_norms_are_fused(name, fused_count):
    model, tokens = tiny.create_model(name), torch.tensor([PROMPTS[0]])
    for parameter in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        parameter.uniform_(0.5, 2)
    expected = model(tokens).logits
    fuse_rms_norms(model)
    assert sum("forward" in vars(module) for module in model.modules()) == fused_count
    assert_close(model(tokens).logits, expected)


def create_branch(temperature, top_p, seeds):
    return [DecodeSequence(DecodeRequest((1,), 1, temperature, top_p), np.random.default_rng(seed)) for seed in seeds]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("top_p", "nucleus_size"), [(1.0, 4), (0.9, 3), (0.55, 2), (1e-50, 1)])
def test_device_samples_follow_temperature_and_top_p(top_p, nucleus_size, device):
    logits, tokens, probabilities = torch.full((2, 600), -90.0), [3, 599, 300, 256], np.array([0.5, 0.3, 0.15, 0.05])
    logits[1, tokens] = 2 * torch.tensor(probabilities).log().float()
    [sampled] = sample_on_device(logits.to(device), [1], [create_branch(2.0, top_p, range(2000))])
    frequencies, expected = np.bincount(sampled, minlength=600) / 2000, probabilities[:nucleus_size]
    np.testing.assert_allclose(frequencies[tokens[:nucleus_size]], expected / expected.sum(), atol=0.035)
    assert np.count_nonzero(frequencies) == nucleus_size


@pytest.mark.parametrize("device", DEVICES)
def test_device_sample_does_not_depend_on_its_batch(device):
    logits = torch.randn(3, 600, generator=torch.Generator().manual_seed(0)).to(device)
    parameters = [(0.0, 0.9), (0.8, 0.3), (1.5, 1.0)]
    together = sample_on_device(logits, [0, 1, 2], [create_branch(*pair, range(9)) for pair in parameters])
    alone = [sample_on_device(logits, [row], [create_branch(*parameters[row], range(9))])[0] for row in range(3)]
    assert together == alone and together[0] == [int(logits[0].argmax())] * 9 and len(set(together[2])) > 5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_device_sampling_rejects_logits_that_are_not_finite(value, device):
    with pytest.raises(FloatingPointError):
        sample_on_device(torch.tensor([[0.0, value, 1.0]], device=device), [0], [create_branch(1.0, 0.9, [0])])
