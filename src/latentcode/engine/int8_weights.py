"""Load a checkpoint's weights as int8, from the weight cache or by quantizing them one at a time."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from latentcode.engine.checkpoint import Checkpoint
from latentcode.engine.int8_kernel import QuantizedWeight, quantize_weights, split_into_chunks
from latentcode.jobs.cache import DiskCache
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.weight_cache import WeightCache

INT8_FORMAT_VERSION = 2  # increment when the quantization changes, to invalidate cached weights and results


class Int8WeightLoader:
    """Returns the quantized form of parameters of `model`, which was loaded from `checkpoint`."""

    def __init__(self, checkpoint: Checkpoint, model: nn.Module) -> None:
        self._checkpoint = checkpoint
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}

    def load_quantized(self, weights: Sequence[Tensor]) -> QuantizedWeight:
        """Return the parameters `weights` quantized as one matrix."""
        key, cache = self._compute_key(weights), WeightCache()
        if arrays := cache.get(key):
            return QuantizedWeight(**{name: torch.from_numpy(array) for name, array in arrays.items()})
        quantized = quantize_weights(list(map(self._map_weight, weights)))
        cache.put(key, {name: tensor.numpy() for name, tensor in quantized._asdict().items()})
        return quantized

    def multiply_unquantized(self, weights: Sequence[Tensor], vector: Tensor) -> Tensor:
        """Return the product of the parameters `weights` and `vector`, cached so that a later run reads no weights."""
        key, cache = self._compute_key(weights, vector.numpy().tobytes()), DiskCache("results")
        if data := cache.get(key):
            return torch.frombuffer(bytearray(data), dtype=torch.float32)
        chunks = split_into_chunks(list(map(self._map_weight, weights)))
        product = torch.cat([chunk.float() @ vector for chunk in chunks])
        cache.put(key, product.numpy().tobytes())
        return product

    def _compute_key(self, weights: Sequence[Tensor], *parts: bytes) -> str:
        names = [self._names[id(weight)] for weight in weights]
        return compute_digest(INT8_FORMAT_VERSION, self._checkpoint.identity, names, *parts)

    @cached_property
    def _paths(self) -> dict[str, Path]:
        files = self._checkpoint.directory.glob("*.safetensors")
        return {name: path for path in files for name in safe_open(path, "pt").keys()}  # noqa: SIM118

    def _map_weight(self, weight: Tensor) -> Tensor:
        """Return `weight` in a memory map of its own, or `weight` itself if transformers renamed or converted it.

        Pages that are read through the model's map of the checkpoint would stay resident for the model's lifetime.
        """
        if path := self._paths.get(name := self._names[id(weight)]):
            stored = safe_open(path, "pt").get_tensor(name)
            if (stored.shape, stored.dtype) == (weight.shape, weight.dtype) and torch.equal(stored[1:2], weight[1:2]):
                return stored
        return weight.data
