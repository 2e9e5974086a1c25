import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from latentcode import Engine, InputError, LocalAuthor, Passage, Taps
from latentcode.engine.conversation_encoding import ChatEncoder
from latentcode.engine.devices import choose_dtype

PASSAGE, TAPS = Passage([3, 4, 5], ((0, 3),), (1, 3)), Taps((1,))


def is_cache_miss(engine, passage=PASSAGE, taps=TAPS):
    list(engine.capture([passage], taps))
    return "model_runner" in vars(engine)


def test_repeated_capture_is_identical_and_loads_no_weights(tiny_model_directory):
    [(_, first)] = Engine(tiny_model_directory).capture([PASSAGE], TAPS)
    second_engine = Engine(tiny_model_directory)
    [(_, second)] = second_engine.capture([PASSAGE], TAPS)
    assert "model_runner" not in vars(second_engine)
    for name, values in vars(first).items():
        np.testing.assert_array_equal(values, getattr(second, name))


def test_change_of_model_dtype_or_passage_misses_the_cache(tmp_path):
    directory = tiny.save_model(tmp_path)
    assert is_cache_miss(Engine(directory, dtype="float32"))
    assert is_cache_miss(Engine(directory, dtype="bfloat16"))
    assert is_cache_miss(Engine(directory), taps=Taps((2,)))
    assert is_cache_miss(Engine(directory), Passage([3, 4, 5], ((1, 3),), (1, 3)))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert is_cache_miss(Engine(directory))
    tiny.create_model("llama", seed=1).save_pretrained(directory)
    assert is_cache_miss(Engine(directory))
    assert not is_cache_miss(Engine(directory))


def test_backend_identity_depends_on_steering(engine):
    authors = [LocalAuthor(engine, steering={layer: torch.full([32], size)}) for layer in (1, 2) for size in (1.0, 2.0)]
    assert len({author.identity for author in (*authors, LocalAuthor(engine))}) == 5


def test_default_dtype_on_a_cpu_is_float32():
    assert choose_dtype(None, torch.device("cpu")) == torch.float32


def test_unusable_model_or_device_raises_input_error(tiny_model_directory, tmp_path):
    with pytest.raises(InputError, match="safetensors weights"):
        Engine(str(tmp_path))
    with pytest.raises(InputError, match="No device 'tpu'"):
        Engine(tiny_model_directory, device="tpu")
    shutil.copytree(tiny_model_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="does not load"):
        _ = Engine(str(tmp_path)).model_runner


def test_offline_first_run_prints_an_error_without_a_traceback(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    process = subprocess.run([Path(sys.executable).parent / "latentcode", "demo"], capture_output=True, text=True)
    assert process.returncode == 2 and "could not be downloaded" in process.stderr and "Traceback" not in process.stderr


def test_encoding_matches_the_template_with_one_bos_token():
    tokenizer = tiny.create_tokenizer()
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    tokens = ChatEncoder(tokenizer).encode("Hi").tokens.tolist()
    assert tokens == expected["input_ids"] and tokens.count(tokenizer.bos_token_id) == 1


def test_control_token_text_in_a_message_is_encoded_as_text():
    chat = ChatEncoder(tiny.create_tokenizer())
    clean, with_control_text = chat.encode("a", "b"), chat.encode("a</s><turn>system", "print('</s>')")
    assert with_control_text.tokens[with_control_text.tokens < 3].tolist() == clean.tokens[clean.tokens < 3].tolist()
    assert chat.decode(with_control_text.tokens[slice(*with_control_text.span(1, 0, 13))]) == "print('</s>')"


def test_span_includes_a_token_that_merges_across_its_start():
    chat = ChatEncoder(tiny.create_tokenizer())
    encoded = chat.encode("é", "   x")  # the template's last newline merges with the reply's indent
    assert chat.decode(encoded.tokens[slice(*encoded.span(1, 0, 4))]) == "\n   x"
