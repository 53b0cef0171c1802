"""CUDA graphs: a function's kernels are captured once for each shape of its inputs, and then replayed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

MOST_GRAPHS = 128


def padded_rows(count: int) -> int:
    """Batches of nearly one size share a graph."""
    return 1 << (count - 1).bit_length() if count <= 8 else count + -count % 8


class Graphs:
    """They share one pool of memory, which is safe since each result is copied before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: OrderedDict[Hashable, tuple[list[Any], Callable[[], Any], Any]] = OrderedDict()
        self._pool: Any = None

    def clear(self) -> None:
        self._graphs.clear()
        self._pool = None

    def run(self, key: Hashable, function: Callable[[Any], Any], given: Any) -> Any:
        """`function(given)`, for nested tuples of tensors and constants. `key` stands for all else that it reads.

        A first call runs the function twice, so it must not spoil its own inputs.
        """
        leaves, structure = tree_flatten(given)
        key = key, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key in self._graphs:
            buffers, replay, _ = self._graphs[key]
            for buffer, leaf in zip(buffers, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    buffer.copy_(leaf)
            self._graphs.move_to_end(key)
            return tree_map_only(Tensor, Tensor.clone, replay())
        buffers = tree_map_only(Tensor, Tensor.clone, leaves)
        result, replay = self._capture(lambda: function(tree_unflatten(buffers, structure)))
        self._graphs[key] = buffers, replay, function  # the graph holds only the addresses of the function's tensors
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        return result

    def _capture(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        """The result of a real run, which also compiles and loads whatever it needs, and a way to repeat it."""
        with torch.cuda.device(self.device):
            result, graph = function(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                outputs = function()
        self._pool = graph.pool()

        def replay() -> Any:
            graph.replay()
            return outputs

        return result, replay
