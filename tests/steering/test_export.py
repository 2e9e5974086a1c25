import pytest
import tiny
import torch
import transformers as tf
from planted import create_random_vectors

from latentcode import Engine, InputError, LocalAuthor, Sampling, Task, generate
from latentcode.engine.architecture import Architecture
from latentcode.steering import Vectors, export_model
from latentcode.steering.export import find_export_problem

GRANITE_HYBRID_CONFIG = tf.GraniteMoeHybridConfig(
    **tiny.BASE_CONFIG,
    layer_types=["attention"] * 3,
    num_local_experts=0,
    shared_intermediate_size=48,
    mamba_n_heads=4,
    position_embedding_type="rope",
    tie_word_embeddings=True,
)


@pytest.mark.parametrize("name", ["llama", "granite", "qwen2", "qwen3", "gpt2", "gemma4", "granite hybrid"])
def test_plain_transformers_gives_the_steered_logits(name, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.CONFIGS, "granite hybrid", lambda: GRANITE_HYBRID_CONFIG)
    model = tiny.create_model(name)
    for parameter in (item for label, item in model.named_parameters() if label.endswith("bias")):
        parameter.data.normal_(std=0.2)  # they start at zero, which would hide a lost bias
    model.save_pretrained(tmp_path / "base")
    tiny.create_tokenizer().save_pretrained(tmp_path / "base")
    vectors = create_random_vectors(engine := Engine(str(tmp_path / "base"), device="cpu"))
    export_model(vectors, engine, tmp_path / "out")

    tokens = torch.arange(5, 25)[None]
    unsteered = model(tokens, use_cache=False).logits
    for projection, offset in zip(Architecture.from_model(model).projections.values(), vectors.weights[0], strict=True):
        by_head = torch.tensor(offset).view(4, -1)  # padded to the largest head size
        projection.register_forward_pre_hook(
            lambda _, inputs, by_head=by_head: inputs[0] + by_head[:, : inputs[0].shape[-1] // 4].flatten()
        )
    saved = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens, use_cache=False).logits
    torch.testing.assert_close(saved, model(tokens, use_cache=False).logits, atol=1e-4, rtol=0)
    assert (saved - unsteered).abs().max() > 0.1
    with pytest.raises(InputError, match="already exists"):
        export_model(vectors, engine, tmp_path / "out")


def test_model_without_output_bias_is_rejected_before_loading(tmp_path):
    engine = Engine(tiny.save_model(tmp_path / "base", "mistral"), device="cpu")
    assert "no bias" in find_export_problem(engine) and "model_runner" not in vars(engine)
    with pytest.raises(InputError, match="generate --steer"):
        export_model(create_random_vectors(engine), engine, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_zero_offsets_match_unsteered_output_after_a_steered_run(engine):
    def generate_replies(author):
        return [item.row["reply"] for item in generate([Task("t", "Add.")], author, 3, Sampling(1, max_tokens=12))]

    steered = generate_replies(create_random_vectors(engine).author(engine))
    zeros = LocalAuthor(engine, steering={layer: torch.zeros(32) for layer in (1, 2, 3)})
    assert steered != generate_replies(LocalAuthor(engine)) == generate_replies(zeros)


def test_vectors_reject_another_model(engine, tmp_path):
    with pytest.raises(InputError, match="not those that this vectors file was fitted on"):
        create_random_vectors(engine).author(Engine(tiny.save_model(tmp_path, seed=1), device="cpu"))


def test_loading_a_probe_as_vectors_fails(tiny_probe):
    with pytest.raises(InputError, match="is no vectors file"):
        Vectors.load(tiny_probe)
