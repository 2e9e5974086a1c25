import pickle
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers as tf

from latentcode import Engine, InputError, Ranker
from latentcode.engine import devices, int8_kernel, int8_weights
from latentcode.engine.capture import capture_activations
from latentcode.engine.decoder import Decoder
from latentcode.engine.int8_kernel import quantize_activations, quantize_weights
from latentcode.engine.model_runner import Hooks
from latentcode.engine.passages import Passage, Taps
from latentcode.engine.requests import DecodeRequest
from latentcode.engine.trie import Trie
from latentcode.jobs.weight_cache import WeightCache

pytestmark = pytest.mark.skipif(not int8_kernel.is_int8_supported(), reason="torch has no int8 kernel here")
requires_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="the processor lacks AVX2")


def create_passages(prompt_length=70):
    """Forks of one prompt that end on both sides of an attention block's boundary, and an unrelated passage."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(3, 260, prompt_length).tolist()
    sequences = [prompt[:-index] + rng.integers(3, 260, count).tolist() for index, count in ((1, 1), (2, 67), (9, 30))]
    sequences.append(rng.integers(3, 260, 13).tolist())
    return [
        Passage(tokens, ((len(tokens) - 1, len(tokens)), (1, len(tokens))), (2, len(tokens))) for tokens in sequences
    ]


def capture_arrays(engine, passages, layers=(1, 2, 3)):
    captures = dict(capture_activations(engine.model_runner, passages, Taps(layers)))
    ordered = [captures[index] for index in range(len(passages))]
    return np.array([capture.layers for capture in ordered]), np.concatenate([capture.logprobs for capture in ordered])


def compute_relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def save_llama(directory, dtype=torch.bfloat16, **overrides):
    torch.manual_seed(0)
    config = tf.LlamaConfig(**tiny.BASE_CONFIG | overrides)
    tf.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(directory)
    tiny.create_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture
def int8_engine(tiny_model_directory):
    return Engine(tiny_model_directory, device="cpu", dtype="int8")


@requires_avx2
@pytest.mark.parametrize("create_kernel", [int8_kernel.create_matmul_kernel, int8_kernel.create_convolution_kernel])
def test_kernel_does_not_saturate_on_largest_activations(create_kernel):
    torch.manual_seed(0)
    weight = quantize_weights([torch.randn(50, 192), torch.randn(7, 192)])
    inputs = torch.cat([torch.full((1, 192), 255), torch.randint(1, 256, (20, 192))]).to(torch.uint8)
    actual = create_kernel(weight.values, torch.ones(57))(inputs)
    assert weight.values.abs().max() > 64
    assert torch.equal(actual, (inputs.float() - 128) @ weight.values.float().T)


def test_product_is_accurate_with_outlier_channels_and_zero_rows():
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 256), torch.randn(9, 256)
    inputs[:, 5], weight[:, 5] = 1000 * inputs[:, 5], weight[:, 5] / 1000
    inputs[1], inputs[2], weight[3], weight[:, 7] = 0, inputs[2] * 1e6, 0, 0
    quantized = quantize_weights([weight])
    values, scales = quantize_activations(inputs, quantized.column_norms)
    actual, expected = int8_kernel.create_kernel(*quantized[:2])(values) * scales, inputs @ weight.T
    assert ((actual - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_int8_capture_is_close_to_float32(name, tmp_path):
    directory, passages = tiny.save_model(tmp_path, name), create_passages()
    engines = [Engine(directory, device="cpu", dtype=dtype) for dtype in ("int8", "float32")]
    actual, expected = (capture_arrays(engine, passages) for engine in engines)
    assert engines[0].model_runner.supports_packing == engines[1].model_runner.supports_packing
    assert compute_relative_error(actual[0][:, 1], expected[0][:, 1]) < 0.08
    assert 0 < compute_relative_error(actual[1], expected[1]) < 0.03


@requires_avx2
@pytest.mark.parametrize("overrides", [{}, {"num_key_value_heads": 4}])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_int8_capture_does_not_depend_on_batch_or_pass_size(overrides, thread_count, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    directory = save_llama(tmp_path, hidden_size=256, intermediate_size=512, **overrides)
    engine, passages = Engine(directory, device="cpu", dtype="int8"), create_passages(250)
    states, logprobs = zip(*(capture_arrays(engine, [passage]) for passage in passages), strict=True)
    for engine.model_runner.memory_budget.max_pass_tokens in (512, 37):
        actual = capture_arrays(engine, passages)
        np.testing.assert_array_equal(actual[0][:, 0], np.concatenate(states)[:, 0])
        np.testing.assert_allclose(actual[1], np.concatenate(logprobs), atol=1e-5)


def test_first_token_is_not_quantized(engine, int8_engine):
    passages = [Passage([token, 9, 8], ((0, 1),)) for token in (5, 6)]
    np.testing.assert_allclose(capture_arrays(int8_engine, passages)[0], capture_arrays(engine, passages)[0], atol=1e-4)


def test_largest_logits_are_not_quantized(engine, int8_engine):
    states = torch.randn(5, tiny.BASE_CONFIG["hidden_size"], generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        heads = [source.model_runner.model.get_output_embeddings() for source in (engine, int8_engine)]
        expected, actual = (head(states) for head in heads)
    assert not torch.allclose(actual, expected, atol=1e-5)
    assert torch.allclose(actual.topk(3).values, expected.topk(3).values, atol=1e-5)


def test_int8_greedy_tokens_are_likely_in_float32(int8_engine):
    prompt = (0, 17, 33, 91)
    [(_, sequence)] = Decoder(int8_engine.model_runner, ()).run_requests([DecodeRequest(prompt, max_tokens=12)])
    tokens = np.array([[*prompt, *sequence.tokens]])
    runner = Engine(int8_engine.checkpoint.name, device="cpu").model_runner
    passage = Passage(tokens[0], scored=(len(prompt), tokens.size))
    [(_, capture)] = capture_activations(runner, [passage], Taps())
    assert len(sequence.tokens) == 12
    assert capture.logprobs.min() > -np.log(264) + 1


def test_shallow_capture_quantizes_only_needed_layers(tmp_path):
    engine = Engine(save_llama(tmp_path, num_hidden_layers=9), device="cpu", dtype="int8")
    capture_arrays(engine, [Passage([5, 6, 7], ((0, 3),))], layers=(5,))
    assert len(WeightCache()) == 5 * 4  # q/k/v, o, gate/up and down
    model = engine.model_runner.model
    assert all(parameter.ndim == 1 for parameter in model.parameters())
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16


def test_preload_quantizes_the_tapped_layers_and_the_lm_head(int8_engine):
    int8_engine.preload_weights(Taps(), logprobs=True)
    assert len(WeightCache()) == 3 * 4 + 1


def test_int8_engine_on_gpu_worker_raises_input_error(tiny_model_directory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    data = pickle.dumps(Engine(tiny_model_directory, dtype="int8"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match="--dtype bfloat16"):
        pickle.loads(data)


def test_second_load_reads_cached_weights(int8_engine, monkeypatch):
    expected = capture_arrays(int8_engine, create_passages())
    int8_engine.unload_weights()
    monkeypatch.delattr(int8_weights.Int8WeightLoader, "_map_weight")
    np.testing.assert_array_equal(capture_arrays(int8_engine, create_passages())[1], expected[1])


def test_corrupt_cached_weights_are_quantized_again(int8_engine):
    expected = capture_arrays(int8_engine, create_passages())
    int8_engine.unload_weights()
    for index, path in enumerate(WeightCache().path.iterdir()):
        data = path.read_bytes()
        path.write_bytes(data[:-64] + bytes(64 * (index % 2)))
    np.testing.assert_array_equal(capture_arrays(int8_engine, create_passages())[1], expected[1])


def test_weight_cache_evicts_beyond_size_limit(monkeypatch):
    monkeypatch.setenv("LATENTCODE_CACHE_GB", "2.5e-5")
    cache = WeightCache()
    for index, size in enumerate((10_000, 10_000, 10_000, 30_000)):
        cache.put(str(index), {"values": np.ones(size, np.int8)})
    assert len(cache) == 2
    assert cache.get("3") is None


def test_int8_works_without_writable_cache(int8_engine, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LATENTCODE_CACHE", str(tmp_path / "file" / "cache"))
    assert np.isfinite(capture_arrays(int8_engine, create_passages())[1]).all()
    assert "cannot be written" in caplog.text


def test_gradients_in_int8_raise_input_error(int8_engine):
    runner, trie = int8_engine.model_runner, Trie([np.array([1, 2, 3], np.int32)])
    hooks = Hooks(gates={1: torch.ones(3, 4, requires_grad=True)})
    with pytest.raises(InputError, match=r"gradients.*--dtype float32"):
        runner.run_trie_pass(trie, *next(runner.plan_trie_passes(trie)), hooks, np.array([2]))


def test_int8_on_gpu_raises_input_error():
    with pytest.raises(InputError, match="--device cpu"):
        devices.choose_dtype("int8", torch.device("cuda"))


@requires_avx2
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (tf.LlamaConfig(), torch.int8),
        (tf.LlamaConfig(**tiny.BASE_CONFIG), torch.float32),
        (tf.Qwen3_5TextConfig(), torch.float32),
        (tf.Qwen2MoeConfig(), torch.float32),
        (tf.LlamaConfig(quantization_config={"quant_method": "fp8"}), torch.float32),
    ],
)
def test_fastest_dtype_is_int8_for_wide_dense_models(config, expected):
    assert devices.choose_fastest_dtype(config, torch.device("cpu")) == expected


@requires_avx2
def test_ranker_defaults_to_int8_and_engine_to_float32(tiny_probe, engine, monkeypatch):
    monkeypatch.setattr(devices, "_MIN_INT8_WIDTH", 0)
    ranker = Ranker.load(tiny_probe, device="cpu")
    assert (ranker.engine.dtype, engine.dtype) == (torch.int8, torch.float32)
    assert ranker.engine.identity != engine.identity
    assert engine.select_dtype("float32") is engine
    assert engine.select_dtype("fastest").identity == ranker.engine.identity
    assert ranker.rank("Add two numbers.", ["def add(a, b):\n    return a + b"])[0].score is not None
