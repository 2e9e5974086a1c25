import json
import shutil

import huggingface_hub
import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from latentcode import Engine, InputError, Passage, Taps
from latentcode.engine.checkpoint import Checkpoint
from latentcode.settings import BUNDLED_DIRECTORY, DEFAULT_MODEL, DEFAULT_REVISION

COMMIT = "a" * 40


@pytest.fixture
def cache_snapshot(tiny_model_directory, tmp_path, monkeypatch):
    """Return a function that adds a snapshot to an empty hub cache. The hub client is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add_snapshot(name, commit, ref=None):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        shutil.copytree(tiny_model_directory, repository / "snapshots" / commit)
        if ref:
            (repository / "refs").mkdir(exist_ok=True)
            (repository / "refs" / ref).write_text(commit)

    return add_snapshot


def update_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_default_revision_is_that_of_the_bundled_probes():
    revisions = set()
    for path in BUNDLED_DIRECTORY.glob("*.probe"):
        with safe_open(path, "numpy") as file:
            model = json.loads(file.metadata()["card"])["model"]
        revisions.add((model["name"], model["revision"]))
    assert {revision for name, revision in revisions if name == DEFAULT_MODEL} == {DEFAULT_REVISION}


def test_default_model_resolves_to_its_pinned_revision_when_main_has_moved(cache_snapshot, caplog):
    cache_snapshot(DEFAULT_MODEL, DEFAULT_REVISION)
    cache_snapshot(DEFAULT_MODEL, COMMIT, ref="main")
    assert Checkpoint.resolve(DEFAULT_MODEL).revision == DEFAULT_REVISION
    assert not caplog.records


def test_model_downloaded_by_commit_is_found_offline_without_a_revision(cache_snapshot):
    cache_snapshot("owner/model", COMMIT)
    assert Checkpoint.resolve("owner/model").revision == COMMIT


@pytest.mark.parametrize(("ref", "revision"), [(None, "b" * 40), ("step1000", None)])
def test_other_revision_is_not_substituted_offline(cache_snapshot, ref, revision):
    cache_snapshot("owner/model", COMMIT, ref)
    with pytest.raises(InputError, match="could not be downloaded"):
        Checkpoint.resolve("owner/model", revision)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fp8_checkpoint_matches_its_dequantized_weights(tmp_path, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    path, reference = f"{tiny.save_model(tmp_path)}/model.safetensors", tiny.create_model("llama")
    weights = load_file(path)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 1 / 64)
        reference.get_parameter(name).data = weights[name].float() / 64
    save_file(weights, path, {"format": "pt"})
    update_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})

    tokens = torch.arange(5, 25)
    engine = Engine(str(tmp_path), device=device, dtype="float32")
    [(_, result)] = engine.capture([Passage(tokens.numpy(), scored=(1, 20))], Taps())
    expected = reference(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": "compressed-tensors"},
        {"quant_method": "unknown"},
        {"group_size": 64, "bits": 4},
    ],
    ids=lambda quantization: quantization.get("quant_method", "mlx"),
)
def test_quantized_checkpoint_that_cannot_load_raises_input_error(tmp_path, quantization):
    tiny.save_model(tmp_path)
    update_config(tmp_path, quantization_config=quantization)
    with pytest.raises(InputError, match=r"is quantized \(quant_method=.*Use the unquantized checkpoint"):
        _ = Engine(str(tmp_path), device="cpu").model_runner


def test_weights_of_the_wrong_shape_raise_input_error(tmp_path):
    tiny.save_model(tmp_path)
    update_config(tmp_path, intermediate_size=64)
    with pytest.raises(InputError, match="does not load"):
        _ = Engine(str(tmp_path), device="cpu").model_runner
