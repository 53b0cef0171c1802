"""The shape of a round that can look at its draft: it drafts a level, and verifies a node, only if that pays."""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.decoding.draft_stats import calibration_bins
from eagle.decoding.shapes import Draft, TreeShape
from eagle.decoding.tree import Tree

LEAST_GAIN = 0.1  # of a plain round's tokens; a smaller one would go to making the draft


class Estimates(NamedTuple):
    """A price is the tokens that the batch would write in the time that something takes."""

    chances: Tensor  # [2, bins]: that the target agrees with a candidate, at the first level and at deeper ones
    hopes: Tensor  # [n]: the chances to expect of a node's best children
    verify_prices: Tensor  # [most nodes]: of verifying trees of 1, 2, ... nodes
    level_price: Tensor


@dataclass
class AdaptiveTree(TreeShape):
    """A tree's expected yield is the sum of its nodes' scores, and its value is that yield less its price."""

    estimates: Estimates
    depth: int = 0
    branches: int = 1
    width: int = 1  # nodes that each level expands
    _bins: list[Tensor] = field(default_factory=list, init=False)  # [B, n] for each level of the latest draft

    def weigh(self, level: int, probabilities: Tensor) -> Tensor:
        is_best_child = torch.arange(self.branches, device=probabilities.device) == 0
        bins = calibration_bins(probabilities, is_best_child)
        self._bins[level:] = [bins.flatten(1)]
        return self.estimates.chances[min(level, 1)].take(bins)

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor | None:
        """Go on if the children that the best candidates are likely to have would repay a level."""
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.width]
        hoped = scores.gather(1, best)[..., None] * self.estimates.hopes
        value_with = self._values(torch.cat([tree.scores, hoped.flatten(1)], 1)).amax()
        value_without = self._values(tree.scores).amax()
        return best if value_with - value_without > self.estimates.level_price else None

    def could_pay(self, scores: list[list[float]]) -> bool:
        if self.depth:  # there is a draft anyway
            return True
        plain, *prices = self.estimates.verify_prices.tolist()
        gains = accumulate(map(sum, zip(*scores, strict=True)))
        return any(gain - (price - plain) > LEAST_GAIN * plain for gain, price in zip(gains, prices, strict=False))

    def finish(self, tree: Tree) -> Draft:
        order = tree.best_first()
        levels = len(self._bins) if self.depth else 0
        bins = None
        if levels:  # the root comes before the head's nodes, and other drafters' after them
            own_bins = torch.cat(self._bins, 1)
            bins = F.pad(own_bins, (1, tree.size - 1 - own_bins.shape[1])).gather(1, order)
        # With one height for every draft, trees of one size share a graph.
        ranked = replace(tree.select(order), height=max(tree.height, self.depth))
        return Draft(ranked, levels, self._values(tree.scores).argmax() + 1, bins)

    def _values(self, scores: Tensor) -> Tensor:
        """The value of verifying each tree's best 1, 2, ... nodes, whose `scores` are [B, n]."""
        prices = self.estimates.verify_prices[: scores.shape[1]]
        best_first = scores.sort(descending=True).values[:, : len(prices)]
        return best_first.sum(0).cumsum(0) - prices
