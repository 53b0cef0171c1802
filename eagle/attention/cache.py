"""The preallocated key-value cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eagle.attention.layout import LayerSpec


class KVCache:
    """Keys and values for a batch of rows, each with its own committed length.

    Slots past a row's length are scratch space: a pass writes its nodes there, and `commit` keeps some.
    Layers of one shape and device share a tensor [layers, 2, rows, kv_heads, capacity, head_dim], so
    that moving entries takes one operation, not one per layer.
    """

    def __init__(self, specs: Sequence[LayerSpec]) -> None:
        self.specs = specs
        self.lengths: list[int] = []
        self.rows = self.capacity = 0
        self.used = 0  # no pass has written past this slot
        self.layers: list[Tensor] = []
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
            # Zeros, not empty: a NaN in a masked slot would still reach the output.
            store = torch.zeros(kinds.count(kind), 2, rows, heads, capacity, width, dtype=dtype, device=device)
            if kind in self._stores:
                store[:, :, : self.rows, :, : self.capacity] = self._stores[kind]
            self._stores[kind] = store
        layers = {kind: iter(store) for kind, store in self._stores.items()}
        self.layers = [next(layers[kind]) for kind in kinds]
        self.lengths += [0] * (rows - self.rows)
        self.rows, self.capacity = rows, capacity

    def advance(self, first: int, counts: Sequence[int]) -> None:
        """Commit the next `counts` slots, as they lie, of the rows from `first` on."""
        for row, count in enumerate(counts, first):
            self.lengths[row] += count

    def commit(self, paths: Sequence[Sequence[int]]) -> None:
        """Keep the scratch slots `paths[row]` of each row, packed behind its prefix."""
        moves = [
            (row, self.lengths[row] + node, self.lengths[row] + depth)
            for row, path in enumerate(paths)
            for depth, node in enumerate(path)
            if node != depth
        ]
        if moves:
            for store in self._stores.values():
                rows, source, destination = torch.tensor(moves, device=store.device).T
                store[:, :, rows, :, destination] = store[:, :, rows, :, source]
        self.advance(0, [len(path) for path in paths])

    def copy_out(self, row: int, length: int) -> list[Tensor]:
        return [store[:, :, row, :, :length].clone() for store in self._stores.values()]

    def copy_in(self, row: int, saved: Sequence[Tensor], length: int) -> None:
        """Make a row the first `length` entries of what `copy_out` gave."""
        for store, entries in zip(self._stores.values(), saved, strict=True):
            store[:, :, row, :, :length] = entries[:, :, :, :length]
        self.lengths[row] = length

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
