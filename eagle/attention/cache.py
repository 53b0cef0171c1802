"""The preallocated key-value cache."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eagle.attention.layout import LayerSpec, Slots, upload


class KVCache:
    """Keys and values for a batch of rows, each with its own committed length.

    Slots past a row's length are scratch space: a pass writes its nodes there, and only some are kept.
    Layers of one shape and device share a tensor [layers, 2, rows, kv_heads, capacity, head_dim], so
    that moving entries takes one operation, not one per layer.
    """

    def __init__(self, specs: Sequence[LayerSpec]) -> None:
        self.specs = specs
        self.lengths: list[int] = []
        self.rows = self.capacity = 0
        self.used = 0  # no pass has written past this slot
        self.layers: list[Tensor] = []
        self.addresses = array("q")  # of each layer's keys and values, which change when the cache grows
        self._stores: dict[tuple, Tensor] = {}

    def reserve(self, rows: int, capacity: int) -> None:
        """Make room, keeping the contents. Growth is geometric, so copying is linear overall."""
        if rows <= self.rows and capacity <= self.capacity:
            return
        rows = max(rows, self.rows)
        capacity = self.capacity if capacity <= self.capacity else max(capacity, self.capacity * 5 // 4)
        kinds = [(spec.kv_heads, spec.head_dim, spec.dtype, spec.device) for spec in self.specs]
        for kind in dict.fromkeys(kinds):
            heads, width, dtype, device = kind
            store = _zeros((kinds.count(kind), 2, rows, heads, capacity, width), dtype, device)
            if kind in self._stores:
                used = min(self.used, self.capacity)
                store[:, :, : self.rows, :, :used] = self._stores[kind][:, :, :, :, :used]
            self._stores[kind] = store
        layers = {kind: iter(store) for kind, store in self._stores.items()}
        self.layers = [next(layers[kind]) for kind in kinds]
        self.addresses = array("q", (part.data_ptr() for layer in self.layers for part in layer))
        self.lengths += [0] * (rows - self.rows)
        self.rows, self.capacity = rows, capacity

    def slots(self, first: int, rows: int, static: bool = False) -> Slots:
        """These rows as they are now. A `static` pass must have had room reserved for it."""
        self.reserve(first + rows, 0)
        lengths = self.lengths[first : first + rows]
        return Slots(upload(lengths, self.specs[0].device), None if static else (min(lengths), max(lengths)), first)

    def advance(self, first: int, counts: Sequence[int]) -> None:
        """Commit the next `counts` slots, as they lie, of the rows from `first` on."""
        for row, count in enumerate(counts, first):
            self.lengths[row] += count

    def compact(self, lengths: Tensor, paths: Tensor) -> None:
        """Pack the scratch slots `paths` [B, n] of the first B rows behind their prefixes, for `advance` to commit."""
        ends = lengths[:, None].to(paths.device)
        sources, destinations = ends + paths, ends + torch.arange(paths.shape[1], device=paths.device)
        for store in self._stores.values():
            *_, rows, heads, capacity, width = store.shape
            vectors = store.view(-1, width)
            starts = torch.arange(0, len(vectors), capacity, device=store.device).view(-1, rows, heads, 1)
            # A path starts at the root, which is in its place already.
            old, new = (
                starts[:, : len(paths)] + slots[:, None, 1:].to(store.device) for slots in (sources, destinations)
            )
            vectors.index_copy_(0, new.flatten(), vectors.index_select(0, old.flatten()))

    def copy_out(self, row: int, length: int) -> list[Tensor]:
        return [store[:, :, row, :, :length].clone() for store in self._stores.values()]

    def copy_in(self, row: int, saved: Sequence[Tensor], length: int) -> None:
        """Make a row the first `length` entries of what `copy_out` gave."""
        for store, entries in zip(self._stores.values(), saved, strict=True):
            store[:, :, row, :, :length] = entries[:, :, :, :length]
        self.lengths[row], self.used = length, max(self.used, length)

    def move(self, source: int, destination: int) -> None:
        """Put one row in another's place and leave its own empty. Both are wiped: see `reserve`."""
        length = self.lengths[source]
        for store in self._stores.values():
            if source != destination:
                store[:, :, destination, :, :length] = store[:, :, source, :, :length]
                store[:, :, destination, :, length : self.used] = 0
            store[:, :, source, :, : self.used] = 0
        self.lengths[destination] = length
        self.lengths[source] = 0


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Not empty: a NaN in a masked slot would still reach the output."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy's come in huge pages, and only once they are touched. Each vector should start a cache line.
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).view(shape)
