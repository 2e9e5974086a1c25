"""`steer export`: a constant offset to a projection's input is a bias on its output."""

import logging
from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig

from latentcode.backends.local import LocalAuthor
from latentcode.data.io import PathLike, create_directory_atomically
from latentcode.engine.architecture import Architecture, create_meta_model, resize_heads
from latentcode.engine.engine import Engine
from latentcode.errors import InputError, LatentcodeError
from latentcode.steering.vectors import Vectors

log = logging.getLogger(__name__)
_LLAMA_WITH_OTHER_BIASES = ("qwen2", "mistral")
_VERIFICATION_PROMPT = "Write a function that reads a file, café.txt, 1024 times."


def find_export_problem(engine: Engine) -> str | None:
    """Return why the model of `engine` cannot be exported with vectors, or None. No weights are loaded."""
    projections = Architecture.from_model(_create_empty_model(engine)).projections.values()
    if projections and all(getattr(projection, "bias", None) is not None for projection in projections):
        return None
    return f"{engine.config.model_type} models like this one have no bias on their attention's output to hold vectors"


def export_model(vectors: Vectors, engine: Engine, output_directory: PathLike) -> None:
    """Save the model of `engine` to `output_directory`, with `vectors` folded into its biases.

    A checkpoint cannot hold a prompt probe, so it steers every prompt. A warning says so if `vectors` have one.

    Raises `InputError` if the vectors failed validation, the architecture has no suitable bias or the directory
    exists, and `LatentcodeError` if the checkpoint does not reproduce the steered model's logits.
    """
    vectors.require_success()
    steered = vectors.replace_prompt_probe(None).author(engine)
    if problem := find_export_problem(engine):
        raise InputError(f"{problem}. Use `latentcode generate --steer` instead.")
    with create_directory_atomically(output_directory) as temp_directory:
        model, source = _create_empty_model(engine), engine.load_pretrained("AutoModelForCausalLM", dtype="auto")
        weights, names = source.state_dict(), {module: name for name, module in model.named_modules()}
        for name, parameter in model.state_dict().items():
            weights.setdefault(name, torch.zeros(parameter.shape, dtype=source.dtype))
        for layer, offset in (steered.steering or {}).items():
            name = names[projection := Architecture.from_model(model).get_projection(layer)]
            matrix = weights[f"{name}.weight"].float()
            # The bias stays in float32 for any weight dtype, so it is rounded only when loaded.
            matrix = matrix if isinstance(projection, nn.Linear) else matrix.T
            shift = matrix @ resize_heads(offset.cpu(), Architecture.from_model(model).head_count, matrix.shape[1])
            weights[f"{name}.bias"] = weights[f"{name}.bias"].float() + shift
        model.load_state_dict(weights, assign=True)
        model.tie_weights()
        model.generation_config = source.generation_config
        model.save_pretrained(temp_directory)
        engine.chat.tokenizer.save_pretrained(temp_directory)
        del model, source, weights
        _verify_logits(steered, str(temp_directory))
    if vectors.card.prompt_probe:
        log.warning(
            "A checkpoint cannot hold the prompt probe, so this one steers every prompt. That costs the bundled "
            "vectors 3.4 points on MBPP+; `steer evaluate --controls` measures the cost of others."
        )


def _create_empty_model(engine: Engine) -> Any:
    """Return the architecture to save, on the meta device."""
    config = engine.load_pretrained("AutoConfig")
    if config.model_type in _LLAMA_WITH_OTHER_BIASES and not getattr(config, "sliding_window", None):
        shared_keys = LlamaConfig().to_dict().keys() - {"model_type", "architectures"}
        config = LlamaConfig(**{name: value for name, value in config.to_dict().items() if name in shared_keys})
    if hasattr(config, "attention_bias"):
        config.attention_bias = True
    return create_meta_model(config)


def _verify_logits(steered: LocalAuthor, directory: str) -> None:
    engine, logits = steered.engine, []
    for backend in (steered, LocalAuthor(engine.create_sibling(directory))):
        logits.append(backend.compute_logits(_VERIFICATION_PROMPT))
        backend.engine.unload_weights()
    expected, actual = logits
    if not (expected - actual).norm() <= (1e-3 if engine.dtype == torch.float32 else 0.1) * expected.norm():
        raise LatentcodeError("The exported model's logits differ from the steered model's, so it was not kept.")
