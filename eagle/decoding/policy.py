"""The choice of each round's tree shape."""

from typing import NamedTuple

from eagle.decoding.sequence import Sequence, Update
from eagle.decoding.shapes import Draft, TreeShape


class RoundReport(NamedTuple):
    draft: Draft
    nodes: int  # that were verified in each tree
    updates: list[Update]
    seconds: float
    draft_seconds: float | None  # their part that went to the draft; None in a CUDA graph


class SizePolicy:
    """This base class gives every round the `largest` shape. `TreeSizeTuner` chooses one for each round."""

    def __init__(self, largest: TreeShape) -> None:
        self.largest = largest

    @property
    def max_depth(self) -> int:
        return self.largest.depth

    @property
    def paused(self) -> bool:
        """Whether the head is not expected to draft soon, and so need not read prompts yet."""
        return False

    def plan(self, sequences: list[Sequence]) -> TreeShape:
        """The shape of the next round."""
        return self.largest

    def learn(self, report: RoundReport) -> None:
        """Hear how that round went."""
