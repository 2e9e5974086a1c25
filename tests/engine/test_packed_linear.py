import platform

import pytest
import tiny
import torch

from latentcode.engine.capture import capture_activations
from latentcode.engine.model_runner import ModelRunner
from latentcode.engine.packed_linear import PackedLinear
from latentcode.engine.passages import Passage, Taps

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="weights are packed on x86 only")


def get_kernel_name(layer):
    return type(layer.kernel).__name__


@pytest.mark.parametrize(
    ("saved_dtype", "scale", "kernel_name"),
    [
        (torch.bfloat16, 1, "_FbgemmKernel"),
        (torch.float16, 1, "_FbgemmKernel"),
        (torch.float32, 1, "_OneDnnKernel"),
        (torch.bfloat16, 1e-6, "_OneDnnKernel"),
        (torch.bfloat16, 1e6, "_OneDnnKernel"),
    ],
)
def test_weight_is_compressed_only_if_outputs_and_gradients_stay_exact(saved_dtype, scale, kernel_name):
    torch.manual_seed(0)
    linear = torch.nn.Linear(70, 45).requires_grad_(False)
    linear.weight.data = (scale * torch.randn(45, 70)).to(saved_dtype).float()
    linear.bias.data *= scale
    layer, inputs = PackedLinear(linear), torch.randn(2, 9, 70, requires_grad=True)
    layer(inputs.detach())
    layer.compress_weight()
    assert get_kernel_name(layer) == kernel_name
    torch.testing.assert_close(layer.weight, linear.weight, atol=2**-25, rtol=0)
    for function in (
        lambda module: module(inputs),
        lambda module: torch.autograd.grad(module(inputs).sum(), inputs)[0],
    ):
        torch.testing.assert_close(function(layer) / scale, function(linear) / scale, atol=2e-5, rtol=0)


def test_weights_are_compressed_only_after_the_break_even_token_count():
    runner = ModelRunner(tiny.create_model("llama").bfloat16().float())
    passage = Passage(list(range(5, 105)), ((0, 100),), (1, 100))
    [(_, before)] = capture_activations(runner, [passage], Taps((3,)))
    assert get_kernel_name(runner.model.lm_head) == "_OneDnnKernel"
    for _ in range(20):
        [(_, after)] = capture_activations(runner, [passage], Taps((3,)))
    assert get_kernel_name(runner.model.lm_head) == "_FbgemmKernel"
    torch.testing.assert_close(vars(after), vars(before), atol=1e-4, rtol=0)
