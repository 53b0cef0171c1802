"""Watches a pass over one token, and notes each of torch's operations as steps.

Outside attention a transformer treats every token alike, so these steps serve a pass of any size. Views cost nothing:
they are only the offsets and strides of later steps. Integers, such as token ids, are held as floats.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from eagle.attention import Attention, LayerSpec
from eagle.backends.cpu.modules import PackedLinear, attention_step
from eagle.backends.cpu.rewrites import REWRITES
from eagle.backends.cpu.runtime import empty
from eagle.backends.cpu.steps import Op, dtype_index

aten = torch.ops.aten

BINARY = {
    aten.add: Op.ADD,
    aten.add_: Op.ADD,
    aten.mul: Op.MULTIPLY,
    aten.mul_: Op.MULTIPLY,
    aten.div: Op.DIVIDE,
    aten.div_: Op.DIVIDE,
    aten.maximum: Op.LARGER,
}
UNARY = {
    aten.rsqrt: Op.RSQRT,
    aten.sigmoid: Op.SIGMOID,
    aten.erf: Op.ERF,
    aten.cos: Op.COS,
    aten.sin: Op.SIN,
    aten.clone: Op.COPY,
    aten._to_copy: Op.COPY,
}


def storage(tensor: Tensor) -> int:
    """Names a tensor's memory. Steps keep their tensors alive, so no address is reused during a recording."""
    return tensor.untyped_storage().data_ptr()


@dataclass
class RecordedStep:
    """A step whose operands are still tensors, each [rows, size] or laid out as its op says."""

    operands: dict[str, Tensor]
    fields: dict[str, Any] = field(default_factory=dict)
    unsupported: str | None = None  # the name of the operation, if it has no step


class Recorder(TorchDispatchMode):
    """While it is active, every operation on what derives from `inputs` is added to `steps`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[RecordedStep] = []
        self.varying = {storage(tensor) for tensor in inputs}  # all other memory is the same for every token
        self._lookups: dict[int, RecordedStep] = {}  # by the storage of their result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        varying_inputs = [tensor for tensor in _tensors_in((args, kwargs)) if self._varies(tensor)]
        if not varying_inputs:
            return func(*args, **kwargs)
        rewrite = REWRITES.get(func.overloadpacket, func.decompose)
        with self:
            rewritten = rewrite(*args, **kwargs)
        if rewritten is not NotImplemented:
            return rewritten

        result = func(*args, **kwargs)
        outputs = _tensors_in(result)
        # Before the first layer, a model looks at its inputs only to warn, or to find them within its context.
        if not outputs and any(step.fields.get("op") == Op.PRODUCT for step in self.steps):
            raise NotImplementedError("its code branches on what it has computed")
        is_view = not func._schema.is_mutable and all(self._varies(output) for output in outputs)
        if not is_view and not self._translate(func.overloadpacket, args, kwargs, result):
            # This matters only if the pass's results turn out to depend on it.
            for output, source in product(outputs, varying_inputs):
                self.add(RecordedStep({"out": output, "a": source}, unsupported=str(func)))
        return result

    def note_linear(self, module: nn.Module, args: tuple, out: Tensor) -> None:
        """A forward hook for all modules."""
        if not isinstance(module, PackedLinear):
            return
        with _disable_current_modes():
            source = self.contiguous(args[0])
            if module.quantized_size:
                integers = empty(module.quantized_size)
                self.add(RecordedStep({"out": integers, "a": source}, module.quantize_step))
                source = integers
            self.add(RecordedStep({"out": out, "a": source}, module.product_step))

    def attention(self, specs: Sequence[LayerSpec]) -> Attention:
        return [_RecordedAttention(self, layer, spec) for layer, spec in enumerate(specs)]

    def copy(self, out: Tensor, source: Tensor) -> None:
        self._elementwise(Op.COPY, out, source, source)

    def contiguous(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        copy = empty(*tensor.shape)
        self.copy(copy, tensor)
        return copy

    def add(self, step: RecordedStep) -> None:
        self.steps.append(step)
        if "out" in step.operands and step.operands["out"].numel():
            self.varying.add(storage(step.operands["out"]))

    def _translate(self, op: Any, args: tuple, kwargs: dict[str, Any], out: Any) -> bool:
        """Add the steps for one of torch's operations, and return whether it has any."""
        first = args[0]
        if op == aten.embedding and not self._varies(first) and first.is_contiguous() and args[1].numel() == 1:
            fields = {"op": Op.EMBED, "rows": len(first), "size": first.shape[1], "dtype": dtype_index(first.dtype)}
            self._lookups[storage(out)] = RecordedStep({"a": args[1], "b": first}, fields)
        if not isinstance(out, Tensor) or out.dtype not in (torch.float32, torch.int64):
            return False
        # A lookup gives fp32, so one in a 16-bit table becomes a step only when its result is widened.
        looked_up = first if op == aten._to_copy and first.itemsize == 2 and first.is_contiguous() else out
        if op in (aten.embedding, aten._to_copy) and (lookup := self._lookups.get(storage(looked_up))):
            self.add(RecordedStep(lookup.operands | {"out": out}, lookup.fields))
            return out.numel() == lookup.fields["size"]
        changes_a_constant = out is first and not self._varies(out)
        if op in BINARY and not kwargs and not changes_a_constant:
            self._elementwise(BINARY[op], out, *args)
        elif op in UNARY and (out.is_floating_point() or not first.is_floating_point()):
            self._elementwise(UNARY[op], out, first, first)
        elif op == aten.cat:
            self._concatenate(out, first, dim=args[1] if len(args) > 1 else 0)
        elif op == aten.sum and len(args) > 1 and list(args[1]) in ([-1], [first.dim() - 1]) and out.is_contiguous():
            runs = self.contiguous(first).view(-1, first.shape[-1])
            fields = {"op": Op.SUM, "rows": len(runs), "size": runs.shape[1]}
            self.add(RecordedStep({"out": out.view(-1, 1), "a": runs}, fields))
        else:
            return False
        return True

    def _concatenate(self, out: Tensor, parts: Sequence[Tensor], dim: int) -> None:
        parts = [part for part in parts if part.numel()]
        places = out.split([part.shape[dim] for part in parts], dim)
        for place, part in zip(places, parts, strict=True):
            self.copy(place, part)

    def _elementwise(self, op: Op, out: Tensor, a: Any, b: Any) -> None:
        if not out.numel():
            return
        operands = _as_runs([out, self._broadcast(a, out), self._broadcast(b, out)])
        outer_sizes = operands[0].shape[:-2]
        for index in product(*(range(size) for size in outer_sizes)):
            place, *sources = (operand[index] for operand in operands)
            fields = {"rows": place.shape[0], "size": place.shape[1]}
            for number, source in enumerate(sources):
                if source.stride(1) == 0 and source.shape[1] > 1:  # each run repeats one number
                    sources[number] = empty(*source.shape)
                    self.add(RecordedStep({"out": sources[number], "a": source}, fields | {"op": Op.FILL}))
            self.add(RecordedStep({"out": place, "a": sources[0], "b": sources[1]}, fields | {"op": op}))

    def _broadcast(self, value: Any, like: Tensor) -> Tensor:
        if isinstance(value, Tensor) and self._varies(value):
            return value.expand(like.shape)
        return torch.as_tensor(value, dtype=torch.float32).expand(like.shape).contiguous()

    def _varies(self, tensor: Tensor) -> bool:
        return storage(tensor) in self.varying


class _RecordedAttention:
    """Stands in for one layer's `CachedAttention`."""

    def __init__(self, recorder: Recorder, layer: int, spec: LayerSpec) -> None:
        self.recorder = recorder
        self.layer = layer
        self.spec = spec

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.write(key, value)
        return self.attend(query)

    def write(self, key: Tensor, value: Tensor) -> None:
        with _disable_current_modes():
            operands = {"a": self.recorder.contiguous(key), "b": self.recorder.contiguous(value)}
            fields = attention_step(self.spec, self.spec.kv_heads, self.layer) | {"op": Op.WRITE_KV}
            self.recorder.add(RecordedStep(operands, fields))

    def attend(self, query: Tensor) -> Tensor:
        with _disable_current_modes():
            out = torch.zeros_like(query).contiguous()
            operands = {"out": out, "a": self.recorder.contiguous(query)}
            self.recorder.add(RecordedStep(operands, attention_step(self.spec, query.shape[2], self.layer)))
        return out


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _as_runs(tensors: list[Tensor]) -> list[Tensor]:
    """Views [..., rows, size] of tensors of one shape, with runs as long as all of them allow.

    A run is consecutive numbers, or one number repeated.
    """
    sizes: list[int] = []  # of the merged dimensions, the innermost first
    strides: list[list[int]] = []  # each tensor's, for each of those
    for dim in reversed(range(tensors[0].dim())):
        size = tensors[0].shape[dim]
        own_strides = [tensor.stride(dim) for tensor in tensors]
        if sizes and own_strides == [stride * sizes[-1] for stride in strides[-1]]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            strides.append(own_strides)

    unit_strides = [1] * len(tensors)
    if not sizes or max(strides[0]) > 1:  # the innermost numbers are not consecutive, so each run has just one
        sizes.insert(0, 1)
        strides.insert(0, unit_strides)
    if len(sizes) == 1:
        sizes.append(1)
        strides.append(unit_strides)
    strides_by_tensor = zip(*reversed(strides), strict=True)
    return [tensor.as_strided(sizes[::-1], own) for tensor, own in zip(tensors, strides_by_tensor, strict=True)]
