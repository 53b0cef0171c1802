"""Cache rows kept after use, so that a prompt which continues an earlier one is not computed again."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.attention import KVCache
from eagle.decoding.sequence import Row


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two texts share at their start."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class _Entry(NamedTuple):
    tokens: list[int]  # one more than the cache entries: the head's last entry has read it
    rows: list[list[Tensor]]  # from each cache
    features: Tensor | None


class Prefixes:
    """Holds about `most_tokens`, dropping the oldest. Share one only between calls with the same settings."""

    def __init__(self, most_tokens: int) -> None:
        self.most_tokens = most_tokens
        self._entries: deque[_Entry] = deque()

    def keep(self, row: Row, caches: Sequence[KVCache], slot: int) -> None:
        length = min(*(cache.lengths[slot] for cache in caches), len(row.tokens) - 1)
        if length > self._longest(row.tokens)[0]:
            features = torch.cat(row.captured)[:length] if row.captured else None
            self._entries.append(_Entry(row.tokens[: length + 1], [c.copy_out(slot, length) for c in caches], features))
        while len(self._entries) > 1 and sum(len(entry.tokens) for entry in self._entries) > self.most_tokens:
            self._entries.popleft()

    def restore(self, row: Row, caches: Sequence[KVCache], slot: int) -> None:
        """Start an empty cache row with as much of the row's prompt as is known."""
        length, entry = self._longest(row.tokens)
        if entry and length > 0:
            for cache, saved in zip(caches, entry.rows, strict=True):
                cache.copy_in(slot, saved, length)
            row.captured = [] if entry.features is None else [entry.features[:length]]

    def _longest(self, tokens: list[int]) -> tuple[int, _Entry | None]:
        matches = ((common_length(tokens, entry.tokens) - 1, entry) for entry in self._entries)
        return max(matches, key=lambda match: match[0], default=(0, None))
