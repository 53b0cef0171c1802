"""torch's operations as calls of NumPy, which on small arrays take a fraction of the time.

Each entry takes the arrays for the results and then the operation's own arguments, with arrays for tensors, and returns
a call that fills the results.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

aten = torch.ops.aten

Call = Callable[[], object]


def bind(func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Call:
    """A call that runs the operation again into the tensors of its `result`."""
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if entry := OPERATIONS.get(func.overloadpacket):
        with suppress(TypeError):  # the entry does not take these arguments, or NumPy has no such dtype
            return entry(*_as_arrays([*outputs, *args]), **{name: _as_arrays(value) for name, value in kwargs.items()})

    def run_in_torch() -> None:
        fresh = func(*args, **kwargs)
        for output, value in zip(outputs, fresh if isinstance(fresh, list | tuple) else [fresh], strict=True):
            output.copy_(value)

    return run_in_torch


def _as_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_arrays(item) for item in value]
    return value.numpy() if isinstance(value, Tensor) else value


def _elementwise(function: np.ufunc) -> Callable[..., Call]:
    def entry(out: np.ndarray, *operands: Any) -> Call:
        if len(operands) != function.nin:
            raise TypeError
        return partial(function, *operands, out=out)

    return entry


def _reduction(function: np.ufunc) -> Callable[..., Call]:
    def entry(out: np.ndarray, x: np.ndarray, dim: int | list[int] | None = None, keepdim: bool = False) -> Call:
        axes = (tuple(dim) or None) if isinstance(dim, list) else dim
        return partial(function.reduce, x, axes, out.dtype, out, keepdims=keepdim)

    return entry


def _copy(out: np.ndarray, x: np.ndarray, *_: Any, **__: Any) -> Call:
    """Any operation that gives the same numbers in the same order, in another shape, layout or dtype."""
    return partial(np.copyto, out.reshape(x.shape), x, "unsafe")


def _index(out: np.ndarray, x: np.ndarray, indices: list[Any]) -> Call:
    place = tuple(slice(None) if index is None else index for index in indices)
    return lambda: out.__setitem__(..., x[place])


def _gather(out: np.ndarray, x: np.ndarray, dim: int, index: np.ndarray) -> Call:
    if out.size == index.shape[dim]:  # one row, as at batch size 1
        row = x[tuple(slice(None) if axis == dim % x.ndim else 0 for axis in range(x.ndim))]
        return partial(row.take, index, None, out, "wrap")
    indices: list[np.ndarray] = list(np.indices(index.shape, sparse=True))
    indices[dim] = index
    return _index(out, x, indices)


def _where(out: np.ndarray, condition: np.ndarray, then: Any, otherwise: Any) -> Call:
    return lambda: out.__setitem__(..., np.where(condition, then, otherwise))


def _clamp(out: np.ndarray, x: np.ndarray, low: Any = None, high: Any = None) -> Call:
    if high is None:
        return partial(np.maximum, x, low, out=out)
    if low is None:
        return partial(np.minimum, x, high, out=out)
    return lambda: np.minimum(np.maximum(x, low), high, out=out)


def _max(values: np.ndarray, indices: np.ndarray, x: np.ndarray, dim: int, keepdim: bool = False) -> Call:
    return lambda: (np.maximum.reduce(x, dim, out=values, keepdims=keepdim), x.argmax(dim, indices, keepdims=keepdim))


def _argsort(out: np.ndarray, x: np.ndarray, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Call:
    reverse = np.negative if x.dtype.kind == "f" else np.invert
    return lambda: out.__setitem__(..., (reverse(x) if descending else x).argsort(dim, "stable"))


def _sort(values: np.ndarray, indices: np.ndarray, x: np.ndarray, dim: int = -1, descending: bool = False) -> Call:
    calls = _argsort(indices, x, dim, descending), _gather(values, x, dim, indices)
    return lambda: [call() for call in calls]


def _pad(out: np.ndarray, x: np.ndarray, widths: list[int], mode: str = "constant", value: Any = None) -> Call:
    """The padding stays as the first run left it."""
    if mode != "constant" or len(widths) != 2 or min(widths) < 0:
        raise TypeError
    return partial(np.copyto, out[..., widths[0] : widths[0] + x.shape[-1]], x)


_ELEMENTWISE = {
    np.add: [aten.add],
    np.subtract: [aten.sub],
    np.multiply: [aten.mul],
    np.divide: [aten.div],
    np.floor_divide: [aten.floor_divide],
    np.maximum: [aten.maximum],
    np.sqrt: [aten.sqrt],
    np.equal: [aten.eq],
    np.not_equal: [aten.ne],
    np.greater: [aten.gt],
    np.greater_equal: [aten.ge],
    np.less: [aten.lt],
    np.bitwise_and: [aten.bitwise_and, aten.__and__],
    np.bitwise_or: [aten.bitwise_or, aten.__or__],
    np.invert: [aten.bitwise_not],
}
OPERATIONS: dict[Any, Callable[..., Call]] = {
    **{op: _elementwise(function) for function, ops in _ELEMENTWISE.items() for op in ops},
    **dict.fromkeys([aten.clone, aten.contiguous, aten.flatten, aten.reshape, aten.to, aten._to_copy], _copy),
    aten.sum: _reduction(np.add),
    aten.any: _reduction(np.logical_or),
    aten.amax: _reduction(np.maximum),
    aten.max: _max,
    aten.argmax: lambda out, x, dim=None: partial(x.argmax, dim, out),
    aten.argsort: _argsort,
    aten.sort: _sort,
    aten.cumsum: lambda out, x, dim: partial(np.add.accumulate, x, dim, out.dtype, out),
    aten.cat: lambda out, parts, dim=0: partial(np.concatenate, [part for part in parts if part.size], dim, out),
    aten.pad: _pad,
    aten.index: _index,
    aten.gather: _gather,
    aten.take: lambda out, x, index: partial(x.take, index, None, out, "wrap"),
    aten.where: _where,
    aten.masked_fill: lambda out, x, mask, value: _where(out, mask, value, x),
    aten.clamp: _clamp,
}
