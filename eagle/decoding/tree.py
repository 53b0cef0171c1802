"""Draft trees as tensors. A chain is a tree of one branch, and plain decoding a tree of one node."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from eagle.attention import AttentionMetadata, CacheSpans

TARGET, HEAD, LOOKUP = range(3)  # who proposed a token
PADDING = -1  # the source of a node that only fills a tree up to the size of the others
SOURCE_NAMES = {TARGET: "target", HEAD: "head", LOOKUP: "lookup"}


@dataclass
class Tree:
    """B trees of S nodes each. Node 0 is the root, which is a sequence's last token. Parents precede children."""

    tokens: Tensor  # [B, S]
    parents: Tensor  # [B, S]; the root is its own parent
    depths: Tensor  # [B, S]
    scores: Tensor  # [B, S]: the estimated probability that the path to a node is accepted
    sources: Tensor  # [B, S]
    height: int  # no node is deeper

    @classmethod
    def root(cls, tokens: Tensor) -> "Tree":
        """Trees that hold only these tokens [B]."""
        zeros = torch.zeros_like(tokens[:, None])
        return cls(tokens[:, None], zeros, zeros, torch.ones_like(zeros, dtype=torch.float32), zeros, height=0)

    @property
    def size(self) -> int:
        return self.tokens.shape[1]

    @cached_property
    def mask(self) -> Tensor:
        """[B, S, S]: whether node j is node i or one of its ancestors."""
        batch_size, size = self.tokens.shape
        mask = torch.eye(size, dtype=torch.bool, device=self.tokens.device).expand(batch_size, -1, -1)
        ancestors = self.parents
        for _ in range(self.height.bit_length()):  # each step doubles the reach
            mask = mask | mask.gather(1, ancestors[..., None].expand_as(mask))
            ancestors = ancestors.gather(1, ancestors)
        return mask

    def attention_metadata(self, spans: CacheSpans) -> AttentionMetadata:
        """The pass in which each node sees its sequence's prefix and its own ancestors."""
        if self.size == 1:
            return AttentionMetadata.causal(spans, [1] * len(self.tokens))
        return AttentionMetadata.masked(spans, self.mask, self.depths)

    def extend(self, tokens: Tensor, parents: Tensor, scores: Tensor) -> "Tree":
        """Add a level of the head's nodes under existing ones. Each argument is [B, n]."""
        depths = self.depths.gather(1, parents) + 1
        return self._append(Tree(tokens, parents, depths, scores, torch.full_like(tokens, HEAD), self.height + 1))

    def graft(self, branch: Tensor, scores: Tensor) -> "Tree":
        """Add a chain from the root, given as tokens [B, n], padded with -1, and their path scores [B, n].

        Where the tree already has the start of the chain, those nodes serve, and stay the head's.
        """
        length = branch.shape[1]
        place_in_branch = (self.depths - 1).clamp(0, length - 1)
        wanted = branch.gather(1, place_in_branch).masked_fill(self.depths > length, -1)
        is_shared = self.on_path(wanted)
        raised_scores = torch.where(is_shared, self.scores.maximum(scores.gather(1, place_in_branch)), self.scores)
        shared_length, last_shared = (is_shared * self.depths).max(1, keepdim=True)

        steps = torch.arange(length, device=branch.device)
        rest = (shared_length + steps).clamp(max=length - 1)
        tokens = branch.gather(1, rest)
        is_real = (shared_length + steps < length) & (tokens >= 0)
        parents = torch.where(steps == 0, last_shared, self.size + steps - 1)
        new_nodes = Tree(
            tokens=tokens * is_real,
            parents=parents * is_real,
            depths=torch.where(is_real, shared_length + steps + 1, 1),
            scores=scores.gather(1, rest) * is_real,
            sources=torch.where(is_real, LOOKUP, PADDING),
            height=max(self.height, length),
        )
        return replace(self, scores=raised_scores)._append(new_nodes)

    def select(self, nodes: Tensor) -> "Tree":
        """The subtree of `nodes` [B, n], in which each one's parent must come before it."""
        tokens, old_parents, depths, scores, sources = (field.gather(1, nodes) for field in self._fields())
        _, parents = (old_parents[..., None] == nodes[:, None]).max(-1)
        return Tree(tokens, parents, depths, scores, sources, min(self.height, nodes.shape[1] - 1))

    def first(self, size: int) -> "Tree":
        """The subtree of the first `size` nodes."""
        tokens, parents, depths, scores, sources = (field[:, :size] for field in self._fields())
        return Tree(tokens, parents, depths, scores, sources, min(self.height, size - 1))

    def best_first(self) -> Tensor:
        """[B, S]: the nodes by score. No child outscores its parent, and ties keep their order, so parents lead."""
        return self.scores.argsort(dim=1, descending=True, stable=True)

    def best(self, size: int) -> "Tree":
        """The `size` likeliest nodes, in their present order."""
        if size >= self.size:
            return self
        return self.select(self.best_first()[:, :size].sort().values)

    def on_path(self, wanted: Tensor) -> Tensor:
        """[B, S]: which nodes are reached from the root through nodes that all hold the token `wanted` [B, S] there."""
        is_wrong = ((self.tokens != wanted) | (self.sources == PADDING)) & (self.depths > 0)
        return ~(self.mask & is_wrong[:, None]).any(-1)

    def accept(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The acceptance rule. `choices` [B, S] is the target's next token after each node.

        It descends while the target's choice is a child. The choices are made without a look at the draft, so the text
        is the target's own, greedy or sampled. Returns the path [B, height + 1] from the root, and how many of its
        nodes [B] count.
        """
        if self.size == 1:
            return self.parents, self.depths[:, 0] + 1
        is_accepted = self.on_path(choices.gather(1, self.parents))
        depth, deepest = (is_accepted * self.depths).max(1)
        is_on_path = self.mask[torch.arange(len(deepest), device=deepest.device), deepest]
        path = is_on_path.byte().argsort(dim=1, descending=True, stable=True)[:, : self.height + 1]
        return path, depth + 1

    def _fields(self) -> tuple[Tensor, ...]:
        return self.tokens, self.parents, self.depths, self.scores, self.sources

    def _append(self, nodes: "Tree") -> "Tree":
        pairs = zip(self._fields(), nodes._fields(), strict=True)
        tokens, parents, depths, scores, sources = (torch.cat(pair, 1) for pair in pairs)
        return Tree(tokens, parents, depths, scores, sources, nodes.height)
