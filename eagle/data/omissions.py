"""Counts what is dropped from rows that are otherwise used. `Rejects` lists the rows that are dropped whole."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

log = logging.getLogger(__name__)


class Omissions:
    """For each reason, how often it applied and to which row first. A reason starts with what it counts."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first_origins: dict[str, str] = {}

    def add(self, origin: str, counts: Mapping[str, int]) -> None:
        for reason, count in counts.items():
            self.counts[reason] += count
            self._first_origins.setdefault(reason, origin)

    def take(self) -> list[dict[str, Any]]:
        """The counts as JSON, for a shard's notes. Counting then starts again."""
        notes = [
            {"reason": reason, "count": count, "first": self._first_origins[reason]}
            for reason, count in self.counts.items()
        ]
        self.counts.clear()
        self._first_origins.clear()
        return notes

    def merge(self, notes: Iterable[Mapping[str, Any]]) -> None:
        """Add counts that `take` gave."""
        for note in notes:
            self.add(note["first"], {note["reason"]: note["count"]})

    def warn(self) -> None:
        for reason, count in self.counts.most_common():
            log.warning("%d %s (first: %s)", count, reason, self._first_origins[reason])


def row_counts(left_out: Iterable[str]) -> dict[str, int]:
    """One row's counts for what the chat template left out of it."""
    return {f"row(s) {reason}": 1 for reason in sorted(left_out)}
