"""Values derived from a transformers configuration, whose attributes may differ between layers."""

from typing import Any

_ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}


def get_layer_configs(model: Any) -> list[Any]:
    """Return one configuration for each decoder layer of `model`.

    Read layer geometry from these: transformers raises when a per-layer attribute, such as Gemma 4's `head_dim`,
    is read from the global configuration.
    """
    config = model.config.get_text_config()
    return list(getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers)


def has_only_attention_layers(config: Any) -> bool:
    """Return whether the `layer_types` of `config`, if it has any, are all full or sliding-window attention."""
    return set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYER_TYPES


def count_kv_elements(model: Any) -> int:
    """Return the number of KV cache elements that one token needs in all layers of `model`."""
    element_count = 0
    for config in get_layer_configs(model):
        head_count = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // head_count
        element_count += 2 * (getattr(config, "num_key_value_heads", None) or head_count) * head_size
    return element_count


def get_rope_parameters(model: Any) -> list[dict[str, Any]]:
    """Return the RoPE parameters of `model`, one dictionary for each layer type that has its own."""
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
