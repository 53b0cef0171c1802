"""CUDA graphs. A function in one may not read its tensors' values on the host."""

from collections.abc import Callable
from typing import Any

import torch

from eagle.backends.graphs import Graphs


def padded_batch_size(size: int) -> int:
    """1, 2, 4 or a multiple of 8, so that batches of nearly one size share a graph."""
    if size <= 8:
        return 1 << (size - 1).bit_length()
    return size + -size % 8


class CudaGraphs(Graphs):
    """They share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._pool: Any = None
        self._stream: Any = None

    def _capture(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        with torch.cuda.device(self.device):
            # Destroying a graph frees the cuBLAS workspace of its stream, so no other set of graphs may share that.
            self._stream = self._stream or torch.cuda.Stream()
            result = function()  # which also compiles and loads whatever it needs
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = function()
        self._pool = graph.pool()

        def replay() -> Any:
            graph.replay()
            return outputs

        return result, replay
