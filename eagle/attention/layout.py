"""Who attends to whom in a pass, apart from how it is computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

# (query [1, N, heads, d], key [1, N, kv_heads, d], value) -> [1, N, heads, d]. The N tokens of all rows lie
# end to end. It is called once per layer, in order, and keeps count of the layers itself.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
T = TypeVar("T")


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


def upload(values: Sequence, device: torch.device) -> Tensor:
    """`torch.tensor(values, device=device)`, which would wait for a GPU to finish its work."""
    return torch.tensor(values).to(device, non_blocking=True)


class Slots(NamedTuple):
    """The B cache rows of a pass, from `first` on, and how many entries each has committed."""

    lengths: Tensor  # [B]
    bounds: tuple[int, int] | None  # the least and the most; None in a graph, which must serve any lengths
    first: int = 0


class Layout:
    """One pass over a cache: each row has a committed prefix, then a block of W uncommitted slots.

    The S queries are the last S slots of the block. They see the whole prefix, and of the block what
    `visible` [B, S, W] allows: their ancestors and themselves. Ancestors come before descendants.
    Whatever follows from these is worked out once, for all layers.
    """

    def __init__(self, lengths: Tensor, visible: Tensor, shortest: int, longest: int) -> None:
        self.lengths, self.visible, self.shortest, self.longest = lengths, visible, shortest, longest
        self._kept: dict[tuple, Any] = {}

    @cached_property
    def positions(self) -> Tensor:
        """[B, S]"""
        lengths = self.lengths[:, None]
        return lengths if self.visible.shape[-1] == 1 else self.visible.sum(-1) + (lengths - 1)

    @cached_property
    def block(self) -> Tensor:
        """[B, W]: the block's slots."""
        return self.lengths[:, None] + torch.arange(self.visible.shape[-1], device=self.visible.device)

    def once(self, key: tuple, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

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
        """[B, 1, S * group, slots]: the mask in additive form."""
        return self.once(
            ("bias", window, group, dtype),
            lambda: additive(self.mask(window), dtype).repeat_interleave(group, 1)[:, None],
        )


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    # Not -inf: the CPU flash kernel returns a log-sum-exp of 0 for a row that is masked whole with it.
    return torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0)
