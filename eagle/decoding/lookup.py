"""Prompt lookup: when a row's last tokens occurred before, propose what followed them then."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

from eagle.decoding.sequence import Row, Update

SHORTEST = 3  # tokens in a match
LONGEST = 16  # longer matches are trusted no further


class _Index:
    """Where each run of SHORTEST tokens of a growing row ended."""

    def __init__(self) -> None:
        self.ends: dict[tuple[int, ...], list[int]] = {}
        self.done = SHORTEST

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """The length and the end of the longest earlier match of the row's end, among the latest few."""
        for end in range(self.done, len(tokens)):
            self.ends.setdefault(tuple(tokens[end - SHORTEST : end]), []).append(end)
        self.done = max(self.done, len(tokens))

        def length(end: int) -> int:
            most = min(end, LONGEST)
            return next((n for n in range(SHORTEST, most) if tokens[end - n - 1] != tokens[-n - 1]), most)

        ends = self.ends.get(tuple(tokens[-SHORTEST:]), [])[-8:]
        return max(((length(end), end) for end in ends), default=(0, 0))


class Lookup:
    """Adds one branch to each tree, scored by how often a match of that length has continued."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Row, _Index] = WeakKeyDictionary()
        self._proposed: list[tuple[int, list[int]]] = []
        self._tries = [4.0] * (LONGEST + 1)
        self._hits = [4.0 * length / (length + 3) for length in range(LONGEST + 1)]

    def propose(self, rows: Sequence[Row], most: int, static: bool = False) -> tuple[list, list] | None:
        """The tokens and scores for `Tree.graft`, if any row has a match. A `static` branch is padded to `most`."""
        self._proposed = [self._propose(row, min(most, row.room - 1)) for row in rows]
        size = max(len(branch) for _, branch in self._proposed)
        if not size:
            return None
        size = most if static else size
        branches = [branch + [-1] * (size - len(branch)) for _, branch in self._proposed]
        return branches, [list(accumulate((self._chance(n + i) for i in range(size)), mul)) for n, _ in self._proposed]

    def learn(self, updates: Sequence[Update]) -> None:
        for (matched, branch), update in zip(self._proposed, updates, strict=False):
            for length, (proposed, written) in enumerate(zip(branch, update.token_ids, strict=False), matched):
                self._tries[min(length, LONGEST)] += 1
                if proposed != written:
                    break
                self._hits[min(length, LONGEST)] += 1

    def _chance(self, length: int) -> float:
        return self._hits[min(length, LONGEST)] / self._tries[min(length, LONGEST)]

    def _propose(self, row: Row, count: int) -> tuple[int, list[int]]:
        length, end = self._indexes.setdefault(row, _Index()).match(row.tokens)
        # A match that runs into the row's end is a repetition, which goes on with the same period.
        return length, (row.tokens[end : end + count] * count)[:count] if length else []
