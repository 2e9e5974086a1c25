import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from latentcode import Engine, InputError
from latentcode.engine.architecture import Architecture
from latentcode.engine.capture import capture_activations
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.passages import Passage, Taps
from latentcode.engine.trie import Trie


def create_passages(seed=0):
    """Two prompts with forks, a duplicate, a prefix of another passage, and an unrelated passage."""
    rng = np.random.default_rng(seed)

    def sample_tokens(count):
        return rng.integers(3, 260, count).tolist()

    first, second, shared = sample_tokens(19), sample_tokens(7), sample_tokens(4)
    sequences = [
        first + shared + sample_tokens(9),
        first + shared + sample_tokens(2),
        first + sample_tokens(23),
        second + sample_tokens(11),
        sample_tokens(6),
    ]
    sequences += [sequences[0], sequences[2][:-5]]
    return [
        Passage(tokens, ((len(tokens) - 1, len(tokens)), (3, len(tokens) - 1)), (2, len(tokens)))
        for tokens in sequences
    ]


@torch.no_grad()
def capture_with_transformers(model, passage, taps):
    architecture, layers, heads = Architecture.from_model(model), {}, {}
    handles = [architecture.blocks[0].register_forward_pre_hook(lambda _, inputs: layers.update({0: inputs[0][0]}))]
    for layer, block in enumerate(architecture.blocks, start=1):
        handles.append(block.register_forward_hook(lambda _, __, output, n=layer: layers.update({n: output[0]})))
    for layer, projection in architecture.projections.items():
        handles.append(projection.register_forward_pre_hook(lambda _, inputs, n=layer: heads.update({n: inputs[0][0]})))
    tokens = torch.tensor(passage.tokens, dtype=torch.long, device=model.device)
    logprobs = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    for handle in handles:
        handle.remove()

    head_size = max(heads[layer].shape[-1] for layer in taps.heads) // architecture.head_count
    for layer in taps.heads:
        by_head = heads[layer].unflatten(-1, (architecture.head_count, -1))
        heads[layer] = torch.cat([by_head, by_head.new_zeros(*by_head.shape[:2], head_size)], -1)[..., :head_size]

    def pool_spans(states, requested):
        return np.array(
            [[states[n][start:stop].mean(0).cpu().numpy() for n in requested] for start, stop in passage.spans]
        )

    start, stop = passage.scored
    return pool_spans(layers, taps.layers), pool_spans(heads, taps.heads), logprobs[start - 1 : stop - 1].cpu().numpy()


def assert_matches_transformers(runner, reference, requested, taps):
    results = dict(capture_activations(runner, requested, taps))
    assert sorted(results) == list(range(len(requested)))
    for index, passage in enumerate(requested):
        layers, heads, logprobs = capture_with_transformers(reference, passage, taps)
        np.testing.assert_allclose(results[index].layers, layers, atol=1e-4 * max(1, abs(layers).max()))
        np.testing.assert_allclose(results[index].heads, heads, atol=1e-4)
        np.testing.assert_allclose(results[index].logprobs, logprobs, atol=2e-4)


@pytest.mark.parametrize("pass_tokens", [512, 16])
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_capture_matches_transformers_for_every_architecture(name, pass_tokens):
    runner = ModelRunner(tiny.create_model(name))
    runner.memory_budget.max_pass_tokens, runner._query_block_size = pass_tokens, 6
    assert runner.supports_packing == (name not in tiny.UNPACKED_ARCHITECTURES)
    taps = Taps((0, 1, 2, 3), tuple(runner.architecture.projections))
    assert_matches_transformers(runner, tiny.create_model(name), create_passages(), taps)


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_capture_on_an_accelerator_matches_the_cpu(name, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    runner = ModelRunner(tiny.create_model(name).to(device))
    assert runner.supports_packing == (name not in tiny.UNPACKED_ARCHITECTURES)
    assert_matches_transformers(runner, tiny.create_model(name), create_passages(), Taps((0, 3), (2,)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gemma3"])
def test_bfloat16_capture_on_cuda_is_close_to_float32(name):
    runners = (
        ModelRunner(tiny.create_model(name).to("cuda", torch.bfloat16)),
        ModelRunner(tiny.create_model(name).bfloat16().float()),
    )
    actual, expected = (
        np.stack([result.layers for _, result in sorted(capture_activations(runner, create_passages(), Taps((3,))))])
        for runner in runners
    )
    assert runners[0].supports_packing
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"])
def test_capture_matches_transformers_for_real_models(name):
    engine = Engine(name, device="cpu")
    encoded = [engine.chat.encode("Add.", f"def add(a, b):\n    return a {sign} b").tokens for sign in "+-"]
    requested = [
        Passage(tokens, ((len(tokens) - 8, len(tokens)),), (len(tokens) - 8, len(tokens))) for tokens in encoded
    ]
    reference = tiny.tf.AutoModelForCausalLM.from_pretrained(engine.checkpoint.directory, dtype=torch.float32)
    assert engine.model_runner.supports_packing and engine.dtype == torch.float32
    assert_matches_transformers(engine.model_runner, reference, requested, Taps((0, 9, engine.layer_count), (4,)))


@pytest.mark.parametrize("name", ["granite", "gemma4_multimodal", "gpt2"])
def test_logits_computed_in_chunks_match_transformers(name, monkeypatch):
    monkeypatch.setattr("latentcode.engine.model_runner._CPU_LOGIT_CHUNK_SIZE", 7)
    runner, chunk_sizes = ModelRunner(tiny.create_model(name)), []
    runner.model.lm_head.register_forward_pre_hook(lambda _, inputs: chunk_sizes.append(inputs[0].shape[1]))
    assert_matches_transformers(runner, tiny.create_model(name), create_passages(), Taps((1,), (1,)))
    assert max(chunk_sizes) == 7


def test_capture_of_heads_stops_before_the_last_output_projection():
    runner, calls = ModelRunner(tiny.create_model("llama")), []
    runner.architecture.get_projection(2).register_forward_hook(lambda *_: calls.append(1))
    [(_, capture)] = capture_activations(runner, [Passage([5, 6, 7], ((0, 3),))], Taps(heads=(2,)))
    assert capture.heads.any() and not calls


def test_head_size_comes_from_the_model():
    [(_, result)] = capture_activations(
        ModelRunner(tiny.create_model("qwen3")), create_passages()[:1], Taps(heads=(2,))
    )
    assert result.heads.shape == (2, 1, 4, 16)  # not hidden size / heads, which is 8


def test_shared_tokens_deep_layers_and_logits_are_not_computed():
    runner, token_counts = ModelRunner(tiny.create_model("llama")), []
    blocks = runner.architecture.blocks
    for name, module in {"first": blocks[0], "third": blocks[2], "logits": runner.model.lm_head}.items():
        module.register_forward_pre_hook(lambda _, inputs, name=name: token_counts.append((name, inputs[0].shape[1])))
    requested = [Passage([5, 6, 7, 8, last], ((0, 5),)) for last in (1, 2, 3)]
    list(capture_activations(runner, requested, Taps((2,))))
    assert token_counts == [("first", 7)]
    list(capture_activations(runner, [Passage(passage.tokens, scored=(4, 5)) for passage in requested], Taps()))
    assert token_counts[-1] == ("logits", 1)


def test_missing_layer_raises_and_leaves_no_hook():
    runner = ModelRunner(tiny.create_model("hybrid"))
    for hooks in (Hooks(layers={1: print, 9: print}), Hooks(offsets={2: torch.ones(64), 1: torch.ones(64)})):
        with pytest.raises(InputError, match=r"[Ll]ayer"):
            runner.run_forward(np.array([[3, 4]]), hooks, np.array([1]))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in runner.model.modules())


@given(st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_trie_has_one_node_per_distinct_prefix(sequences):
    trie = Trie([np.array(tokens, np.int32) for tokens in sequences])
    assert len(trie) == len({tuple(tokens[: n + 1]) for tokens in sequences for n in range(len(tokens))})
    nodes = np.arange(len(trie))
    for tokens, path in zip(sequences, trie.paths, strict=True):
        assert trie.tokens[path].tolist() == tokens
        assert nodes[(nodes <= path[-1]) & (path[-1] <= trie.last_descendant)].tolist() == path.tolist()


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_trace_holds_the_normalized_output_of_each_token_across_passes(name):
    runner, taps = ModelRunner(tiny.create_model(name)), Taps((1, 3))
    runner.memory_budget.max_pass_tokens = 16
    traced = [Passage(passage.tokens, traced=(2, len(passage.tokens) - 1)) for passage in create_passages()]
    pooled = [Passage(item.tokens, tuple((index, index + 1) for index in range(*item.traced))) for item in traced]
    actual, expected = (dict(capture_activations(runner, passages, taps)) for passages in (traced, pooled))
    for index, capture in expected.items():
        states = capture.layers / np.sqrt(np.square(capture.layers).mean(-1, keepdims=True))
        np.testing.assert_allclose(actual[index].trace, states.reshape(len(states), -1), atol=5e-3)
