"""Draft trees as tensors. A chain is a tree of one branch, and plain decoding a tree of one node."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass

TARGET, HEAD, LOOKUP = range(3)  # who proposed a token
PADDING = -1  # the source of a node that only fills a row up


@dataclass
class Tree:
    """B trees of S nodes each. Node 0 is the root, a row's last committed token; parents precede children."""

    tokens: Tensor  # [B, S]
    parents: Tensor  # [B, S]; the root is its own
    depths: Tensor  # [B, S]
    scores: Tensor  # [B, S]: the estimated probability that the path to a node is accepted
    sources: Tensor  # [B, S]
    height: int  # no node is deeper

    @classmethod
    def root(cls, tokens: Tensor) -> "Tree":
        zeros = torch.zeros_like(tokens[:, None])
        return cls(tokens[:, None], zeros, zeros, torch.ones_like(zeros, dtype=torch.float32), zeros, 0)

    @property
    def size(self) -> int:
        return self.tokens.shape[1]

    @cached_property
    def visible(self) -> Tensor:
        """[B, S, S]: whether node j is node i or one of its ancestors."""
        rows, size = self.tokens.shape
        visible = torch.eye(size, dtype=torch.bool, device=self.tokens.device).expand(rows, -1, -1)
        ancestors = self.parents
        for _ in range(self.height.bit_length()):  # each step doubles the reach
            visible = visible | visible.gather(1, ancestors[..., None].expand_as(visible))
            ancestors = ancestors.gather(1, ancestors)
        return visible

    def extend(self, tokens: Tensor, parents: Tensor, scores: Tensor) -> "Tree":
        """Add a level of the head's nodes [B, n] under existing ones."""
        depths, sources = self.depths.gather(1, parents) + 1, torch.full_like(tokens, HEAD)
        return self._append(tokens, parents, depths, scores, sources, self.height + 1)

    def select(self, nodes: Tensor) -> "Tree":
        """The subtree of `nodes` [B, n], which must ascend and include each one's parent."""
        tokens, parents, depths, scores, sources = (field.gather(1, nodes) for field in self._fields())
        parents = torch.searchsorted(nodes.contiguous(), parents)
        return Tree(tokens, parents, depths, scores, sources, min(self.height, nodes.shape[1] - 1))

    def best(self, size: int) -> "Tree":
        """The `size` likeliest nodes. No child outscores its parent and ties keep their order, so it is a tree."""
        if size >= self.size:
            return self
        return self.select(self.scores.argsort(dim=1, descending=True, stable=True)[:, :size].sort().values)

    def follow(self, wanted: Tensor) -> Tensor:
        """[B, S]: which nodes lie on a path from the root whose every token is the one `wanted` there."""
        wrong = ((self.tokens != wanted) | (self.sources == PADDING)) & (self.depths > 0)
        return ~(self.visible & wrong[:, None]).any(-1)

    def accept(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The acceptance rule. `choices` [B, S] is the target's next token after each node.

        Descend while the target's choice is a child. The choices are made without a look at the draft, so
        the text is the target's own, greedy or sampled. Returns the path [B, height + 1] from the root, and
        how many of its nodes [B] count.
        """
        if self.size == 1:
            return self.parents, self.depths[:, 0] + 1
        depth, leaf = (self.follow(choices.gather(1, self.parents)) * self.depths).max(1)
        on_path = self.visible[torch.arange(len(leaf), device=leaf.device), leaf]
        return on_path.byte().argsort(dim=1, descending=True, stable=True)[:, : self.height + 1], depth + 1

    def graft(self, branch: Tensor, scores: Tensor) -> "Tree":
        """Add a chain from the root: tokens [B, n], padded with -1, and their path scores.

        Where the tree already has the start of the chain, those nodes serve and stay the head's.
        """
        length = branch.shape[1]
        at = (self.depths - 1).clamp(0, length - 1)
        shared = self.follow(branch.gather(1, at).masked_fill(self.depths > length, -1))
        raised = torch.where(shared, self.scores.maximum(scores.gather(1, at)), self.scores)
        start, leaf = (shared * self.depths).max(1, keepdim=True)
        steps = torch.arange(length, device=branch.device)
        rest = (start + steps).clamp(max=length - 1)
        real = (start + steps < length) & (branch.gather(1, rest) >= 0)
        parents = torch.where(steps == 0, leaf, self.size + steps - 1) * real
        return Tree(self.tokens, self.parents, self.depths, raised, self.sources, self.height)._append(
            branch.gather(1, rest) * real,
            parents,
            torch.where(real, start + steps + 1, 1),
            scores.gather(1, rest) * real,
            torch.where(real, LOOKUP, PADDING),
            max(self.height, length),
        )

    def _fields(self) -> tuple[Tensor, ...]:
        return self.tokens, self.parents, self.depths, self.scores, self.sources

    def _append(
        self, tokens: Tensor, parents: Tensor, depths: Tensor, scores: Tensor, sources: Tensor, height: int
    ) -> "Tree":
        pairs = zip(self._fields(), (tokens, parents, depths, scores, sources), strict=True)
        tokens, parents, depths, scores, sources = (torch.cat(pair, 1) for pair in pairs)
        return Tree(tokens, parents, depths, scores, sources, height)


register_dataclass(Tree)  # so that a CUDA graph can return one
