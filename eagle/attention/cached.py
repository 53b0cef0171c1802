"""Attention over a cache, for one pass."""

import torch
from torch import Tensor

from eagle.attention.cache import KVCache
from eagle.attention.kernels import KERNELS, kernel_for_layer
from eagle.attention.layout import Layout


class CachedAttention:
    """The `Attend` of one pass: it writes each layer's keys to scratch slots, then runs the kernel.

    The pass covers the B cache rows from `first` on. `visible` [B, S, W] is as in `Layout`. Nothing is
    committed, so a pass whose nodes are not wanted needs no undoing.
    """

    def __init__(self, cache: KVCache, kernel: str, visible: Tensor, first: int = 0) -> None:
        rows, size, block = visible.shape
        cache.reserve(first + rows, 0)
        lengths = cache.lengths[first : first + rows]
        cache.used = max(cache.used, max(lengths) + block)
        cache.reserve(first + rows, cache.used)
        self._kernel, self._shape, self._rows = kernel, (rows, size), slice(first, first + rows)
        self._layers = zip(cache.layers, cache.specs, strict=True)
        self._layouts = {visible.device: Layout(lengths, visible)}
        self._lengths, self._visible = lengths, visible
        self._slots: dict[tuple, Tensor] = {}
        self.positions = self._layouts[visible.device].positions

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store, spec = next(self._layers)
        if spec.device not in self._layouts:  # a target spread over several devices
            self._layouts[spec.device] = Layout(self._lengths, self._visible.to(spec.device))
        layout = self._layouts[spec.device]
        entries = torch.cat((key, value)).view(-1, spec.head_dim)
        store.view(-1, spec.head_dim).index_copy_(0, self._flat_slots(store, layout), entries)
        keys, values = store[:, self._rows].unbind()
        kernel = KERNELS[kernel_for_layer(self._kernel, spec)]
        return kernel(query.view(*self._shape, -1, spec.head_dim), keys, values, layout, spec).view(query.shape)

    def _flat_slots(self, store: Tensor, layout: Layout) -> Tensor:
        """Where the new entries [2, B, S, kv_heads] go among the vectors of a layer's store."""
        kind = (store.shape, store.device)
        if kind not in self._slots:
            _, rows, heads, capacity, _ = store.shape
            starts = torch.arange(0, 2 * rows * heads * capacity, capacity, device=store.device)
            slots = layout.block[:, -self._shape[1] :, None]
            self._slots[kind] = (starts.view(2, rows, 1, heads)[:, self._rows] + slots).flatten()
        return self._slots[kind]
