"""What `decode=auto` has learnt about a head's drafts."""

import math
from collections import defaultdict

import numpy as np
from torch import Tensor

from eagle.config import MAX_NODES
from eagle.decoding.sequence import Update
from eagle.decoding.tree import HEAD, Tree

BINS = 16
USUAL_CHILD_CHANCES = (0.5, 0.12)
PRIOR_TRIES = 6.0  # how many observations the head's own word is worth

GOOD_CHANCE = 0.75  # of each draft token of a good head; where even that would not pay, drafting starts paused
TRIAL_ROUNDS = 6  # that are drafted before drafting may be paused
SHORTEST_PAUSE, LONGEST_PAUSE = 128, 1024  # rounds at batch 1
LONGEST_PAUSE_FACTOR = 8  # in a batch, a trial costs more rounds, since the head must first read every sequence
MARGIN = 1.05  # the speed-up that repays the head for also reading each prompt
DOUBT = 0.3  # how far below the truth one round's expected speed-up can lie
MEMORY = 0.97  # of the running averages, per round


def calibration_bins(probabilities: Tensor, is_best_child: Tensor) -> Tensor:
    """The bins are even in the square root of the probability, since most candidates are unlikely ones."""
    return (probabilities.sqrt() * BINS).long().clamp(0, BINS - 1) + BINS * ~is_best_child


class Calibration:
    """How often the target agrees with a candidate, by the head's own probability for it.

    A node's best child is counted apart from its other children, as are the first level and the deeper ones, and greedy
    and sampled rounds.
    """

    def __init__(self) -> None:
        self._centres = np.tile(((np.arange(BINS) + 0.5) / BINS) ** 2, 2)
        self._tries = np.zeros((2, 2, 2 * BINS))  # [sampled, deeper, bin]
        self._hits = np.zeros_like(self._tries)

    def chances(self, sampled: bool) -> np.ndarray:
        """[2, bins]: the chance of agreement in each bin, at the first level and at deeper ones.

        A bin with few tries leans on the head's word, as far as that has held up over all bins.
        """
        tries = self._tries[int(sampled)]
        hits = self._hits[int(sampled)]
        reliability = (hits.sum(1) + 1) / (tries @ self._centres + 1)
        prior = np.minimum(self._centres * reliability[:, None], 1)
        return (hits + PRIOR_TRIES * prior) / (tries + PRIOR_TRIES)

    def learn(self, sampled: bool, candidates: Tree, bins: np.ndarray, updates: list[Update]) -> None:
        """Count every candidate under a node that the target wrote, verified or not. `bins` is [B, nodes]."""
        columns = (field.tolist() for field in (candidates.tokens, candidates.parents, candidates.sources, bins))
        for update, tokens, parents, sources, own_bins in zip(updates, *columns, strict=False):
            children = defaultdict(list)
            for node, source in enumerate(sources):
                if source == HEAD:
                    children[parents[node]].append(node)
            reached = 0
            for level, written in enumerate(update.token_ids):
                judged = children[reached]
                reached = -1
                for node in judged:
                    place = (int(sampled), min(level, 1), own_bins[node])
                    self._tries[place] += 1
                    if tokens[node] == written:
                        self._hits[place] += 1
                        reached = node

    def child_chances(self, sampled: bool) -> np.ndarray:
        """[2]: the mean chances of the best child and of another one, below the first level."""
        tries, hits = (counts[int(sampled), 1].reshape(2, BINS).sum(1) for counts in (self._tries, self._hits))
        return (hits + PRIOR_TRIES * np.array(USUAL_CHILD_CHANCES)) / (tries + PRIOR_TRIES)


class DraftStats:
    """Running averages of what drafts have been like, which say whether the next one would pay."""

    def __init__(self) -> None:
        self.expected_tokens = np.cumsum(
            GOOD_CHANCE ** np.arange(MAX_NODES)
        )  # per sequence, from the best 1, 2, ... nodes
        self.levels = 1.0
        self.rounds = 0  # that were drafted since the latest pause
        self._paused_rounds = 0
        self._pause_length = SHORTEST_PAUSE

    @property
    def paused(self) -> bool:
        return self._paused_rounds > 0

    @property
    def on_trial(self) -> bool:
        """Whether the latest drafts are among the first, which decide if drafting goes on."""
        return self.rounds <= TRIAL_ROUNDS and not self.paused

    def should_draft(self, expected_speedup: float, batch_size: int) -> bool:
        """Drafting that does not pay is paused, and retried at ever longer intervals in case the text gets easier."""
        doubt = 0 if self.paused or not self.rounds else DOUBT / math.sqrt(self.rounds)
        if not 0 < self.rounds < TRIAL_ROUNDS and expected_speedup + doubt < MARGIN:
            self._paused_rounds += 1
            if self._paused_rounds <= self._pause_length * min(batch_size, LONGEST_PAUSE_FACTOR):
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
