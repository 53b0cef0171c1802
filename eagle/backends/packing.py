"""Fuses the linear layers that read the same input, and packs their weights for our own kernels."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from eagle.backends.stored import StoredLinear

LINEAR_TYPES = (nn.Linear, Conv1D, StoredLinear)
TRIM_BYTES = 2**24


class LinearCall(NamedTuple):
    parent: nn.Module
    name: str
    input: Tensor


@contextmanager
def watch_linears(root: nn.Module) -> Iterator[list[LinearCall]]:
    """Yields a list that gets each call of a linear layer under `root`."""
    calls: list[LinearCall] = []

    def note(parent: nn.Module, name: str, _: nn.Module, args: tuple) -> None:
        calls.append(LinearCall(parent, name, args[0]))

    with ExitStack() as hooks:
        for parent in root.modules():
            for name, child in parent.named_children():
                if type(child) in LINEAR_TYPES:
                    hooks.enter_context(child.register_forward_pre_hook(partial(note, parent, name)))
        yield calls


def pack_linears(calls: list[LinearCall], undo: ExitStack, quantized: bool, reused: bool) -> list[str]:
    """Replace the linear layers that were called, and say what was done. `undo` gets what puts them back.

    Siblings that were called one after another on the same tensor (query, key and value; gate and up) are fused,
    whatever their names. `quantized` and `reused` are those of `PackedLinear`.
    """
    done = set()
    untrimmed = 0
    groups = [list(group) for _, group in groupby(calls, lambda call: (call.parent, id(call.input)))]
    # The largest go first, since a layer is in memory twice while it is packed.
    groups.sort(key=lambda group: -max(_weight(getattr(call.parent, call.name)).numel() for call in group))
    for group in groups:
        parent = group[0].parent
        called = {call.name: getattr(parent, call.name) for call in group}
        linears = {name: layer for name, layer in called.items() if type(layer) in LINEAR_TYPES}  # not yet replaced
        weights = [_weight(linear) for linear in linears.values()]
        if not weights or (len(weights) == 1 and not weights[0].is_cpu and not quantized):
            continue
        fused = _fuse(weights, [linear.bias for linear in linears.values()], quantized, reused)
        replacements = FusedPart.split(fused, [len(weight) for weight in weights]) if len(weights) > 1 else [fused]
        for (name, linear), replacement in zip(linears.items(), replacements, strict=True):
            setattr(parent, name, replacement)
            undo.callback(setattr, parent, name, linear)
            if isinstance(linear, StoredLinear):
                linear.release()
        untrimmed += sum(weight.nbytes for weight in weights if weight.is_cpu)
        if untrimmed > TRIM_BYTES:
            # Small objects come to lie between packing's temporaries, so that glibc neither reuses nor returns those.
            ctypes.CDLL(None).malloc_trim(0)
            untrimmed = 0
        done.add(f"packed {fused.bits}-bit weights" if hasattr(fused, "bits") else "fused projections")
    return sorted(done)


class FusedPart(nn.Module):
    """Stands in for one of several fused layers.

    The first to be called on an input computes all their outputs, and the others take theirs from that. A part that is
    called on another input computes afresh, so the result never depends on the order of calls.
    """

    def __init__(self, fused: nn.Module, sizes: list[int], index: int, latest: list[Tensor]) -> None:
        super().__init__()
        self.fused = fused
        self.sizes = sizes
        self.index = index
        self.latest = latest  # shared by the parts: an input, and then each part's output for it

    @classmethod
    def split(cls, fused: nn.Module, sizes: list[int]) -> list[nn.Module]:
        latest: list[Tensor] = []
        return [cls(fused, sizes, index, latest) for index in range(len(sizes))]

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], for code that reads a layer's weight."""
        return torch.as_tensor(self.fused.weight).split(self.sizes)[self.index]

    def forward(self, x: Tensor) -> Tensor:
        if self.index == 0 or not self.latest or self.latest[0] is not x:
            self.latest[:] = [x, *self.fused(x).split(self.sizes, -1)]
        output = self.latest[1 + self.index]
        if self.index == len(self.sizes) - 1:
            self.latest.clear()
        return output


def _fuse(weights: Sequence[Tensor], biases: Sequence[Tensor | None], quantized: bool, reused: bool) -> nn.Module:
    """One layer whose output is that of several, side by side."""
    weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    bias = None
    if any(part is not None for part in biases):
        parts = zip(weights, biases, strict=True)
        bias = torch.cat([own.new_zeros(len(own)) if part is None else part.detach() for own, part in parts])
    if not weight.is_cpu and not quantized:
        return plain_linear(weight, bias)
    if not weight.is_cpu:
        from eagle.backends.cuda.linear import Int8Linear

        return Int8Linear(weight, bias)
    from eagle.backends.cpu.modules import PackedLinear

    return PackedLinear(weight, bias, quantized, reused)


def plain_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    tensors = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    layer.load_state_dict(tensors, assign=True)
    return layer.requires_grad_(False)


def _weight(linear: nn.Module) -> Tensor:
    """[outputs, inputs]."""
    if isinstance(linear, StoredLinear):
        return linear.stored
    weight = linear.get_parameter("weight").detach()
    return weight.T if isinstance(linear, Conv1D) else weight
