"""Watches a pass over one token, and notes each of torch's operations as steps.

Outside attention a transformer treats every token alike, so these steps serve a pass of any size. Views cost
nothing: they are only the offsets and strides of later steps. Integers, such as token ids, are held as floats.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from eagle.attention.layout import LayerSpec
from eagle.native.layers import PackedLinear, attention_step
from eagle.native.runtime import empty
from eagle.native.steps import Op

aten = torch.ops.aten


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    centred = x - (mean := x.mean(list(range(-len(shape), 0)), keepdim=True))
    scale = (centred.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    normed = centred * scale if weight is None else centred * scale * weight
    return normed if bias is None else normed + bias, mean, scale


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * ((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi)).sigmoid()
    return x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)


def _mean(x: Tensor, dims: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return x.sum(dims, keepdim) / math.prod(x.shape[dim] for dim in dims) if dims and not dtype else NotImplemented


def _power(x: Tensor, exponent: Any) -> Any:
    powers = {2: lambda: x * x, 3: lambda: x * x * x, -0.5: x.rsqrt}
    return powers[exponent]() if isinstance(exponent, int | float) and exponent in powers else NotImplemented


# Operations in terms of others, which have steps.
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
    aten.bmm: lambda a, b: a * b if a.shape[-1] == 1 else NotImplemented,  # rotary angles are an outer product
}
BINARY = {aten.add: Op.ADD, aten.mul: Op.MULTIPLY, aten.div: Op.DIVIDE, aten.maximum: Op.LARGER}
BINARY |= {aten.add_: Op.ADD, aten.mul_: Op.MULTIPLY, aten.div_: Op.DIVIDE}
UNARY = {aten.rsqrt: Op.RSQRT, aten.sigmoid: Op.SIGMOID, aten.erf: Op.ERF, aten.cos: Op.COS, aten.sin: Op.SIN}
UNARY |= {aten.clone: Op.COPY, aten._to_copy: Op.COPY}


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass
class Note:
    """A step whose operands are still tensors, each [rows, size] or laid out as its op says."""

    operands: dict[str, Tensor]
    fields: dict[str, Any] = field(default_factory=dict)
    unknown: str | None = None  # the operation, if it has no step


class Recorder(TorchDispatchMode):
    """Notes keep their tensors alive, so a storage's address names it for as long as the recording lasts."""

    def __init__(self, inputs: Sequence[Tensor], specs: Sequence[LayerSpec]) -> None:
        super().__init__()
        self.notes: list[Note] = []
        self.varying = set(map(storage, inputs))  # the rest is the same for every token
        self._layers = enumerate(specs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        varying = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and self._varies(leaf)]
        if not varying:
            return func(*args, **kwargs)
        with self:
            rewritten = REWRITES.get(func.overloadpacket, func.decompose)(*args, **kwargs)
        if rewritten is not NotImplemented:
            return rewritten
        result = func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not outputs and any(note.fields.get("op") == Op.PRODUCT for note in self.notes):
            # Before the first layer, a model looks at its inputs only to warn, or to find them within its context.
            raise NotImplementedError("its code branches on what it has computed")
        is_view = not func._schema.is_mutable and all(map(self._varies, outputs))
        if not is_view and not self._translate(func.overloadpacket, args, kwargs, result):
            for out, source in product(outputs, varying):
                self._note(Note({"out": out, "a": source}, unknown=str(func)))
        return result

    def linear(self, module: nn.Module, args: tuple, out: Tensor) -> None:
        """A forward hook."""
        if isinstance(module, PackedLinear):
            with _disable_current_modes():
                self._note(Note({"out": out, "a": self._dense(args[0])}, module.step()))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer, spec = next(self._layers)
        with _disable_current_modes():
            step, out = attention_step(spec, query.shape[2], layer), torch.zeros_like(query).contiguous()
            self._note(Note({"a": self._dense(key), "b": self._dense(value)}, step | {"op": Op.REMEMBER}))
            self._note(Note({"out": out, "a": self._dense(query)}, step))
        return out

    def copy(self, out: Tensor, source: Tensor) -> None:
        self._elementwise(Op.COPY, out, source, source)

    def _translate(self, op: Any, args: tuple, kwargs: dict[str, Any], out: Any) -> bool:
        if not isinstance(out, Tensor) or out.dtype not in (torch.float32, torch.int64):
            return False
        first = args[0]
        if op in BINARY and not kwargs and (out is not first or self._varies(out)):
            self._elementwise(BINARY[op], out, *args)
        elif op in UNARY and (out.is_floating_point() or not first.is_floating_point()):
            self._elementwise(UNARY[op], out, first, first)
        elif op == aten.cat:
            parts, dim = [part for part in first if part.numel()], args[1] if args[1:] else 0
            for place, part in zip(out.split([part.shape[dim] for part in parts], dim), parts, strict=True):
                self.copy(place, part)
        elif op == aten.sum and args[1:] and list(args[1]) in ([-1], [first.dim() - 1]) and out.is_contiguous():
            rows = self._dense(first).view(-1, first.shape[-1])
            self._note(
                Note({"out": out.view(-1, 1), "a": rows}, {"op": Op.SUM, "rows": len(rows), "size": rows.shape[1]})
            )
        elif op == aten.embedding and not self._varies(first) and first.is_contiguous() and args[1].numel() == 1:
            fields = {"op": Op.EMBED, "rows": len(first), "size": first.shape[1]}
            self._note(Note({"out": out, "a": args[1], "b": first}, fields))
        else:
            return False
        return True

    def _elementwise(self, op: Op, out: Tensor, a: Any, b: Any) -> None:
        if not out.numel():
            return
        parts = _as_rows([out, self._broadcast(a, out), self._broadcast(b, out)])
        for index in product(*map(range, parts[0].shape[:-2])):
            place, *sources = (part[index] for part in parts)
            fields = {"rows": place.shape[0], "size": place.shape[1]}
            for number, source in enumerate(sources):
                if source.stride(1) == 0 and source.shape[1] > 1:
                    sources[number] = empty(*source.shape)
                    self._note(Note({"out": sources[number], "a": source}, fields | {"op": Op.FILL}))
            self._note(Note({"out": place, "a": sources[0], "b": sources[1]}, fields | {"op": op}))

    def _broadcast(self, value: Any, like: Tensor) -> Tensor:
        if isinstance(value, Tensor) and self._varies(value):
            return value.expand(like.shape)
        return torch.as_tensor(value, dtype=torch.float32).expand(like.shape).contiguous()

    def _dense(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        self.copy(dense := empty(*tensor.shape), tensor)
        return dense

    def _varies(self, tensor: Tensor) -> bool:
        return storage(tensor) in self.varying

    def _note(self, note: Note) -> None:
        self.notes.append(note)
        if "out" in note.operands and note.operands["out"].numel():
            self.varying.add(storage(note.operands["out"]))


def _as_rows(tensors: list[Tensor]) -> list[Tensor]:
    """Tensors of one shape, as [..., rows, size] with runs as long as all allow. A run may also repeat one number."""
    dims: list[list[int]] = []  # the innermost first: a size, then each tensor's stride
    for size, *strides in reversed(list(zip(tensors[0].shape, *(t.stride() for t in tensors), strict=True))):
        if dims and strides == [stride * dims[-1][0] for stride in dims[-1][1:]]:
            dims[-1][0] *= size
        elif size > 1:
            dims.append([size, *strides])
    single = [1] * (1 + len(tensors))
    if not dims or max(dims[0][1:]) > 1:
        dims.insert(0, single)
    shape, *strides = zip(*reversed(dims + [single] * (2 - len(dims))), strict=True)
    return [tensor.as_strided(shape, stride) for tensor, stride in zip(tensors, strides, strict=True)]
