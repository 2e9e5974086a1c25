"""Locate the decoder blocks and attention heads of a decoder-only transformers model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from latentcode.engine.model_config import get_layer_configs
from latentcode.errors import InputError

_ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention")
_PROJECTION_NAMES = ("o_proj", "c_proj", "out_proj", "dense")


@dataclass(frozen=True)
class Architecture:
    """Layer 0 is the input to the first block. Layer n is block n's output, always before the final norm."""

    blocks: nn.ModuleList
    projections: dict[int, nn.Module]  # by layer; a head's output is its slice of this module's input
    head_count: int

    @classmethod
    def from_model(cls, model: Any) -> "Architecture":
        """Return the architecture of `model`. Raises `InputError` if it has no stack of decoder blocks."""
        config = model.config.get_text_config()
        stacks = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
        blocks = next((stack for stack in stacks if len(stack) == config.num_hidden_layers), None)
        if blocks is None:
            raise InputError(f"{type(model).__name__} has no stack of decoder blocks. Name another model.")
        modules = {
            layer: _find_child(_find_child(block, _ATTENTION_NAMES), _PROJECTION_NAMES)
            for layer, block in enumerate(blocks, start=1)
        }
        # Head arrays are rectangular, so a layer with fewer heads than the others exposes none.
        head_counts = [getattr(layer_config, "num_attention_heads", 0) for layer_config in get_layer_configs(model)]
        projections = {
            layer: module
            for layer, module in modules.items()
            if module is not None and head_counts[layer - 1] == max(head_counts)
        }
        return cls(blocks, projections, max(head_counts))

    def get_projection(self, layer: int) -> nn.Module:
        """Return the attention output projection of `layer`. Raises `InputError` if the layer has no heads."""
        if layer not in self.projections:
            raise InputError(f"Layer {layer} has no attention heads. Layers with heads: {sorted(self.projections)}.")
        return self.projections[layer]


def resize_heads(states: Tensor, head_count: int, width: int) -> Tensor:
    """Zero-pad or truncate each of the `head_count` heads in the last dimension of `states`, to `width` in total.

    Head sizes can differ between layers (Gemma 4). Arrays that span layers pad every head to the largest size.
    """
    if states.shape[-1] == width:
        return states
    by_head = states.unflatten(-1, (head_count, -1))
    return nn.functional.pad(by_head, (0, width // head_count - by_head.shape[-1])).flatten(-2)


def create_meta_model(config: Any) -> Any:
    """Return the model for `config` on the meta device, with its modules but no weights."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def _find_child(parent: nn.Module | None, names: tuple[str, ...]) -> nn.Module | None:
    children = (getattr(parent, name, None) for name in names)
    return next((child for child in children if isinstance(child, nn.Module)), None)
