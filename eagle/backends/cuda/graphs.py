"""CUDA graphs. A function in one may not read its tensors' values on the host."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
            with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = function()
        self._pool = graph.pool()

        def replay() -> Any:
            graph.replay()
            return outputs

        return result, replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector might destroy an older graph, which would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
