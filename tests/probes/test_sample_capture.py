import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from latentcode import InputError, Sample, Task, capture
from latentcode.cli import main
from latentcode.probes.activations import encode_program
from latentcode.probes.config import AS_WRITTEN


def test_capture_command_writes_row_ids_and_labels(tmp_path, write_jsonl, tiny_model_directory, capsys):
    programs = [("a", "x = 1", True), ("a", "x = (", False), ("b", "y = 2", False), ("a", "z = 3", None)]
    path = write_jsonl("a.jsonl", [{"task_id": i, "prompt": i, "solution": s, "passed": p} for i, s, p in programs])
    options = f"--model {tiny_model_directory} --layer 2 --layer 0 -o {tmp_path}/a.safetensors"
    with pytest.raises(SystemExit) as exit_info:
        main(["capture", str(path), *options.split()])
    assert exit_info.value.code == 0 and "row id 1: does not parse" in capsys.readouterr().err
    with safe_open(tmp_path / "a.safetensors", "numpy") as file:
        tensors = {name: file.get_tensor(name).tolist() for name in ("row_ids", "labels", "task_indices", "layers")}
        assert tensors == {"row_ids": [0, 2, 3], "labels": [1, 0, -1], "task_indices": [0, 1, 0], "layers": [0, 2]}
        assert file.get_tensor("activations").shape[:2] == (3, 2)
        assert json.loads(file.metadata()["task_ids"]) == ["a", "b"]


def test_capture_matches_hidden_states_of_transformers(engine, tiny_model_directory):
    task, programs = Task("t", "Add."), ["x = 1  # one", "y = (2"]
    result = capture([Sample(task, code) for code in programs], engine, layers=[1], normalize=False)
    model = AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    for code, actual in zip(programs, result.activations[:, 0], strict=True):
        program = encode_program(engine, AS_WRITTEN, task, code)
        states = model(torch.tensor(program.encoded.tokens[None]).long(), output_hidden_states=True).hidden_states[1]
        np.testing.assert_allclose(actual, states[0, slice(*program.get_token_span())].mean(0).detach(), atol=1e-4)


@pytest.mark.parametrize(("options", "message"), [({"layers": [99]}, "layers must"), ({"pooling": "max"}, "pooling")])
def test_capture_rejects_invalid_options(engine, options, message):
    with pytest.raises(InputError, match=message):
        capture([Sample(Task("t", "Add."), "x = 1")], engine, **options)
