"""Shapes of draft trees: which of a head's candidates are expanded, and which are verified."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.decoding.tree import Tree

# EAGLE-1's tree. Each digit is a child's rank under its parent.
_EAGLE1 = "0 1 2 3 00 01 02 10 11 20 21 30 000 001 002 010 011 020 021 100 0000 0001 0002 00000 00001"
EAGLE1_PATHS = [[int(rank) for rank in path] for path in _EAGLE1.split()]


class Draft(NamedTuple):
    """What all drafters have proposed for one round."""

    tree: Tree
    levels: int  # that the head drafted
    size: Tensor | None = None  # only the tree's first so many nodes are to be verified; None: all
    bins: Tensor | None = None  # [B, S]: each node's bin in the calibration that gave it its score


class TreeShape:
    """At each level, `grow_tree` adds the `branches` best children of every frontier node, in frontier order.

    This base class has no levels, which is plain decoding. Equal shapes share a graph.
    """

    depth: int = 0
    branches: int = 1

    @property
    def scratch(self) -> int:
        """No pass of the head or of the target has more nodes."""
        return 1

    def weigh(self, level: int, probabilities: Tensor) -> Tensor:
        """The head's probabilities [B, frontier, branches] -> the chances that the target agrees."""
        return probabilities

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor | None:
        """The next frontier [B, F], as indices among the newest candidates, whose `scores` are [B, n]. None stops."""
        return None

    def prune(self, tree: Tree) -> Tree:
        """All of the head's candidates -> its draft."""
        return tree

    def could_pay(self, scores: list[list[float]]) -> bool:
        """Whether a branch for each sequence, with these path scores, is worth adding to the draft."""
        return True

    def finish(self, tree: Tree) -> Draft:
        """`tree` holds what all drafters have proposed."""
        return Draft(tree, min(self.depth, tree.height))


PLAIN = TreeShape()


class StaticTree(TreeShape):
    """The same paths of child ranks in every round. A chain is [[0], [0, 0], ...]."""

    def __init__(self, paths: Iterable[Iterable[int]], device: torch.device) -> None:
        self.paths = tuple(sorted(tuple(path) for path in paths))
        self.depth = max(len(path) for path in self.paths)
        self.branches = max(max(path) for path in self.paths) + 1
        self._frontiers: list[Tensor] = []  # by level
        self._kept_by_height: dict[int, Tensor] = {}

        has_children = {path[:-1] for path in self.paths}
        frontier: list[tuple[int, ...]] = [()]
        kept = [0]
        candidates = 1
        for depth in range(1, self.depth + 1):
            level = [path for path in self.paths if len(path) == depth]
            index_in_level = {path: frontier.index(path[:-1]) * self.branches + path[-1] for path in level}
            kept += [candidates + index for index in index_in_level.values()]
            candidates += len(frontier) * self.branches
            frontier = [path for path in level if path in has_children]
            self._frontiers.append(torch.tensor([[index_in_level[path] for path in frontier]], device=device))
            self._kept_by_height[depth] = torch.tensor([kept], device=device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticTree) and self.paths == other.paths

    def __hash__(self) -> int:
        return hash(self.paths)

    @property
    def scratch(self) -> int:
        return len(self.paths) + 1

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor:
        return self._frontiers[level].expand(len(scores), -1)

    def prune(self, tree: Tree) -> Tree:
        kept = self._kept_by_height[tree.height]
        if kept.shape[1] == tree.size:
            return tree
        return tree.select(kept.expand(len(tree.tokens), -1))


@dataclass(frozen=True)
class DynamicTree(TreeShape):
    """EAGLE-2's tree: it expands the likeliest paths, then ranks all candidates and keeps the best `nodes`."""

    depth: int = 0
    branches: int = 1
    nodes: int = 1

    @property
    def scratch(self) -> int:
        return max(self.nodes, self.depth * self.branches)

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor:
        return scores.topk(self.branches).indices

    def prune(self, tree: Tree) -> Tree:
        return tree.best(self.nodes)
