"""From decode settings to a `Shape`."""

from eagle.config import DecodeConfig
from eagle.decoding.auto import AutoTree, Calibration, Pace
from eagle.decoding.costs import Costs
from eagle.decoding.ladder import Ladder, Record
from eagle.decoding.shapes import EAGLE1_PATHS, DynamicTree, Shape, StaticTree
from eagle.decoding.tuned import TunedHead
from eagle.target import Target

DEFAULT_DEPTH = {"chain": 3, "static_tree": 64, "dynamic_tree": 6, "auto": 8}
DEFAULT_BRANCHES = 10


class Planner:
    """Keeps what `auto` has measured and learnt from one call to the next."""

    def __init__(self, target: Target, head: TunedHead | None) -> None:
        self.target, self.head = target, head
        self._costs: dict[int, Costs] = {}
        self._paces: dict[tuple[int, bool], Pace] = {}
        self._calibration = Calibration()
        self._record = Record()

    def shape(self, decode: DecodeConfig) -> Shape:
        if decode.mode == "plain" or (decode.mode == "auto" and not (self.head or decode.lookup)):
            return Shape()
        depth = DEFAULT_DEPTH[decode.mode] if decode.depth is None else decode.depth
        choices = self.head.arch.draft_vocab_size if self.head else 1
        branches = min(decode.branches or DEFAULT_BRANCHES, choices)
        if decode.mode == "auto":
            return self._auto(decode, depth if self.head else 0, branches)
        if not self.head:
            raise ValueError(f"decode={decode.mode} needs a head: give a checkpoint")
        if not depth:
            return Shape()
        if decode.mode == "dynamic_tree":
            return DynamicTree(depth, branches, decode.nodes)
        chain = [[0] * (level + 1) for level in range(depth)]
        paths = chain if decode.mode == "chain" else decode.paths or EAGLE1_PATHS
        shape = StaticTree([path for path in paths if len(path) <= depth], self.target.device)
        if shape.branches > choices:
            raise ValueError(f"decode.paths asks for {shape.branches} children of a head that knows {choices} tokens")
        return shape

    def _auto(self, decode: DecodeConfig, depth: int, branches: int) -> Shape:
        if self.target.speed.graphs:
            return Ladder(self._record, depth, branches, decode.nodes) if depth else Shape()
        if decode.batch_size not in self._costs:
            self._costs[decode.batch_size] = Costs(self.target, self.head, decode.batch_size)
        pace = self._paces.setdefault((decode.batch_size, decode.temperature > 0), Pace())
        return AutoTree(self._costs[decode.batch_size], self._calibration, pace, depth, branches, decode.nodes)
