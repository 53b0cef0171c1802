"""Which keys each query of a pass attends to, apart from how that is computed."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

SHORTEST_STATIC_BOUND = 512


def upload(values: Sequence, device: torch.device) -> Tensor:
    """Like `torch.tensor(values, device=device)`, but without waiting for a GPU to finish its work."""
    return torch.tensor(values).to(device, non_blocking=True)


class Span(NamedTuple):
    """One sequence's place in a cache."""

    start: int  # its first slot
    length: int  # how many tokens are cached; the slots after them are scratch space
    capacity: int


class CacheSpans(NamedTuple):
    """The places of the B sequences of a pass."""

    starts: Tensor  # [B]
    lengths: Tensor  # [B]
    max_length: int  # no sequence is longer
    scratch: int  # every sequence has at least this many scratch slots
    on_host: tuple[Span, ...] | None  # None in a CUDA graph, which must serve any starts and lengths

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device) -> "CacheSpans":
        starts, lengths, _ = zip(*spans, strict=True)
        scratch = min(span.capacity - span.length for span in spans)
        return cls(upload(starts, device), upload(lengths, device), max(lengths), scratch, tuple(spans))

    def static(self, scratch: int) -> "CacheSpans":
        """The form for a CUDA graph. Its Python numbers change only when the longest sequence doubles."""
        bound = max(SHORTEST_STATIC_BOUND, 1 << (self.max_length - 1).bit_length())
        return self._replace(max_length=bound, scratch=min(scratch, self.scratch), on_host=None)


class AttentionMetadata:
    """One pass over a cache. Each sequence has a cached prefix, and after it a block of uncommitted slots.

    A sequence's queries are the last tokens of its block, and their keys are written there. They see the whole prefix.
    What they see of the block depends on the kind of pass:

    - In a `causal` pass the block is the queries themselves, and sequences may have different numbers of them.
    - In a `masked` pass each sequence has S queries in a block of W >= S slots, and any mask among them. This serves
      trees, the later levels of a draft, and bidirectional blocks.
    """

    def __init__(self, spans: CacheSpans, counts: Sequence[int], mask: Tensor | None, depths: Tensor | None) -> None:
        self.spans = spans
        self.counts = counts  # of each sequence's queries
        self.mask = mask
        self.depths = depths
        self.block_size = max(counts) if mask is None else mask.shape[-1]
        self._memo: dict[Hashable, Any] = {}
        if not self._fits():
            raise RuntimeError(f"a pass over {self.block_size} slots would write past the end of its sequence's cache")

    @classmethod
    def causal(cls, spans: CacheSpans, counts: Sequence[int]) -> "AttentionMetadata":
        """Sequence b continues with `counts[b]` tokens."""
        return cls(spans, counts, None, None)

    @classmethod
    def masked(cls, spans: CacheSpans, mask: Tensor, depths: Tensor) -> "AttentionMetadata":
        """`mask` [B, S, W] is true where a query sees a slot. A slot's position is length + `depths` [B, W]."""
        batch_size, queries, _ = mask.shape
        return cls(spans, [queries] * batch_size, mask.contiguous(), depths.contiguous())

    @cached_property
    def bounds(self) -> list[int]:
        """Where each sequence's queries start among all N, and then N."""
        return [0, *accumulate(self.counts)]

    @property
    def uniform(self) -> bool:
        """Whether every sequence has the same number of queries."""
        return min(self.counts) == max(self.counts)

    @cached_property
    def positions(self) -> Tensor:
        """[N]: the position of each query."""
        if self.depths is None:
            return self._count_from(self.spans.lengths)
        return (self.spans.lengths[:, None] + self.depths[:, -self.counts[0] :]).flatten()

    @cached_property
    def slots(self) -> Tensor:
        """[N]: the slot that each query's key is written to."""
        earlier_in_block = 0 if self.mask is None else self.block_size - self.counts[0]
        return self._count_from(self.spans.starts + self.spans.lengths + earlier_in_block)

    @cached_property
    def block(self) -> tuple[Tensor, Tensor]:
        """The mask [B, S, W] and the depths [B, W] of a uniform pass of either kind."""
        if self.mask is not None and self.depths is not None:
            return self.mask, self.depths
        depths = torch.arange(self.block_size, device=self.spans.lengths.device).expand(len(self.counts), -1)
        return depths[:, None, :] <= depths[:, :, None], depths

    @cached_property
    def each_sequence(self) -> list[tuple[slice, "AttentionMetadata"]]:
        """The same pass one sequence at a time, each with the place of its queries among all N."""
        spans = self.spans
        assert spans.on_host is not None, "a pass in a CUDA graph cannot be split"
        parts = []
        for index, (span, (first, end)) in enumerate(zip(spans.on_host, pairwise(self.bounds), strict=True)):
            one = slice(index, index + 1)
            own = CacheSpans(spans.starts[one], spans.lengths[one], span.length, span.capacity - span.length, (span,))
            mask = None if self.mask is None else self.mask[one]
            depths = None if self.depths is None else self.depths[one]
            parts.append((slice(first, end), AttentionMetadata(own, [end - first], mask, depths)))
        return parts

    def memo[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What a kernel derives from this pass is made once, for all layers."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def on(self, device: torch.device) -> "AttentionMetadata":
        """The same pass for a layer on this device, since a target may be spread over several."""
        if self.spans.lengths.device == device:
            return self

        def moved() -> AttentionMetadata:
            spans = self.spans._replace(starts=self.spans.starts.to(device), lengths=self.spans.lengths.to(device))
            mask = None if self.mask is None else self.mask.to(device)
            depths = None if self.depths is None else self.depths.to(device)
            return AttentionMetadata(spans, self.counts, mask, depths)

        return self.memo(device, moved)

    def _count_from(self, firsts: Tensor) -> Tensor:
        """[N]: for each sequence, as many consecutive numbers as it has queries, from `firsts` [B] on."""
        if max(self.counts) == 1:
            return firsts
        steps = torch.arange(max(self.counts), device=firsts.device)
        if self.uniform:
            return (firsts[:, None] + steps).flatten()
        return torch.cat([first + steps[:count] for first, count in zip(firsts, self.counts, strict=True)])

    def _fits(self) -> bool:
        if self.block_size <= self.spans.scratch:
            return True
        if self.mask is not None or self.spans.on_host is None:
            return False
        spans = zip(self.spans.on_host, self.counts, strict=True)
        return all(span.length + count <= span.capacity for span, count in spans)
