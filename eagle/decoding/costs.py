"""What the parts of a round cost on this machine."""

import math
from bisect import bisect_right
from dataclasses import astuple, dataclass

import numpy as np

WIDE_LEVEL = 12  # nodes in the wider of the two levels that are timed

# The share of a round's error that is corrected. The whole machine drifts quickly, and one size against another slowly.
DRIFT_RATE = 0.15
SIZE_RATE = 0.04
LARGEST_ERROR = 0.2  # as a logarithm; a round that was interrupted, or that captured a graph, says little


@dataclass
class RoundCosts:
    """Seconds, which are measured once, interpolated, and then corrected by the rounds that run.

    A verification costs what its tokens cost the layers, however they are split into sequences. Attention adds a price
    for reading each cached token, and a price for each node that looks at it.
    """

    pass_tokens: list[int]  # the sizes of the passes that were timed
    pass_seconds: list[float]
    per_cached_token: float = 0.0
    per_cached_token_and_node: float = 0.0
    narrow_level: float = 0.0  # one level of the head over one node
    wide_level: float = 0.0  # and over WIDE_LEVEL nodes
    first_level_extra: float = 0.0  # the target's pass has pushed the head out of the processor's caches
    head_attention_share: float = 0.0  # the head's attention is the target's, with fewer layers
    drift: float = 1.0  # a factor on all of these
    draft_drift: float = 1.0  # and another on the head's
    learns: bool = True

    def __post_init__(self) -> None:
        sizes = self.pass_tokens
        are_sizes = len(sizes) == len(self.pass_seconds) >= 3 and sizes == sorted(set(sizes)) and sizes[0] == 1
        _, _, *others = astuple(self)
        are_positive = min(*self.pass_seconds, self.drift, self.draft_drift) > 0
        if not (are_sizes and are_positive and all(0 <= value < math.inf for value in [*self.pass_seconds, *others])):
            raise ValueError("these are not the costs of a round")

    def verify(self, batch_size: int, nodes: np.ndarray, context: int) -> np.ndarray:
        """A target pass over trees of each of these sizes, with `context` tokens in the mean sequence."""
        seconds = np.array([self._verify(batch_size, count, context) for count in nodes.tolist()])
        # No pass is dearer than a larger one. A size that was timed too dear would otherwise never run again.
        return np.minimum.accumulate(seconds[::-1])[::-1]

    def level(self, batch_size: int, nodes: int, context: int) -> float:
        """One level of the head over so many nodes of each sequence."""
        per_node = (self.wide_level - self.narrow_level) / (WIDE_LEVEL - 1)
        layers = self.narrow_level + per_node * (batch_size * nodes - 1)
        attention = self._attention(batch_size, nodes, context) * self.head_attention_share
        return (layers + attention) * self.drift * self.draft_drift

    def draft(self, batch_size: int, levels: float, nodes: int, context: int) -> float:
        return self.first_level_extra * self.drift * self.draft_drift + levels * self.level(batch_size, nodes, context)

    def correct_verify(self, seconds: float, batch_size: int, nodes: int, context: int) -> None:
        """All of a round but its draft has taken `seconds`."""
        error = self._error(seconds, self._verify(batch_size, nodes, context))
        self.drift *= math.exp(DRIFT_RATE * error)
        below, share = self._place(batch_size * nodes)
        share = min(share, 1)
        self.pass_seconds[below] *= math.exp(SIZE_RATE * error * (1 - share))
        self.pass_seconds[below + 1] *= math.exp(SIZE_RATE * error * share)

    def correct_draft(self, seconds: float, expected: float) -> None:
        self.draft_drift *= math.exp(SIZE_RATE * self._error(seconds, expected))

    def _verify(self, batch_size: int, nodes: int, context: int) -> float:
        tokens = batch_size * nodes
        below, share = self._place(tokens)
        lower, upper = self.pass_seconds[below : below + 2]
        if share <= 1:
            layers = lower + share * (upper - lower)
        else:  # so many tokens are bound by arithmetic
            layers = upper + (tokens - self.pass_tokens[-1]) * self._slope()
        return (layers + self._attention(batch_size, nodes, context)) * self.drift

    def _slope(self) -> float:
        return max(self.pass_seconds[-1] - self.pass_seconds[-3], 0) / (self.pass_tokens[-1] - self.pass_tokens[-3])

    def _place(self, tokens: int) -> tuple[int, float]:
        """The timed pass below one of this size, and how far it lies towards the next."""
        below = min(bisect_right(self.pass_tokens, tokens), len(self.pass_tokens) - 1) - 1
        return below, (tokens - self.pass_tokens[below]) / (self.pass_tokens[below + 1] - self.pass_tokens[below])

    def _attention(self, batch_size: int, nodes: int, context: int) -> float:
        return batch_size * context * (self.per_cached_token + self.per_cached_token_and_node * nodes)

    def _error(self, seconds: float, expected: float) -> float:
        if not (self.learns and seconds > 0 and expected > 0):
            return 0.0
        return min(max(math.log(seconds / expected), -LARGEST_ERROR), LARGEST_ERROR)
