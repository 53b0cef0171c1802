"""One layer's attention over a cache, for one pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from eagle.attention.cache import KVCache
from eagle.attention.metadata import AttentionMetadata
from eagle.attention.spec import LayerSpec

# query [N, heads, d], and a layer's keys and values [kv_heads, slots, d] -> a contiguous [N, heads, d].
# Every kernel computes the same function as `eagle.attention.dense.dense`.
Kernel = Callable[[Tensor, Tensor, Tensor, AttentionMetadata, LayerSpec], Tensor]


class CachedAttention:
    """An `Attend`. It writes to scratch slots and commits nothing, so an unwanted pass needs no undoing."""

    def __init__(self, cache: KVCache, layer: int, metadata: AttentionMetadata, kernel: Kernel) -> None:
        self.storage = cache.layers[layer]
        self.spec = cache.specs[layer]
        self.metadata = metadata.on(self.spec.device)
        self.kernel = kernel

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.write(key, value)
        return self.attend(query)

    def write(self, key: Tensor, value: Tensor) -> None:
        """Put key and value [1, N, kv_heads, d] into the slots of the pass's N tokens."""
        indices = self.metadata.memo(("write", self.storage.shape), self._vector_indices)
        vectors = torch.cat((key, value)).view(-1, self.spec.head_dim)
        self.storage.view(-1, self.spec.head_dim).index_copy_(0, indices, vectors)

    def attend(self, query: Tensor) -> Tensor:
        """query [1, N, heads, d] over what the cache holds."""
        keys, values = self.storage.unbind()
        return self.kernel(query[0], keys, values, self.metadata, self.spec)[None]

    def _vector_indices(self) -> Tensor:
        """Where the new entries, in the order [2, N, kv_heads], go among all vectors of the layer."""
        _, kv_heads, slots, _ = self.storage.shape
        first_slots = torch.arange(0, 2 * kv_heads * slots, slots, device=self.storage.device)
        return (first_slots.view(2, 1, kv_heads) + self.metadata.slots[:, None]).flatten()
