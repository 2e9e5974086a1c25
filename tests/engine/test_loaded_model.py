"""`Engine(model, tokenizer)` for a model that the caller has loaded."""

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from latentcode import Engine, InputError, LocalAuthor, Passage, Sampling, Taps, Task, generate

TOKENS = np.arange(3, 12)


@pytest.fixture
def loaded(tiny_model_directory):
    return AutoModelForCausalLM.from_pretrained(tiny_model_directory), AutoTokenizer.from_pretrained(
        tiny_model_directory
    )


def capture_last_token(engine):
    [(_, capture)] = engine.capture([Passage(TOKENS, ((8, 9),))], Taps((1,)))
    return capture.layers[0, 0]


def compute_last_token(model):
    with torch.no_grad():
        return model(torch.tensor(TOKENS[None]), output_hidden_states=True).hidden_states[1][0, -1].float().numpy()


def describe_model(model):
    modules = [
        (name, id(module), module.training, dict(module._forward_hooks)) for name, module in model.named_modules()
    ]
    parameters = [(id(p), p.dtype, p.requires_grad, p.grad, p.detach().numpy().tobytes()) for p in model.parameters()]
    return modules, parameters, model.config.to_dict(), model.config._attn_implementation


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_engine_leaves_loaded_model_and_tokenizer_unchanged(tmp_path, architecture, caplog):
    directory, calls = tiny.save_model(tmp_path, architecture), []
    model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    (tokenizer := AutoTokenizer.from_pretrained(directory)).backend_tokenizer.enable_truncation(4)
    expected_state = compute_last_token(model)
    model.train().get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    expected = describe_model(model), tokenizer.backend_tokenizer.to_str()
    engine = Engine(model, tokenizer)
    np.testing.assert_allclose(capture_last_token(engine), expected_state, atol=1e-4)
    generate([Task("t", "Add.")], LocalAuthor(engine), sampling=Sampling(max_tokens=3))
    engine.model_runner.compress_weights()
    assert (describe_model(model), tokenizer.backend_tokenizer.to_str()) == expected
    assert not calls and "hooks stay registered" in caplog.text
    model(torch.tensor(TOKENS[None])).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    "change", [lambda weight: weight.data.neg_(), lambda weight: weight.data[0].add_(1), torch.nn.init.normal_]
)
def test_cached_activations_follow_changed_weights(loaded, change):
    model, engine = loaded[0], Engine(*loaded)
    before, identity = capture_last_token(engine), engine.identity
    assert Engine(*loaded).identity == identity
    change(model.model.layers[0].mlp.down_proj.weight)
    assert engine.identity != identity and not np.allclose(capture_last_token(engine), before)
    np.testing.assert_allclose(capture_last_token(engine), compute_last_token(model), atol=1e-4)


def test_cached_activations_follow_a_disabled_adapter(loaded):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(loaded[0], peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    engine = Engine(model, loaded[1])
    np.testing.assert_allclose(adapted := capture_last_token(engine), compute_last_token(model), atol=1e-4)
    with model.disable_adapter():
        np.testing.assert_allclose(base := capture_last_token(engine), compute_last_token(model), atol=1e-4)
    assert not np.allclose(adapted, base)


def test_weights_digest_is_the_checkpoints_until_the_weights_change(loaded, engine):
    loaded_engine = Engine(loaded[0].to(torch.bfloat16), loaded[1])
    assert loaded_engine.checkpoint.weights_digest == engine.checkpoint.weights_digest
    loaded[0].model.norm.weight.data[0] += 1
    assert loaded_engine.checkpoint.weights_digest != engine.checkpoint.weights_digest


def test_engine_accepts_a_model_that_was_never_saved(loaded):
    model = AutoModelForCausalLM.from_config(
        type(loaded[0].config)(**loaded[0].config.to_dict() | {"_name_or_path": ""})
    )
    engine = Engine(model.eval(), loaded[1])
    np.testing.assert_allclose(capture_last_token(engine), compute_last_token(model), atol=1e-4)
    assert engine.checkpoint.weights_digest and engine.checkpoint.short_name == "LlamaForCausalLM"


def test_engine_rejects_arguments_that_do_not_fit_a_loaded_model(loaded):
    with pytest.raises(InputError, match="tokenizer must be"):
        Engine(loaded[0])
    with pytest.raises(InputError, match="dtype does not apply"):
        Engine(*loaded, dtype="float16")
    with pytest.raises(InputError, match="AutoModelForCausalLM, got LlamaModel"):
        Engine(loaded[0].model, loaded[1])
