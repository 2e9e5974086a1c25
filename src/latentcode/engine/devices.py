"""Choose the device and the dtype."""

from typing import Any

import torch

from latentcode.engine.int8_kernel import is_int8_supported
from latentcode.engine.model_config import has_only_attention_layers
from latentcode.engine.quantization import get_quantization_config
from latentcode.errors import InputError
from latentcode.settings import FASTEST_DTYPE, SPLIT_DEVICE

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "int8": torch.int8}
_MIN_INT8_WIDTH = 512  # in a narrower model, quantizing the activations costs more than the int8 products save
_EXPERT_COUNT_NAMES = ("num_experts", "num_local_experts", "n_routed_experts")


def choose_device(name: str | None) -> torch.device:
    """Return the device `name`, or the best available one if it is None. Raises `InputError` if it is unavailable."""
    if name == SPLIT_DEVICE:  # inputs go to the first GPU
        name = "cuda"
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = name or next(kind for kind, is_present in available.items() if is_present)
    kind, _, index = name.partition(":")
    if not available.get(kind) or (index and not (index.isdigit() and int(index) < max(1, torch.cuda.device_count()))):
        choices = ", ".join(kind for kind, is_present in available.items() if is_present)
        raise InputError(f"No device '{name}' here. Choose from: {choices}.")
    return torch.device(name)


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """Return the dtype `name`, or the default for `device`. Raises `InputError` if `device` does not support it.

    The default is never float16, which overflows, nor bfloat16 on a CPU, as most CPUs emulate it slowly.
    """
    if name is None:
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float32
    if name not in _DTYPES:
        raise InputError(f"No dtype '{name}'. Choose from: {', '.join(_DTYPES)}, {FASTEST_DTYPE}.")
    if name == "int8" and device.type != "cpu":
        raise InputError(f"dtype 'int8' runs on a CPU only, got device '{device}'. Add --device cpu, or omit --dtype.")
    if name == "int8" and not is_int8_supported():
        raise InputError("This build of torch has no exact int8 kernel for this processor. Use --dtype float32.")
    return _DTYPES[name]


def choose_fastest_dtype(config: Any, device: torch.device) -> torch.dtype:
    """Return int8 for a dense, unquantized transformer of `config` on a CPU with AVX2, else the default for `device`.

    transformers stores experts outside linear layers, so most of a mixture of experts would stay in float32.
    The error of int8 in recurrent layers has not been measured.
    """
    text_config = config.get_text_config()
    prefers_int8 = (
        device.type == "cpu"
        and torch.cpu.get_capabilities().get("avx2")
        and text_config.hidden_size >= _MIN_INT8_WIDTH
        and has_only_attention_layers(text_config)
        and not any(getattr(text_config, name, None) for name in _EXPERT_COUNT_NAMES)
        and not get_quantization_config(config)
    )
    return torch.int8 if prefers_int8 and is_int8_supported() else choose_dtype(None, device)
