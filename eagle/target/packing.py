"""Fuses the linear layers that read the same input, and on a CPU packs their weights."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

LINEARS = (nn.Linear, Conv1D)


def fuse(linears: Sequence[nn.Module], lossy: bool = False) -> nn.Module:
    """One layer whose output is theirs side by side. `lossy` lets a CPU round the weights to 16 bits."""
    weights = [_weight(linear) for linear in linears]
    weight, bias = torch.cat(weights), None
    if any(linear.bias is not None for linear in linears):
        bias = torch.cat([_bias(linear, part) for linear, part in zip(linears, weights, strict=True)])
    if weight.is_cpu:
        from eagle.native.layers import PackedLinear

        return PackedLinear(weight, bias, lossy)
    return _plain_linear(weight, bias)


def _plain_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True)
    return layer.requires_grad_(False)


def _weight(linear: nn.Module) -> Tensor:
    weight = linear.get_parameter("weight").detach()
    return weight.T if isinstance(linear, Conv1D) else weight


def _bias(linear: nn.Module, weight: Tensor) -> Tensor:
    return weight.new_zeros(len(weight)) if linear.bias is None else linear.get_parameter("bias").detach()


class _First(nn.Module):
    """Stands in for the first of several fused layers: computes them all, and leaves the rest waiting."""

    def __init__(self, fused: nn.Module, sizes: list[int], waiting: list[Tensor]) -> None:
        super().__init__()
        self.fused, self.sizes, self.waiting = fused, sizes, waiting

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.fused(x).split(self.sizes, -1)
        self.waiting[:] = rest
        return first


class _Next(nn.Module):
    def __init__(self, waiting: list[Tensor]) -> None:
        super().__init__()
        self.waiting = waiting

    def forward(self, x: Tensor) -> Tensor:
        return self.waiting.pop(0)


def pack_linears(root: nn.Module, run: Callable[[], object], lossy: bool = False) -> list[str]:
    """Pack the linear layers under `root` in place, and say what was done.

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

    done = set()
    for (parent, _), group in groupby(calls, lambda call: (call[0], id(call[2]))):
        linears = {name: getattr(parent, name) for _, name, _ in group}
        fused, waiting = fuse(list(linears.values()), lossy), list[Tensor]()
        sizes = [len(_weight(linear)) for linear in linears.values()]
        stand_ins = [_First(fused, sizes, waiting), *(_Next(waiting) for _ in sizes[1:])] if sizes[1:] else [fused]
        for name, stand_in in zip(linears, stand_ins, strict=True):
            setattr(parent, name, stand_in)
        done.add(f"packed {fused.bits}-bit weights" if hasattr(fused, "bits") else "fused projections")
    return sorted(done)
