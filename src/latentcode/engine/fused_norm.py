"""Replace transformers' RMS norms, which launch eight GPU kernels each, with torch's fused one."""

import inspect
from functools import partial

import torch
from torch import nn
from torch.nn.functional import rms_norm

_TOLERANCE = 0.01  # relative; the original rounds to bfloat16 twice, and the fused kernel once


@torch.inference_mode()
def fuse_rms_norms(model: nn.Module) -> None:
    """Make each RMS norm of `model` call `rms_norm`, if that gives its output on large and on small inputs."""
    for module in model.modules():
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if not (type(module).__name__.endswith("RMSNorm") and epsilon and weight is not None and weight.ndim == 1):
            continue
        if len(inspect.signature(module.forward).parameters) != 1:
            continue
        fused = partial(rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)
        # The nonzero mean detects centering, and the second row detects a different use of epsilon.
        states = torch.outer(torch.tensor([1.0, epsilon**0.5]), torch.linspace(-1, 2, len(weight))).to(weight)[None]
        actual, expected = fused(states), module(states)
        if (
            actual.dtype == expected.dtype
            and (actual - expected).float().norm() <= _TOLERANCE * expected.float().norm()
        ):
            module.forward = fused
