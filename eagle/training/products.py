"""fp32 matrix products on a CPU, forward and backward, through the faster of torch's two libraries."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eagle import native


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without gradients. In fp32 it goes through oneDNN, which on AMD CPUs is twice as fast as MKL."""
    if native.AVAILABLE and x.is_cpu and x.dtype == torch.float32 and x.numel():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        return grad_x, linear(grad.flatten(0, -2).T, x.flatten(0, -2).contiguous().T)


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return _Linear.apply(x, layer.weight)


def speed_up_products(module: nn.Module) -> None:
    """For the linear layers without a bias, which are nearly all of a head's."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.bias is None:
            vars(layer)["forward"] = partial(_forward, layer)
