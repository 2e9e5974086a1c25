"""Quantize weights and activations to 8 bits, and multiply them with oneDNN.

Two transformations that leave the product unchanged remove outliers first, so that one scale for each token and one
for each output channel are accurate enough. The norm of each weight column moves into the activations, whose largest
channels tend to meet small weights. Then both operands are rotated by a block-diagonal Hadamard matrix.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_ROTATION_SIZE = 64
_ZERO_POINT = 128  # the kernels take unsigned activations
_CHUNK_ELEMENTS = 2**18
_MIN_MAGNITUDE = 1e-30  # gives a row of zeros a finite scale
_WEIGHT_ZERO_POINT = torch.zeros(1, dtype=torch.long)
_CONVOLUTION_GEOMETRY = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation, groups
# The output scale, zero point and dtype, and no fused operation.
_FLOAT_OUTPUT = (1.0, 0, torch.float32, "none", list[float](), "")

Int8Kernel = Callable[[Tensor], Tensor]  # maps uint8 [tokens, in_features] to float32 [tokens, out_features]


class QuantizedWeight(NamedTuple):
    """A weight matrix with normalized columns, rotated and rounded to int8."""

    values: Tensor  # int8 [out_features, in_features]
    row_scales: Tensor  # float32 [out_features]
    column_norms: Tensor  # float32 [in_features]; the activations are multiplied by these


def quantize_weights(weights: Sequence[Tensor]) -> QuantizedWeight:
    """Quantize `weights`, each [out_features, in_features], as one matrix with their rows concatenated.

    Without VNNI, x86 adds the products of two adjacent columns in saturating 16-bit arithmetic, which is exact only if
    the two weights sum to at most 128 in magnitude. Bounding that sum, and not each weight to 7 bits, reduces the
    rounding error by a third. Every processor uses the same values.
    """
    column_count, chunks = weights[0].shape[1], split_into_chunks(weights)
    squares = torch.zeros(column_count)
    for chunk in chunks:
        squares += chunk.to(torch.float32, copy=True).square_().sum(0)
    column_norms = squares.clamp_(min=_MIN_MAGNITUDE).sqrt_()
    row_counts = list(map(len, chunks))
    values, row_scales = torch.empty(sum(row_counts), column_count, dtype=torch.int8), torch.empty(sum(row_counts))
    for chunk, chunk_values, chunk_scales in zip(
        chunks, values.split(row_counts), row_scales.split(row_counts), strict=True
    ):
        rotated = _rotate_rows(chunk.to(torch.float32, copy=True).div_(column_norms))
        pair_sums = rotated[:, 0::2] + rotated[:, 1::2]
        scales = torch.maximum(_compute_row_magnitudes(rotated), _compute_row_magnitudes(pair_sums)) / 127
        chunk_values.copy_(rotated.div_(scales).round_())  # rounding adds at most 1 to a pair's sum
        chunk_scales.copy_(scales[:, 0])
    return QuantizedWeight(values, row_scales, column_norms)


def split_into_chunks(weights: Sequence[Tensor]) -> list[Tensor]:
    """Return views of consecutive rows of `weights`, each small enough for its float32 copy to fit the CPU cache."""
    return [chunk for weight in weights for chunk in weight.split(max(1, _CHUNK_ELEMENTS // weight.shape[1]))]


def quantize_activations(inputs: Tensor, column_norms: Tensor) -> tuple[Tensor, Tensor]:
    """Return `inputs`, [tokens, in_features], for a weight with `column_norms`: uint8 values and [tokens, 1] scales."""
    rotated = _rotate_rows(inputs * column_norms)
    scales = _compute_row_magnitudes(rotated).div_(127)
    # Only the conversion to int8 is vectorized. Flipping the sign bit then adds the zero point.
    return rotated.div_(scales).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(_ZERO_POINT), scales


def create_kernel(values: Tensor, scales: Tensor) -> Int8Kernel:
    """Pack the int8 `values` and their row `scales` for the faster kernel on this processor."""
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx_vnni") or capabilities.get("avx512_vnni")
    create = create_convolution_kernel if capabilities.get("avx2") and not has_vnni else create_matmul_kernel
    return create(values, scales)


def create_matmul_kernel(values: Tensor, scales: Tensor) -> Int8Kernel:
    """Return oneDNN's matrix multiplication by `values` and `scales`, which uses VNNI or AMX where present."""
    packed = torch.ops.onednn.qlinear_prepack(values, None)
    return lambda inputs: torch.ops.onednn.qlinear_pointwise.default(
        inputs, 1.0, _ZERO_POINT, packed, scales, _WEIGHT_ZERO_POINT, None, *_FLOAT_OUTPUT
    )


def create_convolution_kernel(values: Tensor, scales: Tensor) -> Int8Kernel:
    """Return the multiplication by `values` and `scales` as a 1x1 convolution over a row of tokens.

    Without VNNI, oneDNN's matrix multiplication repacks the weight in every call, and its convolution does not.
    That makes the convolution twice as fast at 16 tokens, and four times at one.
    """
    out_features, in_features = values.shape
    packed = torch.ops.onednn.qconv_prepack(
        values[:, :, None, None], scales, 1.0, _ZERO_POINT, *_CONVOLUTION_GEOMETRY, [1, in_features, 1, 64]
    )

    def multiply_inputs(inputs: Tensor) -> Tensor:
        image = inputs.view(1, 1, -1, in_features).permute(0, 3, 1, 2)  # channels last, so nothing is copied
        outputs = torch.ops.onednn.qconv_pointwise.default(
            image, 1.0, _ZERO_POINT, packed, scales, _WEIGHT_ZERO_POINT, None, *_CONVOLUTION_GEOMETRY, *_FLOAT_OUTPUT
        )
        return outputs.permute(0, 2, 3, 1).reshape(-1, out_features)

    return multiply_inputs


@cache
def is_int8_supported() -> bool:
    """Return whether this build of torch has an int8 kernel that is exact on the largest operands."""
    values = torch.tensor([[127, 1], [-64, -64], [127, -127], [0, 127]], dtype=torch.int8).repeat(16, 32)
    inputs = torch.tensor([[255, 255], [1, 255], [255, 1], [128, 1]], dtype=torch.uint8).repeat(1, 32)
    try:
        outputs = create_kernel(values, torch.ones(len(values)))(inputs)
    except (AttributeError, RuntimeError):  # torch lacks the operator, or oneDNN lacks a kernel for the processor
        return False
    return torch.equal(outputs, (inputs.float() - _ZERO_POINT) @ values.float().T)


def _rotate_rows(rows: Tensor) -> Tensor:
    size = math.gcd(rows.shape[1], _ROTATION_SIZE)
    return (rows.reshape(-1, size) @ _create_hadamard_matrix(size)).view(rows.shape)


@cache
def _create_hadamard_matrix(size: int) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs) / math.sqrt(size)


def _compute_row_magnitudes(rows: Tensor) -> Tensor:
    # Two reductions are faster than `abs().amax()`, and ten times faster than `aminmax`.
    return torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_()).clamp_(min=_MIN_MAGNITUDE)
