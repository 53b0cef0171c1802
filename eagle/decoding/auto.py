"""`decode=auto`: each draft is sized to give the most tokens per second, down to no draft at all.

A tree's expected yield is the sum of its nodes' path probabilities, and time has a price: the tokens that
the engine would write in it. A level is drafted, and a node verified, when it yields more than it costs.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eagle.config import MAX_NODES
from eagle.decoding.costs import Costs
from eagle.decoding.sequence import Row, Update
from eagle.decoding.shapes import Shape
from eagle.decoding.tree import Tree

BINS = 16
PRIOR_TRIES = 6.0
TRIAL_ROUNDS, SHORTEST_REST, LONGEST_REST = 6, 32, 1024
MARGIN = 1.05  # the speed-up that repays the head for also reading each prompt
HOPE = 1.3  # a level is worth more than its average children: its poor ones are dropped, its good ones go deeper
MEMORY = 0.97  # of the running averages, per round


class Calibration:
    """How often the target agrees with a candidate, by the head's own probability for it.

    A node's best child is counted apart from its others, as are first and deeper levels, and greedy and
    sampled rounds.
    """

    def __init__(self) -> None:
        # Bins are even in the square root of the probability: most candidates are unlikely ones.
        self.centres = np.tile(((np.arange(BINS) + 0.5) / BINS) ** 2, 2)
        self.tries, self.hits = np.zeros((2, 2, 2, 2 * BINS))

    def bins(self, probabilities: np.ndarray) -> np.ndarray:
        """probabilities [..., children], best first."""
        bins = (np.sqrt(np.fmax(probabilities, 0)) * (BINS - 1e-3)).astype(int)
        bins[..., 1:] += BINS
        return bins

    def chances(self, sampling: bool, level: int, bins: np.ndarray) -> np.ndarray:
        """A bin with few tries leans on the head's word, as far as that has held up over all bins."""
        kind = (int(sampling), min(level, 1))
        tries, hits = self.tries[kind], self.hits[kind]
        prior = np.minimum(self.centres * ((hits.sum() + 1) / (tries @ self.centres + 1)), 1)
        return ((hits + PRIOR_TRIES * prior) / (tries + PRIOR_TRIES))[bins]

    def count(self, sampling: bool, level: int, bins: np.ndarray, hits: np.ndarray) -> None:
        kind = (int(sampling), min(level, 1))
        self.tries[kind] += np.bincount(bins, minlength=2 * BINS)
        self.hits[kind] += np.bincount(bins, hits, minlength=2 * BINS)


class Pace:
    """Running averages of what drafts have been like, which say whether the next one would pay."""

    def __init__(self) -> None:
        self.children = np.array([0.5, 0.12, 0.06, 0.03])  # the chances of a node's best children
        self.expected = np.ones(MAX_NODES)  # tokens per row from a draft's best 1, 2, ... nodes
        self.levels = 1.0
        self._rounds, self._rested, self._rest = 0, 0, SHORTEST_REST

    @property
    def resting(self) -> bool:
        return self._rested > 0

    def drafts(self, speedup: float) -> bool:
        """A head that does not pay rests, for ever longer between trials, in case the text has become easier."""
        if self._rounds >= TRIAL_ROUNDS and speedup < MARGIN:
            self._rested += 1
            if self._rested <= self._rest:
                return False
            self._rounds, self._rest = 1, min(2 * self._rest, LONGEST_REST)
        elif self._rounds > LONGEST_REST:
            self._rest = SHORTEST_REST
        self._rested = 0
        return True

    def record(self, expected: np.ndarray, levels: int) -> None:
        self._rounds += 1
        weight = max(1 / self._rounds, 1 - MEMORY)
        self.expected *= 1 - weight
        self.expected[: len(expected)] += weight * expected
        self.expected[len(expected) :] += weight * expected[-1]
        self.levels += weight * (levels - self.levels)


class AutoTree(Shape):
    def __init__(
        self, costs: Costs, calibration: Calibration, pace: Pace, depth: int, branches: int, nodes: int
    ) -> None:
        self.costs, self.calibration, self.pace = costs, calibration, pace
        self.depth, self.branches, self.nodes = depth, branches, nodes
        self._most_branches = branches
        self._sizes = np.arange(1, nodes + 1)

    @property
    def resting(self) -> bool:  # type: ignore[override]
        return self.pace.resting

    def begin(self, rows: Sequence[Row]) -> int:
        self._rows, self._context = len(rows), max(len(row.tokens) for row in rows)
        self._sampling = any(row.settings.temperature for row in rows)
        self._verify = self.costs.verify(self._rows, self._sizes, self._context)
        # Unlikely children only cost time to rank, unless nodes are nearly free.
        self.branches = min(self._most_branches, max(2, int((self._verify < 1.15 * self._verify[0]).sum())))
        drafting = self.costs.waking + self.pace.levels * self.costs.level(self._rows, 2, self._context)
        rate = (self.pace.expected[: self.nodes] / (self._verify + drafting)).max()
        # Tokens per row and second: what this engine can do now, and never less than plain decoding.
        self._price = max(rate, 1 / self._verify[0])
        self._bins: list[np.ndarray] = []
        self._candidates: Tree | None = None
        return self.depth if self.pace.drafts(rate * self._verify[0]) else 0

    def weigh(self, level: int, probabilities: Tensor) -> Tensor:
        bins = self.calibration.bins(probabilities.cpu().numpy())
        self._bins.append(bins)
        chances = self.calibration.chances(self._sampling, level, bins)
        if level:
            usual = chances[:, 0, : len(self.pace.children)].mean(0)
            self.pace.children[: len(usual)] += (1 - MEMORY) * (usual - self.pace.children[: len(usual)])
        return torch.from_numpy(chances.astype(np.float32)).to(probabilities.device)

    def expand(self, level: int, tree: Tree, scores: Tensor) -> Tensor | None:
        """Go on if the children that the best candidates are likely to have would repay a level."""
        best, chosen = scores.topk(self.branches)
        known, parents = tree.scores.cpu().numpy(), best.cpu().numpy()
        hoped = parents[..., None] * np.minimum(HOPE * self.pace.children, 1)
        both = np.concatenate([known, hoped.reshape(self._rows, -1)], 1)
        value, size = self._value(both)
        # A child can be verified only if its parent is.
        width = max(1, round((parents >= np.sort(both)[:, -size, None]).sum() / self._rows))
        cost = self.costs.level(self._rows, width, self._context)
        if value - self._price * cost <= self._value(known)[0]:
            return None
        return chosen[:, :width]

    def prune(self, tree: Tree) -> Tree:
        self._candidates = tree
        self.pace.record(self._expected(tree.scores.cpu().numpy()), tree.height)
        return tree

    def trim(self, tree: Tree) -> Tree:
        return tree if tree.size == 1 else tree.best(self._value(tree.scores.cpu().numpy())[1])

    def learn(self, updates: Sequence[Update]) -> None:
        """Every candidate under a node that the target wrote has now been judged, verified or not."""
        if self._candidates is None:
            return
        tokens, parents = self._candidates.tokens.cpu().numpy(), self._candidates.parents.cpu().numpy()
        node, start = np.zeros((self._rows, 1), int), 1
        for level, bins in enumerate(self._bins):
            span = slice(start, start + bins[0].size)
            written = np.array([update.token_ids[level : level + 1] or [-1] for update in updates])
            judged = (parents[:, span] == node) & (written >= 0)
            if not judged.any():
                break
            hits = judged & (tokens[:, span] == written)
            self.calibration.count(self._sampling, level, bins.reshape(judged.shape)[judged], hits[judged])
            node, start = np.where(hits.any(1), start + hits.argmax(1), -1)[:, None], span.stop

    def _expected(self, scores: np.ndarray) -> np.ndarray:
        """Tokens per row from verifying each row's best 1, 2, ... nodes."""
        return -np.sort(-scores)[:, : self.nodes].mean(0).cumsum()

    def _value(self, scores: np.ndarray) -> tuple[float, int]:
        """The best of: expected tokens per row less the price of verifying; and the tree size that gives it."""
        expected = self._expected(scores)
        values = expected - self._price * self._verify[: len(expected)]
        return float(values.max()), int(values.argmax()) + 1
