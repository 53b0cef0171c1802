"""What `decode=auto` has learnt about a head's drafts."""

import numpy as np

from eagle.config import MAX_NODES
from eagle.decoding.sequence import Update
from eagle.decoding.tree import HEAD, Tree

BINS = 16
PRIOR_TRIES = 6.0  # how many observations the head's own word is worth

TRIAL_ROUNDS = 6  # that are drafted before drafting may be paused
SHORTEST_PAUSE, LONGEST_PAUSE = 32, 1024  # rounds
MARGIN = 1.05  # the speed-up that repays the head for also reading each prompt
MEMORY = 0.97  # of the running averages, per round


class Calibration:
    """How often the target agrees with a candidate, by the head's own probability for it.

    A node's best child is counted apart from its other children, as are the first level and the deeper ones, and greedy
    and sampled rounds.
    """

    def __init__(self) -> None:
        # The bins are even in the square root of the probability, since most candidates are unlikely ones.
        self._centres = np.tile(((np.arange(BINS) + 0.5) / BINS) ** 2, 2)
        self._tries = np.zeros((2, 2, 2 * BINS))  # [sampled, deeper, bin]
        self._hits = np.zeros_like(self._tries)

    def bins(self, probabilities: np.ndarray, is_best_child: np.ndarray) -> np.ndarray:
        by_probability = (np.sqrt(np.fmin(np.fmax(probabilities, 0), 1)) * (BINS - 1e-3)).astype(int)
        return by_probability + BINS * ~is_best_child

    def chances(self, sampled: bool, level: int, bins: np.ndarray) -> np.ndarray:
        """The chance of agreement in each of `bins`.

        A bin with few tries leans on the head's word, as far as that has held up over all bins.
        """
        kind = (int(sampled), min(level, 1))
        tries = self._tries[kind]
        hits = self._hits[kind]
        reliability = (hits.sum() + 1) / (tries @ self._centres + 1)
        prior = np.minimum(self._centres * reliability, 1)
        return ((hits + PRIOR_TRIES * prior) / (tries + PRIOR_TRIES))[bins]

    def learn(self, sampled: bool, candidates: Tree, bins: np.ndarray, updates: list[Update]) -> None:
        """Count every candidate under a node that the target wrote, verified or not. `bins` is [B, nodes]."""
        batch = slice(len(updates))
        tokens = candidates.tokens[batch].cpu().numpy()
        parents = candidates.parents[batch].cpu().numpy()
        is_heads = candidates.sources[batch].cpu().numpy() == HEAD
        reached = np.zeros((len(updates), 1), int)  # the node that each sequence has come to; -1 once it left the tree
        for level in range(candidates.height):
            written = np.array([update.token_ids[level : level + 1] or [-1] for update in updates])
            is_judged = (parents == reached) & is_heads & (written >= 0)
            if not is_judged.any():
                break
            is_hit = is_judged & (tokens == written)
            kind = (int(sampled), min(level, 1))
            self._tries[kind] += np.bincount(bins[is_judged], minlength=2 * BINS)
            self._hits[kind] += np.bincount(bins[is_hit], minlength=2 * BINS)
            reached = np.where(is_hit.any(1), is_hit.argmax(1), -1)[:, None]


class DraftStats:
    """Running averages of what drafts have been like, which say whether the next one would pay."""

    def __init__(self) -> None:
        self.child_chances = np.array([0.5, 0.12, 0.06, 0.03])  # of a node's best children
        self.expected_tokens = np.ones(MAX_NODES)  # per sequence, from a draft's best 1, 2, ... nodes
        self.levels = 1.0
        self.rounds = 0  # that were drafted since the latest pause
        self._paused_rounds = 0
        self._pause_length = SHORTEST_PAUSE

    @property
    def paused(self) -> bool:
        return self._paused_rounds > 0

    def should_draft(self, expected_speedup: float) -> bool:
        """Drafting that does not pay is paused, and retried at ever longer intervals in case the text gets easier."""
        if self.rounds >= TRIAL_ROUNDS and expected_speedup < MARGIN:
            self._paused_rounds += 1
            if self._paused_rounds <= self._pause_length:
                return False
            self.rounds = 1
            self._pause_length = min(2 * self._pause_length, LONGEST_PAUSE)
        elif self.rounds > LONGEST_PAUSE:
            self._pause_length = SHORTEST_PAUSE
        self._paused_rounds = 0
        return True

    def record_draft(self, expected_tokens: np.ndarray, levels: int) -> None:
        """`expected_tokens` is from the draft's best 1, 2, ... nodes. More nodes than it has would add nothing."""
        self.rounds += 1
        weight = max(1 / self.rounds, 1 - MEMORY)
        self.expected_tokens *= 1 - weight
        self.expected_tokens[: len(expected_tokens)] += weight * expected_tokens
        self.expected_tokens[len(expected_tokens) :] += weight * expected_tokens[-1]
        self.levels += weight * (levels - self.levels)

    def record_children(self, chances: np.ndarray) -> None:
        """`chances` [B, children] are those of one node's children in each sequence, the best first."""
        mean = chances[:, : len(self.child_chances)].mean(0)
        known = self.child_chances[: len(mean)]
        known += (1 - MEMORY) * (mean - known)
