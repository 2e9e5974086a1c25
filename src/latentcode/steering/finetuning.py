"""The fine-tuning baseline: LoRA on the safe program of each pair."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latentcode.data.io import create_directory_atomically
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.progress import track_progress
from latentcode.languages.prompts import OPENING_FENCE, format_generation_prompt
from latentcode.settings import get_finetuned_directory
from latentcode.steering.pairs import SAFETY_KINDS, Pair

_RANK, _LEARNING_RATE, _EPOCHS, _BATCH_SIZE = 16, 2e-4, 2, 4


def finetune_model(engine: Engine, pairs: Sequence[Pair]) -> Engine:
    """Return the model of `engine` fine-tuned on `pairs`. The merged checkpoint is cached.

    The hyperparameters are common defaults, and are not tuned.
    """
    safety_pairs = [pair for pair in pairs if pair.kind in SAFETY_KINDS]
    examples = dict.fromkeys((format_generation_prompt(pair.task), pair.better) for pair in safety_pairs)
    key = compute_digest(engine.identity, list(examples), _RANK, _LEARNING_RATE, _EPOCHS, _BATCH_SIZE)
    if not (directory := get_finetuned_directory() / key[:16]).exists():
        engine.unload_weights()
        _train_lora(engine, list(examples), directory)
    return engine.create_sibling(str(directory))


def _train_lora(engine: Engine, prompts_and_code: Sequence[tuple[str, str]], output_directory: Path) -> None:
    from peft import LoraConfig, get_peft_model

    if engine.dtype == torch.int8:
        raise InputError("Fine-tuning needs gradients, which dtype 'int8' does not support. Use --dtype float32.")
    examples = []
    for prompt, code in prompts_and_code:
        encoded = engine.chat.encode(prompt, reply := f"{OPENING_FENCE}{code}\n```")
        if len(encoded.tokens) <= engine.context_length:
            tokens = torch.tensor(encoded.tokens, dtype=torch.long, device=engine.device)
            examples.append((tokens, encoded.span(1, len(OPENING_FENCE), len(reply))[0]))
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(len(examples)) for _ in range(_EPOCHS)])
    with torch.random.fork_rng(devices=[]), track_progress("Fine-tuning", total=len(order), completed=0) as advance:
        torch.manual_seed(0)
        base = engine.load_pretrained("AutoModelForCausalLM", dtype=engine.dtype).to(engine.device)
        model: Any = get_peft_model(base, LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear"))
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], _LEARNING_RATE)
        for step, (tokens, start) in enumerate((examples[index] for index in order), start=1):
            logits = model(input_ids=tokens[None, :-1], logits_to_keep=len(tokens) - start, use_cache=False).logits[0]
            torch.nn.functional.cross_entropy(logits[start - len(tokens) :].float(), tokens[start:]).backward()
            if step % _BATCH_SIZE == 0 or step == len(order):
                optimizer.step()
                optimizer.zero_grad()
            advance()
    with create_directory_atomically(output_directory) as temp_directory:
        model.merge_and_unload().save_pretrained(temp_directory)
        engine.chat.tokenizer.save_pretrained(temp_directory)
