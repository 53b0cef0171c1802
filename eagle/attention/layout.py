"""Who attends to whom in a pass, apart from how it is computed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# (query [1, N, heads, d], key [1, N, kv_heads, d], value) -> [1, N, heads, d]. The N tokens of all rows lie
# end to end. It is called once per layer, in order, and keeps count of the layers itself.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class LayerSpec:
    """What one attention layer stores and how it scores."""

    kv_heads: int
    head_dim: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    window: int | None = None  # a token sees itself and the window - 1 before it
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] logits that take probability and carry no value


def causal(rows: int, size: int, device: torch.device) -> Tensor:
    """[rows, size, size]: the visibility of a chain."""
    return torch.ones(size, size, dtype=torch.bool, device=device).tril_().expand(rows, -1, -1)


class Layout:
    """One pass over a cache: each row has a committed prefix, then a block of W uncommitted slots.

    The S queries are the last S slots of the block. They see the whole prefix, and of the block what
    `visible` [B, S, W] allows: their ancestors and themselves. Ancestors come before descendants.
    """

    def __init__(self, lengths: list[int], visible: Tensor) -> None:
        self.visible = visible
        self.shortest, self.longest = min(lengths), max(lengths)
        self.lengths = torch.tensor(lengths, device=visible.device)
        self.positions = visible.sum(-1) + (self.lengths[:, None] - 1)  # [B, S]
        self.block = self.lengths[:, None] + torch.arange(visible.shape[-1], device=visible.device)  # [B, W]
        self._biases: dict[tuple, Tensor] = {}

    def span(self, window: int | None) -> slice:
        """The cache slots that any query can see."""
        start = 0 if window is None else max(0, self.shortest + 1 - window)
        return slice(start, self.longest + self.visible.shape[-1])

    def mask(self, window: int | None) -> Tensor:
        """[B, S, slots in the span]: true where a query sees a slot."""
        span, visible = self.span(window), self.visible
        if window is None and self.shortest == self.longest:
            return F.pad(visible, (self.longest, 0), value=True)
        slots = torch.arange(span.start, span.stop, device=visible.device)
        mask = (slots < self.lengths[:, None, None]).repeat(1, visible.shape[1], 1)
        if window is not None:
            mask &= slots > self.positions[..., None] - window
            visible = visible & (visible.sum(-1, keepdim=True) - visible.cumsum(-1) < window)
        return mask.scatter_(2, (self.block - span.start)[:, None].expand_as(visible), visible)

    def bias(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """[B, 1, S * group, slots]: the mask in additive form, built once for all layers that share it."""
        key = (window, group, dtype)
        if key not in self._biases:
            self._biases[key] = additive(self.mask(window), dtype).repeat_interleave(group, 1)[:, None]
        return self._biases[key]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    # Not -inf: the CPU flash kernel returns a log-sum-exp of 0 for a row that is masked whole with it.
    return torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0)
