"""The KV caches of a batch: how large they may be, and which slots each sequence has in them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from eagle.attention import WARM_BYTES, CacheSpans, Extent, KVCache, LayerSpec, SlotAllocator, Span
from eagle.backends.flash import PAGE_SLOTS
from eagle.decoding.sequence import Sequence
from eagle.errors import UserError

CPU_ALIGNMENT = 16  # slots; extents then mostly start on pages of memory, which can be given back whole


@dataclass(frozen=True)
class CacheBudget:
    """A budget in bytes, turned into slots. One slot holds one token in the target's cache and in the head's.

    A sequence reserves slots for the longest that it can become, so it is never evicted once it runs.
    """

    slots: int
    scratch: int  # slots that each sequence needs after its last token, for the nodes of a round
    alignment: int
    bytes_per_slot: int
    on_cpu: bool

    @classmethod
    def of(cls, specs: list[LayerSpec], scratch: int, bytes_on: Callable[[torch.device], int]) -> "CacheBudget":
        """`bytes_on(device)` is what the cache may take on each device that holds some of the layers."""
        bytes_per_slot: Counter[torch.device] = Counter()
        for spec in specs:
            bytes_per_slot[spec.device] += spec.bytes_per_token
        on_cpu = all(device.type == "cpu" for device in bytes_per_slot)
        alignment = CPU_ALIGNMENT if on_cpu else PAGE_SLOTS
        slots = min(bytes_on(device) // size for device, size in bytes_per_slot.items())
        return cls(slots - slots % alignment, scratch, alignment, max(bytes_per_slot.values()), on_cpu)

    @property
    def gib(self) -> float:
        return self.slots * self.bytes_per_slot / 2**30

    def slots_for(self, tokens: int) -> int:
        """The size of the extent for a sequence that can reach this length."""
        needed = tokens + self.scratch
        return needed + -needed % self.alignment

    def pool_slots(self, max_lengths: Iterable[int], batch_size: int) -> int:
        """How many slots to set aside for sequences that can reach these lengths, `batch_size` at a time."""
        needed = sum(self.slots_for(length) for length in sorted(max_lengths, reverse=True)[:batch_size])
        if self.on_cpu:
            needed *= 2  # an unwritten slot takes no memory there, and with slots to spare, gaps need no closing
        return max(min(needed, self.slots), self.alignment)

    def check(self, sequence: Sequence) -> None:
        """Refuse a sequence that would not fit even alone."""
        needed = self.slots_for(sequence.max_length)
        if needed > self.slots:
            needed_gib = needed * self.bytes_per_slot / 2**30
            raise UserError(
                f"the prompt and its answer can reach {sequence.max_length} tokens, which need {needed_gib:.3g} GiB "
                f"of KV cache, and the budget is {self.gib:.3g} GiB; shorten them, or raise decode.cache_gib"
            )


class CachePool:
    """The target's cache and the head's. A sequence has the same slots in both."""

    def __init__(self, target_cache: KVCache, head_cache: KVCache, budget: CacheBudget, padded: bool = False) -> None:
        """A `padded` pool keeps an extent for the sequences that only fill a CUDA graph's batch up."""
        self.target_cache = target_cache
        self.head_cache = head_cache
        self.budget = budget
        self.device = target_cache.specs[0].device
        self.allocator = SlotAllocator(target_cache.slots)
        self._sequences: dict[Extent, Sequence] = {}
        self._padding = self.allocator.allocate(budget.slots_for(0), self._move) if padded else None

    def allocate(self, sequence: Sequence) -> bool:
        """Give the sequence its slots, if enough are free."""
        extent = self.allocator.allocate(self.budget.slots_for(sequence.max_length), self._move)
        if extent is None:
            return False
        sequence.extent = extent
        self._sequences[extent] = sequence
        return True

    def free(self, sequence: Sequence) -> None:
        del self._sequences[sequence.extent]
        self.allocator.free(sequence.extent)
        self._release(sequence.extent.start, sequence.extent.end)

    def free_all(self) -> None:
        for sequence in list(self._sequences.values()):
            self.free(sequence)

    def spans(self, sequences: list[Sequence], lengths: Iterable[int], graph_batch_size: int = 0) -> CacheSpans:
        """The sequences' places, with `lengths` tokens cached. For a graph, they are padded to its batch size."""
        extents = (sequence.extent for sequence in sequences)
        spans = [Span(extent.start, length, extent.capacity) for extent, length in zip(extents, lengths, strict=True)]
        if not graph_batch_size:
            return CacheSpans.of(spans, self.device)
        if self._padding:
            spans += [Span(self._padding.start, 0, self._padding.capacity)] * (graph_batch_size - len(spans))
        return CacheSpans.of(spans, self.device).static(self.budget.scratch)

    def _move(self, extent: Extent, start: int) -> None:
        length = self._sequences[extent].num_cached  # the head's cache never holds more
        for cache in (self.target_cache, self.head_cache):
            cache.move(extent.start, start, length)
        self._release(start + length, extent.end)

    def _release(self, start: int, end: int) -> None:
        start = max(start, WARM_BYTES // self.budget.bytes_per_slot)
        if start < end:
            for cache in (self.target_cache, self.head_cache):
                cache.release(start, end - start)
