"""Shapes of draft: which of the head's candidates are expanded, and which are verified."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from eagle.decoding.sequence import Row, Update
from eagle.decoding.tree import Tree

# EAGLE-1's tree. Each digit is a child's rank under its parent.
_EAGLE1 = "0 1 2 3 00 01 02 10 11 20 21 30 000 001 002 010 011 020 021 100 0000 0001 0002 00000 00001"
EAGLE1_PATHS = [[int(rank) for rank in path] for path in _EAGLE1.split()]


class Shape:
    """At each level the drafter adds the `branches` best children of every frontier node, in frontier order.

    This base class is plain decoding. A new way to draft overrides `expand` and `prune`.
    """

    depth = 0
    branches = 1
    scratch = 1  # no pass of the head or the target has more nodes
    resting = False  # the head is not expected to draft soon, so it need not read prompts yet

    def signature(self) -> Hashable:
        """Equal for rounds that do the same operations, and so can share a CUDA graph."""
        return type(self).__name__, self.depth, self.branches, self.scratch

    def begin(self, rows: Sequence[Row]) -> int:
        """How many levels to draft at most in this round."""
        return self.depth

    def weigh(self, level: int, probabilities: Tensor) -> Tensor:
        """The head's probabilities [B, frontier, branches] -> the chances that the target agrees."""
        return probabilities

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor | None:
        """Which of the newest candidates, whose scores are [B, n], are the next frontier; None to stop."""
        return None

    def prune(self, tree: Tree) -> Tree:
        """The head's candidates -> its draft."""
        return tree

    def trim(self, tree: Tree) -> Tree:
        """The draft, with any lookup branch -> what is verified."""
        return tree

    def learn(self, updates: Sequence[Update]) -> None:
        """Hear what the target wrote."""


class StaticTree(Shape):
    """The same paths of child ranks in every round. A chain is [[0], [0, 0], ...]."""

    def __init__(self, paths: Sequence[Sequence[int]], device: torch.device) -> None:
        nodes = sorted(map(tuple, paths))
        self.depth, self.branches = max(map(len, nodes)), max(map(max, nodes)) + 1
        self.scratch, self._nodes = len(nodes) + 1, tuple(nodes)
        parents = {node[:-1] for node in nodes}
        frontier: list[tuple[int, ...]] = [()]
        kept, size = [0], 1
        self._frontiers, self._kept = [], {}
        for level in range(1, self.depth + 1):
            place = {n: frontier.index(n[:-1]) * self.branches + n[-1] for n in nodes if len(n) == level}
            kept += [size + index for index in place.values()]
            size += len(frontier) * self.branches
            frontier = [node for node in place if node in parents]
            self._frontiers.append(torch.tensor([[place[node] for node in frontier]], device=device))
            self._kept[level] = torch.tensor([kept], device=device)

    def signature(self) -> Hashable:
        return self._nodes

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor:
        return self._frontiers[level].expand(len(scores), -1)

    def prune(self, tree: Tree) -> Tree:
        kept = self._kept[tree.height]
        return tree if kept.shape[1] == tree.size else tree.select(kept.expand(len(tree.tokens), -1))


class DynamicTree(Shape):
    """EAGLE-2: expand the likeliest paths, then re-rank all candidates and keep the best."""

    def __init__(self, depth: int, branches: int, nodes: int) -> None:
        self.depth, self.branches, self.nodes = depth, branches, nodes
        self.scratch = max(nodes, depth * branches)

    def signature(self) -> Hashable:
        return self.depth, self.branches, self.nodes

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor:
        return scores.topk(self.branches).indices

    def prune(self, tree: Tree) -> Tree:
        return tree.best(self.nodes)
