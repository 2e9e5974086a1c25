import numpy as np
import pytest
import tiny
import torch

from latentcode import Engine, LatentcodeError, LocalAuthor, Passage, Sampling, Taps
from latentcode.backends.base import GenerationRequest
from latentcode.engine.ablation import Head, PreferencePair, compute_ablations, estimate_ablations
from latentcode.engine.capture import capture_activations
from latentcode.engine.decoder import Decoder
from latentcode.engine.requests import DecodeRequest

PASSAGES = [Passage(range(3 + n, 103 + n), ((50, 100),), (50, 100)) for n in range(6)]
REQUESTS = [GenerationRequest("Add " * (5 * n), n) for n in range(6)]


def capture_and_generate(engine):
    captures = dict(capture_activations(engine.model_runner, PASSAGES, Taps((3,), (1,))))
    completions = dict(
        LocalAuthor(engine, steering={2: torch.ones(32)}).generate_completions(REQUESTS, Sampling(max_tokens=5))
    )
    return np.concatenate([np.append(captures[n].layers, captures[n].logprobs) for n in range(6)]), completions


def limit_pass_size(engine, tokens):
    def check_size(module, inputs):
        if inputs[0].shape[1] > tokens:
            raise torch.OutOfMemoryError

    engine.model_runner.architecture.blocks[1].register_forward_pre_hook(check_size)


def test_limits_are_halved_until_a_pass_fits(engine):
    values, completions = capture_and_generate(engine)
    limit_pass_size(engine, 70)
    retried = capture_and_generate(engine)
    np.testing.assert_allclose(retried[0], values, atol=1e-4)
    assert retried[1] == completions and engine.model_runner.memory_budget.max_pass_tokens == 64

    engine.model_runner.memory_budget.max_pass_tokens = 512
    assert (
        dict(LocalAuthor(engine, steering={2: torch.ones(32)}).generate_completions(REQUESTS, Sampling(max_tokens=5)))
        == completions
    )
    limit_pass_size(engine, 1)
    with pytest.raises(LatentcodeError, match="smallest pass"):
        capture_and_generate(engine)


def test_kv_cache_shrinks_after_a_long_sequence_finishes(engine):
    decoder = Decoder(engine.model_runner, ())
    decoder.submit_request(DecodeRequest((5,) * 1500, 2))
    decoder.submit_request(DecodeRequest((6,), 9))
    while len(decoder._branches) < 2:
        decoder.run_step()
    assert decoder._kv._groups[0][0][0].shape[0] == 2
    decoder.run_step(), decoder.run_step()
    assert decoder._kv._groups[0][0][0].shape[2] < 200
    list(decoder.run_requests([]))
    assert not decoder._kv._groups


@pytest.mark.parametrize(("device", "gpu_count"), [("cuda", 1), ("split", 2)])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma4", "phi3_longrope", "hybrid"])
def test_gpu_results_match_the_cpu(name, device, gpu_count, tmp_path, monkeypatch):
    if torch.cuda.device_count() < gpu_count:
        pytest.skip(f"needs {gpu_count} CUDA GPUs")
    directory, pairs, results = (
        tiny.save_model(tmp_path, name),
        [PreferencePair(PASSAGES[0], Passage([*range(3, 60), 7], scored=(50, 58)))],
        [],
    )
    for device_name in ("cpu", device):
        monkeypatch.setenv("LATENTCODE_CACHE", str(tmp_path / device_name))
        engine = Engine(directory, device=device_name, dtype="float32")
        values, completions = capture_and_generate(engine)
        effects = np.append(estimate_ablations(engine, pairs), compute_ablations(engine, pairs, [Head(2, 1)]))
        results.append((np.append(values, effects), completions))
    np.testing.assert_allclose(results[1][0], results[0][0], atol=1e-3)
    assert results[1][1] == results[0][1]
