"""`decode=auto`: each draft is sized to give the most tokens per second, down to no draft at all.

A tree's expected yield is the sum of its nodes' path probabilities, calibrated by what the target has agreed with so
far. Before each round, the tuner finds the size with the most expected tokens per second. An eager round can then still
change its mind while it drafts; a round in a CUDA graph cannot.
"""

import numpy as np
import torch
from torch import Tensor

from eagle.backends.cuda.graphs import padded_batch_size
from eagle.decoding.costs import RoundCosts
from eagle.decoding.draft_stats import Calibration, DraftStats
from eagle.decoding.policy import SizePolicy
from eagle.decoding.sequence import Sequence, Update
from eagle.decoding.shapes import PLAIN, DynamicTree, TreeShape
from eagle.decoding.tree import HEAD, Tree

HOPE = 1.3  # a level is worth more than its average children: its poor ones are dropped, and its good ones go deeper
NEARLY_FREE = 1.15  # a pass up to this much dearer than a plain one

# Each needs a graph of its own for each batch size, so there are few. They are (depth, branches, nodes).
GRAPH_SIZES = ((1, 1, 2), (2, 2, 4), (4, 4, 8), (5, 6, 16), (6, 8, 32), (7, 10, 60))


def graph_sizes(largest: DynamicTree) -> list[DynamicTree]:
    """The trees that rounds in CUDA graphs choose among."""
    limits = (largest.depth, largest.branches, largest.nodes)
    return list(dict.fromkeys(DynamicTree(*map(min, size, limits)) for size in GRAPH_SIZES))


class TreeSizeTuner(SizePolicy):
    """Chooses among `sizes`, or with None among all trees within `largest`."""

    def __init__(
        self,
        largest: DynamicTree,
        sizes: list[DynamicTree] | None,
        costs: RoundCosts,
        calibration: Calibration,
        stats: DraftStats,
    ) -> None:
        super().__init__(largest)
        self.max_nodes = largest.nodes
        self.sizes = sizes
        self.costs = costs
        self.calibration = calibration
        self.stats = stats
        self._node_counts = np.arange(1, largest.nodes + 1)
        self._shape: TreeShape = PLAIN

    @property
    def paused(self) -> bool:
        return self.stats.paused

    def plan(self, sequences: list[Sequence]) -> TreeShape:
        self.batch_size = len(sequences) if self.sizes is None else padded_batch_size(len(sequences))
        self.context = max(len(sequence.tokens) for sequence in sequences)
        self.sampled = any(sequence.settings.temperature for sequence in sequences)
        self.verify_seconds = self.costs.verify(self.batch_size, self._node_counts, self.context)

        nodes, draft_seconds = self._choices()
        rates = self.stats.expected_tokens[nodes - 1] / (self.verify_seconds[nodes - 1] + draft_seconds)
        plain_rate = 1 / self.verify_seconds[0]
        should_draft = self.stats.should_draft(expected_speedup=rates.max() / plain_rate)
        if self.sizes is None:
            depth = self.max_depth if should_draft else 0
            self._shape = AdaptiveTree(self, depth, price=max(rates.max(), plain_rate))
        elif not should_draft:
            self._shape = PLAIN
        else:  # with nothing known yet, a middling tree shows the most
            self._shape = self.sizes[rates.argmax() if self.stats.rounds else len(self.sizes) // 2]
        return self._shape

    def learn(self, verified: Tree, updates: list[Update]) -> None:
        if isinstance(self._shape, AdaptiveTree):
            if self._shape.candidates is None:
                return
            candidates = self._shape.candidates
            bins = self._shape.bins()
            scores = candidates.scores.cpu().numpy()
        elif self._shape.depth:
            candidates = verified
            bins, scores = self._calibrate(verified, len(updates))
        else:
            return
        self.stats.record_draft(self.expected_tokens(scores), candidates.height)
        self.calibration.learn(self.sampled, candidates, bins, updates)

    def level_seconds(self, width: int) -> float:
        return self.costs.level(self.batch_size, width, self.context)

    def expected_tokens(self, scores: np.ndarray) -> np.ndarray:
        """Tokens per sequence from verifying each tree's best 1, 2, ... nodes, whose `scores` are [B, n]."""
        best_first = -np.sort(-scores)[:, : self.max_nodes]
        return best_first.mean(0).cumsum()

    def with_children(self, scores: np.ndarray, parents: np.ndarray) -> np.ndarray:
        """`scores` [B, n], followed by the hoped-for scores of the children of nodes with the scores `parents`."""
        hoped = parents[..., None] * np.minimum(HOPE * self.stats.child_chances, 1)
        return np.concatenate([scores, hoped.reshape(len(scores), -1)], 1)

    def _choices(self) -> tuple[np.ndarray, np.ndarray | float]:
        """The node count of each size that the backend can run, and the seconds that drafting it takes."""
        if self.sizes is None:
            return self._node_counts, self.costs.first_level_extra + self.stats.levels * self.level_seconds(2)
        seconds = [self.costs.first_level_extra + size.depth * self.level_seconds(size.branches) for size in self.sizes]
        return np.array([size.nodes for size in self.sizes]), np.array(seconds)

    def _calibrate(self, tree: Tree, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """A tree from a graph holds the head's own probabilities. Returns its nodes' bins and calibrated scores.

        The scores include hoped-for children of the leaves, which tell whether a larger tree would pay.
        """
        fields = (tree.scores, tree.parents, tree.depths, tree.sources)
        raw_scores, parents, depths, sources = (field[:batch_size].cpu().numpy() for field in fields)
        probabilities = raw_scores / np.take_along_axis(raw_scores, parents, 1).clip(min=1e-30)
        is_best_child = parents != np.roll(parents, 1, 1)  # siblings lie side by side, the best first
        is_best_child[:, 1:2] = True
        bins = self.calibration.bins(probabilities, is_best_child)

        scores = (depths == 0).astype(float)
        for level in range(tree.height):
            chances = self.calibration.chances(self.sampled, level, bins)
            is_in_level = (depths == level + 1) & (sources == HEAD)
            scores = np.where(is_in_level, np.take_along_axis(scores, parents, 1) * chances, scores)
        leaf_scores = scores.copy()
        np.put_along_axis(leaf_scores, parents, 0, 1)
        return bins, self.with_children(scores, leaf_scores)


class AdaptiveTree(TreeShape):
    """The shape of one eager round. A level is drafted, and a node verified, when it yields more than it costs.

    `price` turns seconds into tokens: it is what the engine writes per sequence and second.
    """

    def __init__(self, tuner: TreeSizeTuner, depth: int, price: float) -> None:
        self.tuner = tuner
        self.depth = depth
        self.price = price
        # Unlikely children only cost time to rank, unless nodes are nearly free.
        nearly_free_nodes = int((tuner.verify_seconds < NEARLY_FREE * tuner.verify_seconds[0]).sum())
        self.branches = min(tuner.largest.branches, max(2, nearly_free_nodes))
        self.candidates: Tree | None = None
        self._bins_by_level: list[np.ndarray] = []

    def bins(self) -> np.ndarray:
        """[B, nodes]: the calibration's bin of each candidate."""
        levels = [bins.reshape(len(bins), -1) for bins in self._bins_by_level]
        root = np.zeros_like(levels[0][:, :1])
        return np.concatenate([root, *levels], 1)

    def weigh(self, level: int, probabilities: Tensor) -> Tensor:
        tuner = self.tuner
        bins = tuner.calibration.bins(probabilities.cpu().numpy(), is_best_child=np.arange(self.branches) == 0)
        self._bins_by_level.append(bins)
        chances = tuner.calibration.chances(tuner.sampled, level, bins)
        if level:
            tuner.stats.record_children(chances[:, 0])
        return torch.from_numpy(chances.astype(np.float32)).to(probabilities.device)

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor | None:
        """Go on if the children that the best candidates are likely to have would repay a level."""
        best_scores, best = scores.topk(self.branches)
        parents = best_scores.cpu().numpy()
        known = tree.scores.cpu().numpy()
        hoped = self.tuner.with_children(known, parents)
        value, size = self._best_size(hoped)
        # A child can be verified only if its parent is.
        lowest_verified = np.sort(hoped)[:, -size, None]
        width = max(1, round((parents >= lowest_verified).sum() / len(parents)))
        value_without, _ = self._best_size(known)
        if value - self.price * self.tuner.level_seconds(width) <= value_without:
            return None
        return best[:, :width]

    def prune(self, tree: Tree) -> Tree:
        self.candidates = tree
        return tree

    def choose_verified(self, tree: Tree) -> Tree:
        if tree.size == 1:
            return tree
        _, size = self._best_size(tree.scores.cpu().numpy())
        return tree.best(size)

    def _best_size(self, scores: np.ndarray) -> tuple[float, int]:
        """The highest value that verifying can have, in expected tokens less their price, and the size that has it."""
        expected = self.tuner.expected_tokens(scores)
        values = expected - self.price * self.tuner.verify_seconds[: len(expected)]
        return float(values.max()), int(values.argmax()) + 1
