"""`decode=auto`: each draft is sized to give the most tokens per second, down to no draft at all.

A tree's expected yield is the sum of its nodes' path probabilities, calibrated by what the target has agreed with so
far. Every few rounds, the tuner finds the size with the most expected tokens per second. A round can then still change
its mind while it drafts, unless it is a CUDA graph.
"""

from dataclasses import replace

import numpy as np
import torch

from eagle.backends.cuda.graphs import padded_batch_size
from eagle.decoding.adaptive import AdaptiveTree, Estimates
from eagle.decoding.costs import RoundCosts
from eagle.decoding.draft_stats import Calibration, DraftStats, calibration_bins
from eagle.decoding.policy import RoundReport, SizePolicy
from eagle.decoding.sequence import Sequence
from eagle.decoding.shapes import PLAIN, DynamicTree, TreeShape
from eagle.decoding.tree import HEAD, Tree

HOPE = 1.3  # a level is worth more than its average children: its poor ones are dropped, and its good ones go deeper
NEARLY_FREE = 1.15  # a pass up to this much dearer than a plain one
ROUNDS_PER_ESTIMATE = 12
PAUSED_ROUNDS_PER_ESTIMATE = 64
PLAIN_ROUNDS_PER_CORRECTION = 4  # a small model's plain round is so short that correcting by each would show

# Each needs a graph of its own for each batch size, so there are few. They are (depth, branches, nodes).
GRAPH_SIZES = ((1, 1, 2), (2, 2, 4), (4, 4, 8), (5, 6, 16), (6, 8, 32), (7, 10, 60))


def graph_sizes(largest: DynamicTree) -> list[DynamicTree]:
    """The trees that rounds in CUDA graphs choose among."""
    limits = (largest.depth, largest.branches, largest.nodes)
    return list(dict.fromkeys(DynamicTree(*map(min, size, limits)) for size in GRAPH_SIZES))


class TreeSizeTuner(SizePolicy):
    """Chooses among `sizes`, or with None among all trees within `largest`."""

    largest: DynamicTree

    def __init__(
        self,
        largest: DynamicTree,
        sizes: list[DynamicTree] | None,
        costs: RoundCosts,
        calibration: Calibration,
        stats: DraftStats,
        device: torch.device,
    ) -> None:
        super().__init__(largest)
        self.sizes = sizes
        self.costs = costs
        self.calibration = calibration
        self.stats = stats
        self.device = device
        self._node_counts = np.arange(1, largest.nodes + 1)
        self._batch_size = 0
        self._sampled = False
        self._with_head: TreeShape = PLAIN
        self._without_head: TreeShape = PLAIN
        self._age = 0  # of the estimate, in rounds

    @property
    def paused(self) -> bool:
        return self.stats.paused or not self.stats.rounds

    def plan(self, sequences: list[Sequence]) -> TreeShape:
        batch_size = len(sequences) if self.sizes is None else padded_batch_size(len(sequences))
        sampled = any(sequence.settings.temperature for sequence in sequences)
        self._context = sum(len(sequence.tokens) for sequence in sequences) // len(sequences)
        self._age += 1
        lifetime = PAUSED_ROUNDS_PER_ESTIMATE if self.paused or not self.max_depth else ROUNDS_PER_ESTIMATE
        is_stale = self._age >= lifetime or (self.max_depth and self.stats.on_trial)
        if is_stale or (batch_size, sampled) != (self._batch_size, self._sampled):
            self._batch_size = batch_size
            self._sampled = sampled
            self._estimate()
        return self._with_head if self.stats.should_draft(self._speedup, len(sequences)) else self._without_head

    def learn(self, report: RoundReport) -> None:
        draft = report.draft
        if not draft.levels and report.nodes == 1 and self._age % PLAIN_ROUNDS_PER_CORRECTION:
            return
        if draft.levels:
            if draft.bins is None:
                bins, scores = self._calibrate(draft.tree, len(report.updates))
            else:
                bins = draft.bins.cpu().numpy()
                # Other drafters go on while the head is paused, so their nodes say nothing for it.
                scores = draft.tree.scores.cpu().numpy() * (draft.tree.sources.cpu().numpy() <= HEAD)
            best_first = np.sort(scores)[:, ::-1][:, : self.largest.nodes]
            self.stats.record_draft(best_first.sum(0).cumsum() / len(scores), draft.levels)
            self.calibration.learn(self._sampled, draft.tree, bins, report.updates)

        draft_seconds = self._draft_seconds(draft.levels, self._width) if draft.levels else 0.0
        if report.draft_seconds is None:
            verify_seconds = report.seconds - draft_seconds
        else:
            verify_seconds = report.seconds - report.draft_seconds
            if draft.levels:
                self.costs.correct_draft(report.draft_seconds, expected=draft_seconds)
        self.costs.correct_verify(verify_seconds, self._batch_size, report.nodes, self._context)

    def _estimate(self) -> None:
        """Find the shapes for the next rounds, and the speed-up to expect of the head."""
        self._age = 0
        verify_seconds = self.costs.verify(self._batch_size, self._node_counts, self._context)
        if self.sizes is None:
            # Unlikely children only cost time to rank and to expand, unless nodes are nearly free.
            nearly_free_nodes = int((verify_seconds < NEARLY_FREE * verify_seconds[0]).sum())
            self._width = min(self.largest.branches, max(1, nearly_free_nodes // 2))
            nodes = self._node_counts
            draft_seconds = np.array(self._draft_seconds(self.stats.levels, self._width))
        else:
            nodes = np.array([size.nodes for size in self.sizes])
            draft_seconds = np.array([self._draft_seconds(size.depth, size.branches) for size in self.sizes])
        rates = self.stats.expected_tokens[nodes - 1] / (verify_seconds[nodes - 1] + draft_seconds)
        plain_rate = 1 / verify_seconds[0]
        self._speedup = rates.max() / plain_rate

        if self.sizes is None:
            self._with_head = self._adaptive_tree(verify_seconds, max(rates.max(), plain_rate))
            self._without_head = replace(self._adaptive_tree(verify_seconds, plain_rate), depth=0)
        else:  # with nothing known yet, a middling tree shows the most
            self._with_head = self.sizes[rates.argmax() if self.stats.rounds else len(self.sizes) // 2]
            self._width = self._with_head.branches

    def _adaptive_tree(self, verify_seconds: np.ndarray, rate: float) -> AdaptiveTree:
        """`rate` is what the engine writes per sequence and second."""
        price = rate * self._batch_size
        level_seconds = self.costs.level(self._batch_size, self._width, self._context)
        estimates = (
            self.calibration.chances(self._sampled),
            self._hopes(),
            price * verify_seconds,
            price * level_seconds,
        )
        tensors = (torch.tensor(values, dtype=torch.float32).to(self.device) for values in estimates)
        branches = min(self.largest.branches, self._width + 1)
        return AdaptiveTree(Estimates(*tensors), self.max_depth, branches, self._width)

    def _draft_seconds(self, levels: float, width: int) -> float:
        return self.costs.draft(self._batch_size, levels, width, self._context)

    def _hopes(self) -> np.ndarray:
        return np.minimum(HOPE * self.calibration.child_chances(self._sampled), 1)

    def _calibrate(self, tree: Tree, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """A tree from a CUDA graph holds the head's own probabilities. Returns its nodes' bins and calibrated scores.

        The scores include hoped-for children of the leaves, which tell whether a larger tree would pay.
        """
        fields = (tree.scores, tree.parents, tree.depths, tree.sources)
        raw_scores, parents, depths, sources = (field[:batch_size].cpu().numpy() for field in fields)
        probabilities = raw_scores / np.take_along_axis(raw_scores, parents, 1).clip(min=1e-30)
        is_best_child = parents != np.roll(parents, 1, 1)  # siblings lie side by side, the best first
        is_best_child[:, 1:2] = True
        bins = calibration_bins(torch.from_numpy(probabilities), torch.from_numpy(is_best_child)).numpy()

        chances = self.calibration.chances(self._sampled)
        scores = (depths == 0).astype(float)
        for level in range(tree.height):
            is_in_level = (depths == level + 1) & (sources == HEAD)
            path_chances = np.take_along_axis(scores, parents, 1) * chances[min(level, 1), bins]
            scores = np.where(is_in_level, path_chances, scores)
        leaf_scores = scores.copy()
        np.put_along_axis(leaf_scores, parents, 0, 1)
        hoped = leaf_scores[..., None] * self._hopes()
        return bins, np.concatenate([scores, hoped.reshape(batch_size, -1)], 1)
