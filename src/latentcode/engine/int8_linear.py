"""Replace a model's linear layers with int8 layers, which load their weights on first use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentcode.engine.int8_kernel import Int8Kernel, create_kernel, quantize_activations
from latentcode.engine.int8_weights import Int8WeightLoader
from latentcode.errors import InputError

# Layers of one module that read the same input. They share its quantization and one matrix multiplication.
_FUSED_NAMES = (("q_proj", "k_proj", "v_proj"), ("k_proj", "v_proj"), ("gate_proj", "up_proj"))
_ROUTER_NAMES = ("gate", "router")  # rounding would change which experts a token is routed to
_EXACT_LOGIT_COUNT = 8

_first_token_mask: ContextVar[np.ndarray | None] = ContextVar("first_token_mask", default=None)


@contextmanager
def mark_first_tokens(mask: np.ndarray) -> Iterator[None]:
    """Inside the block, multiply the tokens where the boolean `mask` is set by the unquantized weights.

    A sequence's first token is the attention sink. Its activations are a thousand times larger than other tokens',
    and every later token attends to it, so its rounding error would bias all of them alike.
    """
    token = _first_token_mask.set(mask.ravel())
    try:
        yield
    finally:
        _first_token_mask.reset(token)


class FusedProjection:
    """One int8 matrix multiplication for all of `weights`, which `loader` quantizes on the first call."""

    def __init__(self, weights: Sequence[Tensor], loader: Int8WeightLoader, is_lm_head: bool) -> None:
        self._weights, self._loader, self._is_lm_head = weights, loader, is_lm_head
        self._output_sizes = [len(weight) for weight in weights]
        self._inputs: Tensor | None = None
        self._pending_outputs: dict[int, Tensor] = {}
        self._last_unquantized: tuple[Tensor, Tensor] | None = None  # a chat template always starts with one token

    def compute_output(self, inputs: Tensor, index: int) -> Tensor:
        """Return `inputs` times weight `index`. The other weights' outputs are kept until their layers request them."""
        if inputs is not self._inputs or index not in self._pending_outputs:
            outputs = self._multiply_rows(inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)
            self._pending_outputs = dict(enumerate(outputs.split(self._output_sizes, -1)))
        output = self._pending_outputs.pop(index)
        self._inputs = inputs if self._pending_outputs else None
        return output

    @cached_property
    def _kernel_and_norms(self) -> tuple[Int8Kernel, Tensor]:
        weight = self._loader.load_quantized(self._weights)
        return create_kernel(weight.values, weight.row_scales), weight.column_norms

    def _multiply_rows(self, rows: Tensor) -> Tensor:
        kernel, column_norms = self._kernel_and_norms
        values, scales = quantize_activations(rows, column_norms)
        outputs = kernel(values).mul_(scales)
        if self._is_lm_head:
            # Rounding error in the largest logits biases log-probabilities downwards, so those are recomputed.
            indexes = outputs.topk(min(_EXACT_LOGIT_COUNT, outputs.shape[1]), sorted=False).indices
            outputs.scatter_(1, indexes, (self._weights[0].data[indexes] * rows[:, None]).sum(-1))
        elif (mask := _first_token_mask.get()) is not None and len(mask) == len(rows):
            for index in np.flatnonzero(mask):
                outputs[index] = self._multiply_unquantized(rows[index])
        return outputs

    def _multiply_unquantized(self, row: Tensor) -> Tensor:
        if self._last_unquantized is None or not torch.equal(self._last_unquantized[0], row):
            self._last_unquantized = row.clone(), self._loader.multiply_unquantized(self._weights, row)
        return self._last_unquantized[1]


class Int8Linear(nn.Module):
    """An inference replacement for `linear`, whose weight has position `index` in `projection`."""

    def __init__(self, linear: nn.Linear, projection: FusedProjection, index: int) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias
        self.projection, self._index = projection, index
        self._stored_weight = linear.weight.data

    @cached_property
    def weight(self) -> Tensor:
        """The unquantized weight, for the few models that access it directly."""
        return self._stored_weight.float()

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            raise InputError("This job needs gradients, which dtype 'int8' does not support. Use --dtype float32.")
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.out_features)
        outputs = self.projection.compute_output(inputs, self._index)
        return outputs if self.bias is None else outputs.add_(self.bias)


def quantize_model(model: Any, loader: Int8WeightLoader) -> None:
    """Convert `model`, loaded in its checkpoint's dtype, to int8 linear layers with float32 activations.

    No weight of a linear layer or an embedding is read here, so a memory-mapped checkpoint stays on disk.
    """
    lm_head = model.get_output_embeddings()
    for parent in list(model.modules()):
        for group in _group_linear_layers(parent):
            projection = FusedProjection(
                [linear.weight for linear in group.values()], loader, lm_head in group.values()
            )
            for index, (name, linear) in enumerate(group.items()):
                setattr(parent, name, Int8Linear(linear, projection, index))
    embeddings = {module: module.weight.data for module in model.modules() if isinstance(module, nn.Embedding)}
    for embedding in embeddings:
        del embedding.weight
    model.float()
    for embedding, weight in embeddings.items():  # only the rows that are looked up are read and upcast
        embedding.register_buffer("weight", weight)
        embedding.register_forward_hook(lambda _module, _inputs, output: output.to(torch.float32))


def _group_linear_layers(parent: nn.Module) -> Iterator[dict[str, nn.Linear]]:
    """Yield the quantizable linear layers of `parent` by name, in groups that can be fused."""
    layers = {
        name: child
        for name, child in parent.named_children()
        if type(child) is nn.Linear and name not in _ROUTER_NAMES and child.in_features % 2 == 0
    }
    for names in _FUSED_NAMES:
        if set(names) <= set(layers) and len({layers[name].in_features for name in names}) == 1:
            yield {name: layers.pop(name) for name in names}
    yield from ({name: layer} for name, layer in layers.items())
