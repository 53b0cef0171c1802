"""Keeps what the target has computed, so that a prompt which continues an earlier one is not computed again."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.attention import KVCache
from eagle.decoding.sequence import Sequence


def common_length(first: list[int], second: list[int]) -> int:
    """How many tokens two texts share at their start."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class _Entry(NamedTuple):
    tokens: list[int]
    cached: list[Tensor]  # the target's keys and values for them
    features: Tensor | None


class PrefixCache:
    """Holds about `max_tokens`, and always the newest entry. Share one only between calls with the same settings.

    It holds the target's features in place of any drafter's state, so a drafter observes a restored prefix as it would
    a computed one.
    """

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._entries: deque[_Entry] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def keep(self, sequence: Sequence, cache: KVCache) -> None:
        """Save a copy of what the target has computed for the sequence."""
        tokens = sequence.tokens[: sequence.num_cached]
        known, _ = self._longest_match(tokens)
        if known < len(tokens):
            features = torch.cat(sequence.features) if sequence.features else None
            self._entries.append(_Entry(tokens, cache.read(sequence.extent.start, len(tokens)), features))
        while len(self._entries) > 1 and sum(len(entry.tokens) for entry in self._entries) > self.max_tokens:
            self._entries.popleft()

    def restore(self, sequence: Sequence, cache: KVCache) -> Tensor | None:
        """Fill a new sequence's slots with as much of its prompt as is known. Returns those tokens' features."""
        length, entry = self._longest_match(sequence.tokens[:-1])  # the last token must be run, for its logits
        if entry is None or not length:
            return None
        cache.write(sequence.extent.start, entry.cached, length)
        sequence.num_cached = length
        return torch.empty(length, 0) if entry.features is None else entry.features[:length]

    def _longest_match(self, tokens: list[int]) -> tuple[int, _Entry | None]:
        matches = ((common_length(tokens, entry.tokens), entry) for entry in self._entries)
        return max(matches, key=lambda match: match[0], default=(0, None))
