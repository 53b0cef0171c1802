"""Operations that have no step of their own, written with others that have. NotImplemented declines a case."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    scale = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    normed = centred * scale
    if weight is not None:
        normed = normed * weight
    if bias is not None:
        normed = normed + bias
    return normed, mean, scale


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * ((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi)).sigmoid()
    return x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)


def _mean(x: Tensor, dims: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not dims or dtype:
        return NotImplemented
    return x.sum(dims, keepdim) / math.prod(x.shape[dim] for dim in dims)


def _power(x: Tensor, exponent: Any) -> Any:
    powers = {2: lambda: x * x, 3: lambda: x * x * x, -0.5: x.rsqrt}
    if isinstance(exponent, int | float) and exponent in powers:
        return powers[exponent]()
    return NotImplemented


def _outer_product(a: Tensor, b: Tensor) -> Any:
    """Rotary angles are computed as a matrix product of this kind."""
    return a * b if a.shape[-1] == 1 else NotImplemented


REWRITES: dict[Any, Callable] = {
    aten.neg: lambda x: x * -1,
    aten.sub: lambda a, b, alpha=1: a + b * -alpha,
    aten.silu: lambda x: x * x.sigmoid(),
    aten.tanh: lambda x: (x * 2).sigmoid() * 2 - 1,
    aten.relu: lambda x: x.maximum(torch.zeros((), dtype=x.dtype)),
    aten.gelu: _gelu,
    aten.pow: _power,
    aten.native_layer_norm: _layer_norm,
    aten.mean: _mean,
    aten.stack: lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    aten.bmm: _outer_product,
}
