"""What a layer needs from attention, and how it calls it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# One layer's attention: query [1, N, heads, d], key and value [1, N, kv_heads, d] -> [1, N, heads, d].
# The N tokens of all sequences lie end to end.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# What a pass is given. Layer i calls `attention[i]`.
Attention = Sequence[Attend]


@dataclass(frozen=True)
class LayerSpec:
    """What one attention layer stores, and how it scores."""

    kv_heads: int
    head_dim: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    window: int | None = None  # a token sees itself and the window - 1 positions before it
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: logits that take probability and carry no value

    @property
    def bytes_per_token(self) -> int:
        """The size of one token's key and value."""
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize
