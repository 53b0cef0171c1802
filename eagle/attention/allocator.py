"""Gives each sequence a run of cache slots. It knows nothing of tensors."""

from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False)
class Extent:
    """The consecutive slots that belong to one sequence. Compaction can change `start`."""

    start: int
    capacity: int

    @property
    def end(self) -> int:
        return self.start + self.capacity


Move = Callable[[Extent, int], None]  # copies an extent's contents to a lower start


class SlotAllocator:
    """First-fit allocation among `slots` slots."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.extents: list[Extent] = []  # in order of start

    @property
    def free_slots(self) -> int:
        return self.slots - sum(extent.capacity for extent in self.extents)

    def allocate(self, capacity: int, move: Move) -> Extent | None:
        """Returns None if too few slots are free. If enough are, but no gap is large enough, it moves the extents."""
        if capacity > self.free_slots:
            return None
        start = self._first_gap(capacity)
        if start is None:
            start = self._compact(move)
        extent = Extent(start, capacity)
        insort(self.extents, extent, key=lambda each: each.start)
        return extent

    def free(self, extent: Extent) -> None:
        self.extents.remove(extent)

    def _first_gap(self, capacity: int) -> int | None:
        start = 0
        for extent in self.extents:
            if extent.start - start >= capacity:
                return start
            start = extent.end
        return start if self.slots - start >= capacity else None

    def _compact(self, move: Move) -> int:
        """Close every gap, and return the first free slot."""
        start = 0
        for extent in self.extents:
            if extent.start != start:
                move(extent, start)
                extent.start = start
            start = extent.end
        return start
