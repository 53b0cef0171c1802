"""Fused, pre-packed linear layers for x86 CPUs.

Stock `F.linear` nearly doubles in cost from one row to four, which cancels speculation. With weights
packed once, a small tree costs about what a single token does. All use of torch's private packed
operators is in this file.
"""

import platform
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from eagle.target.compiling import make_handle

LINEARS = (nn.Linear, Conv1D)
HAS_KERNELS = (
    platform.machine() in ("x86_64", "AMD64")
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and torch.backends.mkldnn.is_available()
)


def supports(module: nn.Module) -> bool:
    """Whether this CPU has the kernels, and every weight is a plain fp32 tensor in its memory."""
    return HAS_KERNELS and all(
        type(p) is nn.Parameter and p.is_cpu and p.dtype == torch.float32 for p in module.parameters()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without gradients. In fp32 it goes through oneDNN, which on AMD CPUs is twice as fast as MKL."""
    if HAS_KERNELS and x.is_cpu and x.dtype == torch.float32 and x.numel():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class PackedLinear(nn.Module):
    """Linear layers that read the same input, as one product in fp32 arithmetic.

    Weights are held in 16 bits where that changes them by less than fp32 rounding does, as with a bf16
    checkpoint, or where `lossy` allows it. Otherwise they stay fp32.
    """

    def __init__(self, linears: Sequence[nn.Module], lossy: bool = False) -> None:
        super().__init__()
        weights = [_weight(linear) for linear in linears]
        self.sizes = [len(weight) for weight in weights]
        weight, bias = torch.cat(weights).contiguous(), None
        if any(linear.bias is not None for linear in linears):
            bias = torch.cat([_bias(linear, size) for linear, size in zip(linears, self.sizes, strict=True)])
        error = (weight - weight.half()).norm() / weight.norm().clamp(min=1e-30)
        has_fp16 = "fbgemm" in torch.backends.quantized.supported_engines
        self.bits = 16 if has_fp16 and error <= (1e-2 if lossy else 2**-24) else 32
        self.multiply = _pack_fp16(weight, bias) if self.bits == 16 else _pack_fp32(weight, bias)
        self.handle, self.out_features = make_handle(self.multiply), len(weight)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.drafthead.linear(x, self.handle, self.out_features)
        return self.multiply(x)


def _weight(linear: nn.Module) -> Tensor:
    weight = linear.get_parameter("weight").detach()
    return weight.T if isinstance(linear, Conv1D) else weight


def _bias(linear: nn.Module, size: int) -> Tensor:
    return torch.zeros(size) if linear.bias is None else linear.get_parameter("bias").detach()


def _pack_fp16(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16
    return lambda x: multiply(x, packed)


def _pack_fp32(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


class _First(nn.Module):
    """Stands in for the first of several fused layers: computes them all, and leaves the rest waiting."""

    def __init__(self, fused: PackedLinear, waiting: list[Tensor]) -> None:
        super().__init__()
        self.fused, self.waiting = fused, waiting

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.fused(x).split(self.fused.sizes, -1)
        self.waiting[:] = rest
        return first


class _Next(nn.Module):
    def __init__(self, waiting: list[Tensor]) -> None:
        super().__init__()
        self.waiting = waiting

    def forward(self, x: Tensor) -> Tensor:
        return self.waiting.pop(0)


def pack_linears(root: nn.Module, run: Callable[[], object], lossy: bool = False) -> list[str]:
    """Pack the linear layers under `root` in place, and say in which precisions.

    `run` makes one pass. Siblings that it calls one after another on the same tensor (query, key and
    value; gate and up) are fused, whatever their names.
    """
    calls: list[tuple[nn.Module, str, Tensor]] = []

    def record(parent: nn.Module, name: str, _: nn.Module, args: tuple) -> None:
        calls.append((parent, name, args[0]))

    hooks = [
        child.register_forward_pre_hook(partial(record, parent, name))
        for parent in root.modules()
        for name, child in parent.named_children()
        if type(child) in LINEARS
    ]
    run()
    for hook in hooks:
        hook.remove()

    bits = set()
    for (parent, _), group in groupby(calls, lambda call: (call[0], id(call[2]))):
        names = [name for _, name, _ in group]
        fused = PackedLinear([getattr(parent, name) for name in names], lossy)
        waiting: list[Tensor] = []
        stand_ins = [_First(fused, waiting), *(_Next(waiting) for _ in names[1:])] if names[1:] else [fused]
        for name, stand_in in zip(names, stand_ins, strict=True):
            setattr(parent, name, stand_in)
        bits.add(fused.bits)
    return [f"packed {count}-bit weights" for count in sorted(bits)]
