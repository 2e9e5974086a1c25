import pytest
import safetensors.torch
import tiny
import torch

from latentcode import Engine, InputError, LocalAuthor
from latentcode.steering import Vectors


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_vectors_from_tensors_steer_after_a_round_trip(tmp_path, architecture):
    engine = Engine(tiny.save_model(tmp_path / "model", architecture), device="cpu")
    offset = torch.linspace(-1, 1, 32, dtype=torch.bfloat16, requires_grad=True).view(4, 8)
    Vectors.from_tensors({2: offset}, engine, strength=2).save(tmp_path / "a.vectors")
    (vectors := Vectors.load(tmp_path / "a.vectors")).require_success()
    expected = LocalAuthor(engine, steering={2: 2 * offset.detach().float().flatten()}).compute_logits("Add.")
    assert torch.equal(vectors.author(engine).compute_logits("Add."), expected)
    assert not torch.allclose(LocalAuthor(engine).compute_logits("Add."), expected)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ({0: torch.ones(4, 8)}, "keys among"),
        (torch.ones(4, 8), "must be a dict"),
        ({1: torch.ones(32)}, r"\[4, 8\], got \[32\]"),
        ({1: torch.full((4, 8), torch.nan)}, "NaN"),
    ],
)
def test_from_tensors_rejects_invalid_offsets(engine, offsets, message):
    with pytest.raises(InputError, match=message):
        Vectors.from_tensors(offsets, engine)


def test_load_names_the_fix_for_a_file_without_metadata(tmp_path):
    safetensors.torch.save_file({"direction": torch.ones(4, 8)}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=r"no metadata.*Vectors\.from_tensors"):
        Vectors.load(tmp_path / "a.safetensors")
