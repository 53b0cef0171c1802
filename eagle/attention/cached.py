"""Attention over a cache, for one pass."""

from functools import partial

import torch
from torch import Tensor

from eagle.attention.cache import KVCache
from eagle.attention.kernels import KERNELS, kernel_for_layer
from eagle.attention.layout import Layout, Slots


class CachedAttention:
    """The `Attend` of one pass: it writes each layer's keys to scratch slots, then runs the kernel.

    The pass covers `slots`, by default the first B rows. `visible` [B, S, W] is as in `Layout`. Nothing is
    committed, so a pass whose nodes are not wanted needs no undoing.
    """

    def __init__(self, cache: KVCache, kernel: str, visible: Tensor, slots: Slots | None = None) -> None:
        rows, size, block = visible.shape
        lengths, bounds, self.first = slots or cache.slots(0, rows)
        shortest, longest = bounds or (0, cache.capacity - block)
        cache.used = max(cache.used, longest + block)
        cache.reserve(self.first + rows, cache.used)
        self.cache, self.layout = cache, Layout(lengths.to(visible.device), visible, shortest, longest)
        self._kernel, self._shape, self._rows = kernel, (rows, size), slice(self.first, self.first + rows)
        self._layers = zip(cache.layers, cache.specs, strict=True)

    @property
    def positions(self) -> Tensor:
        return self.layout.positions

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store, spec = next(self._layers)
        layout = self.layout.once((spec.device,), partial(self._layout_on, spec.device))
        places = layout.once(("places", store.shape), partial(self._places, store, layout))
        store.view(-1, spec.head_dim).index_copy_(0, places, torch.cat((key, value)).view(-1, spec.head_dim))
        keys, values = store[:, self._rows].unbind()
        kernel = KERNELS[kernel_for_layer(self._kernel, spec)]
        return kernel(query.view(*self._shape, -1, spec.head_dim), keys, values, layout, spec).view(query.shape)

    def _layout_on(self, device: torch.device) -> Layout:
        """A target may be spread over several devices."""
        layout = self.layout
        return Layout(layout.lengths.to(device), layout.visible.to(device), layout.shortest, layout.longest)

    def _places(self, store: Tensor, layout: Layout) -> Tensor:
        """Where the new entries [2, B, S, kv_heads] go among the vectors of a layer's store."""
        _, rows, heads, capacity, _ = store.shape
        starts = torch.arange(0, 2 * rows * heads * capacity, capacity, device=store.device)
        return (starts.view(2, rows, 1, heads)[:, self._rows] + layout.block[:, -self._shape[1] :, None]).flatten()
