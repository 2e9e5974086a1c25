import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/grpo.py"


def save_policy(directory):
    """Teach a tiny model to write programs. A random one writes none, so its rewards would give no gradient."""
    model, tokenizer = tiny.create_model("llama"), tiny.create_tokenizer()
    conversations = [
        [
            {"role": "user", "content": f"Write {name}(x) in Python."},
            {"role": "assistant", "content": f"def {name}(x): return x{operator}2"},
        ]
        for name in ("double", "negate")
        for operator in "*-"
    ]
    tokens = tokenizer.apply_chat_template(conversations, return_tensors="pt")["input_ids"]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(120):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


def test_grpo_steps_update_the_policy_from_the_rewards(tmp_path, tiny_probe, sandbox, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL reports each trainer
    pytest.importorskip("trl")
    initial = save_policy(tmp_path / "policy")
    arguments = ["--policy", tmp_path / "policy", "--probe", tiny_probe, "--output", tmp_path / "output"]
    monkeypatch.setattr(sys, "argv", ["grpo.py", *map(str, arguments)])
    trainer = runpy.run_path(str(EXAMPLE))["trainer"]
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    assert len(steps) == 2 and all(0 < step["rewards/latentcode_reward/mean"] < 1 for step in steps)
    assert any(step["grad_norm"] > 0 for step in steps)
    assert not torch.equal(trainer.model.lm_head.weight.cpu(), initial.lm_head.weight)
