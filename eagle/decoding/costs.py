"""What the parts of a round cost on this machine."""

from dataclasses import dataclass

import numpy as np

WIDE_LEVEL = 12  # nodes in the wider of the two levels that are timed


@dataclass
class RoundCosts:
    """Seconds, measured once and interpolated.

    A verification costs what its tokens cost the layers, however they are split into sequences. Attention adds a price
    for reading each cached token, and a price for each node that looks at it.
    """

    pass_tokens: np.ndarray  # the sizes of the passes that were timed
    pass_seconds: np.ndarray
    per_cached_token: float = 0.0
    per_cached_token_and_node: float = 0.0
    narrow_level: float = 0.0  # one level of the head over one node
    wide_level: float = 0.0  # and over WIDE_LEVEL nodes
    first_level_extra: float = 0.0  # the target's pass has pushed the head out of the processor's caches
    head_attention_share: float = 0.0  # the head's attention is the target's, with fewer layers

    def verify(self, batch_size: int, nodes: np.ndarray, context: int) -> np.ndarray:
        """A target pass over trees of each of these sizes, with `context` tokens in the longest sequence."""
        tokens = batch_size * nodes
        slope = (self.pass_seconds[-1] - self.pass_seconds[-3]) / (self.pass_tokens[-1] - self.pass_tokens[-3])
        beyond_timed = np.maximum(tokens - self.pass_tokens[-1], 0) * slope
        layers = np.interp(tokens, self.pass_tokens, self.pass_seconds) + beyond_timed
        return layers + batch_size * context * (self.per_cached_token + self.per_cached_token_and_node * nodes)

    def level(self, batch_size: int, nodes: int, context: int) -> float:
        """One level of the head over so many nodes of each sequence."""
        per_node = (self.wide_level - self.narrow_level) / (WIDE_LEVEL - 1)
        attention = batch_size * context * (self.per_cached_token + self.per_cached_token_and_node * nodes)
        return self.narrow_level + per_node * (batch_size * nodes - 1) + attention * self.head_attention_share
