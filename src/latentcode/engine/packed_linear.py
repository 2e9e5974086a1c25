"""Fast linear layers for x86 CPUs. Each layer's weight is packed once, not in every matrix multiplication."""

import platform
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_EXTRA_MANTISSA_BITS = 0x1FFF  # the mantissa bits of a float32 that a float16 lacks


class _OneDnnKernel:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._weight.is_mkldnn:  # on first use, so layers that a job never reaches cost nothing
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 64)
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, None, "none", [], "")

    def unpack_weight(self) -> Tensor:
        return self._weight.to_dense()


class _FbgemmKernel:
    """float16 weights with float32 arithmetic. Decoding is memory-bound, so this doubles its speed."""

    def __init__(self, weight: Tensor) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, None)

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)

    def unpack_weight(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]

    @staticmethod
    def can_represent(weight: Tensor) -> bool:
        """Return whether float16 represents `weight` losslessly, as for most checkpoints saved in 16 bits."""
        available = torch.backends.quantized.engine in ("x86", "fbgemm")
        if not (available and hasattr(torch.ops.quantized, "linear_dynamic_fp16") and weight.dtype == torch.float32):
            return False
        values = weight.numpy()
        if np.bitwise_or.reduce(values.view(np.uint32), axis=None) & _EXTRA_MANTISSA_BITS:
            return False
        # Only values under 2^-17 are rounded, by at most 2^-25: float32's own error at a magnitude of 2^-4.
        return bool(2**-4 <= max(values.max(), -values.min()) <= torch.finfo(torch.float16).max)


def _create_kernel(weight: Tensor) -> _OneDnnKernel | _FbgemmKernel:
    return _FbgemmKernel(weight) if _FbgemmKernel.can_represent(weight) else _OneDnnKernel(weight)


class PackedLinear(nn.Module):
    """An inference replacement for `linear` that supports gradients with respect to its inputs only."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias
        self.kernel: _OneDnnKernel | _FbgemmKernel = _OneDnnKernel(linear.weight.data)

    def compress_weight(self) -> None:
        """Store the weight in float16 if that is lossless."""
        self.kernel = _create_kernel(self.kernel.unpack_weight())

    @cached_property
    def weight(self) -> Tensor:
        """The unpacked weight. A few models access it directly, as in a mixture-of-experts router."""
        return self.kernel.unpack_weight()

    @cached_property
    def transposed_kernel(self) -> _OneDnnKernel | _FbgemmKernel:
        return _create_kernel(self.kernel.unpack_weight().T.contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _InputGradient.apply(inputs, self) if inputs.requires_grad else self.kernel(inputs)
        return outputs if self.bias is None else outputs + self.bias


class _InputGradient(torch.autograd.Function):
    """The input gradient of a packed kernel, which autograd cannot derive."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: PackedLinear) -> Tensor:
        context.layer = layer
        return layer.kernel(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.transposed_kernel(gradient.contiguous()), None


def pack_linear_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace each `nn.Linear` of `model` with a `PackedLinear`, if the CPU supports that for `dtype`."""
    if not torch.backends.mkldnn.is_available() or platform.machine().lower() not in ("x86_64", "amd64"):
        return
    if dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
            model.set_submodule(name, PackedLinear(model.get_submodule(name)))  # type: ignore[arg-type]


def compress_packed_weights(model: nn.Module) -> None:
    """Store the weights of the packed layers of `model` in float16, where that is lossless."""
    layers = [module for module in model.modules() if isinstance(module, PackedLinear)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(PackedLinear.compress_weight, reversed(layers)))  # the last is the largest
