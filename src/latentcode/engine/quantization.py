"""Load checkpoints whose weights are stored quantized."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from latentcode.engine.checkpoint import summarize_error
from latentcode.errors import InputError, LatentcodeError

# transformers converts these to floating point itself. Running them quantized would download kernels from the hub,
# and those have no gradient for the ablation estimates.
_DEQUANTIZED_METHODS = ("fp8", "mxfp4")


def get_quantization_config(config: Any) -> dict[str, Any] | None:
    """Return the `quantization_config` of the checkpoint configuration `config`, or None if it has none."""
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def configure_quantization(config: Any) -> None:
    """Set the loading options of a quantized checkpoint in `config`.

    Raises:
        ValueError: transformers does not know the `quant_method`. It would load the stored values without their scales.
    """
    from transformers.quantizers import AutoQuantizationConfig

    if quantization := get_quantization_config(config):
        if quantization.get("quant_method") in _DEQUANTIZED_METHODS:
            quantization["dequantize"] = True
        AutoQuantizationConfig.from_dict(dict(quantization))


@contextmanager
def translate_quantization_errors(model_name: str, config: Any) -> Iterator[None]:
    """Raise `InputError` for any failure inside the block if `config`, that of `model_name`, is quantized."""
    quantization = get_quantization_config(config)
    try:
        yield
    except Exception as error:  # each quantization library raises its own exception types
        if not quantization or isinstance(error, LatentcodeError):
            raise
        cause = summarize_error(error).partition(" - supported types")[0]
        raise InputError(
            f"{model_name} is quantized (quant_method={quantization.get('quant_method')!r}) and does not load here "
            f"({cause}). Use the unquantized checkpoint, or install the library that this method needs."
        ) from error
