"""CUDA graphs: a function's kernels are captured once for each shape of its inputs, and then replayed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_GRAPHS = 128


def padded_batch_size(size: int) -> int:
    """1, 2, 4 or a multiple of 8, so that batches of nearly one size share a graph."""
    if size <= 8:
        return 1 << (size - 1).bit_length()
    return size + -size % 8


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], Any]
    function: Callable[[], Any]  # kept, since the graph holds only the addresses of the tensors that it uses


class Graphs:
    """The graphs of one set of caches. They share a memory pool, so each result is copied before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._pool: Any = None
        self._stream: Any = None

    def run(self, key: Hashable, function: Callable[[Any], Any], inputs: Any) -> Any:
        """`function(inputs)`, where `key` stands for everything else that the function reads.

        `inputs` are tensors and hashable constants in nested tuples. A first call runs the function twice, so it must
        not spoil its own inputs.
        """
        tensors: list[Tensor] = []

        def note(tensor: Tensor) -> Hashable:
            tensors.append(tensor)
            return tensor.shape, tensor.dtype

        key = key, _map_tensors(note, inputs)
        if graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            for buffer, tensor in zip(graph.inputs, tensors, strict=True):
                buffer.copy_(tensor)
            return _map_tensors(Tensor.clone, graph.replay())

        buffers = [tensor.clone() for tensor in tensors]
        unused = iter(buffers)
        call = partial(function, _map_tensors(lambda _: next(unused), inputs))
        result, replay = self._capture(call)
        self._graphs[key] = _Graph(buffers, replay, call)
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        return _map_tensors(Tensor.clone, result)

    def _capture(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        """The result of a real run, which also compiles and loads whatever it needs, and a way to repeat it."""
        with torch.cuda.device(self.device):
            # Destroying a graph frees the cuBLAS workspace of its stream, so no other set of graphs may share that.
            self._stream = self._stream or torch.cuda.Stream()
            result = function()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = function()
        self._pool = graph.pool()

        def replay() -> Any:
            graph.replay()
            return outputs

        return result, replay


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same nested tuples and dataclasses, with `function` applied to each tensor. A frozen one is a constant."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [_map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_dataclass(value) and not isinstance(value, Hashable):
        return replace(
            value, **{field.name: _map_tensors(function, getattr(value, field.name)) for field in fields(value)}
        )
    return value
