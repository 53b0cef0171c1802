"""`decode=auto` in CUDA graphs, where a round's shape must be known before it starts.

The trees form a ladder from none to a large one. Rounds use the rung that has given the most tokens per second at
this batch size, and now and then one beside it.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from eagle.decoding.graphs import padded_rows
from eagle.decoding.sequence import Row, Update
from eagle.decoding.shapes import DynamicTree

RUNGS = ((0, 1, 1), (1, 1, 2), (2, 2, 4), (4, 4, 8), (5, 6, 16), (6, 8, 32), (7, 10, 60))  # depth, branches, nodes
START = 4
TIMINGS = 7  # their median counts, which leaves out the round that captured the graph
PROBE_EVERY = 12
MEMORY = 0.998  # of the tokens won, per round


@dataclass
class Record:
    """What each rung has given and taken, kept from one call to the next."""

    won: defaultdict[tuple, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))
    seconds: defaultdict[tuple, deque] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=TIMINGS)))
    rounds: int = 0


class Ladder(DynamicTree):
    def __init__(self, record: Record, depth: int, branches: int, nodes: int) -> None:
        super().__init__(min(depth, RUNGS[-1][0]), branches, nodes)
        self.record = record
        self._rungs = list(dict.fromkeys((min(d, depth), min(b, branches), min(n, nodes)) for d, b, n in RUNGS))

    def begin(self, rows: Sequence[Row]) -> int:
        self._size, self._sampling = padded_rows(len(rows)), any(row.settings.temperature for row in rows)
        rates = {number: rate for number, rung in enumerate(self._rungs) if (rate := self._rate(rung))}
        best = max(rates, key=rates.__getitem__, default=min(START, len(self._rungs) - 1))
        near = [number for number in (best, best + 1, best - 1) if 0 <= number < len(self._rungs)]
        turn, since = divmod(self.record.rounds, PROBE_EVERY)
        usual = best if since else near[-1 - turn % 2 if len(near) > 1 else 0]
        self._rung = self._rungs[next((number for number in near if number not in rates), usual)]
        depth, self.branches, self.nodes = self._rung
        self.resting, self._start = not self._rungs[best][0], time.perf_counter()
        return depth

    def learn(self, updates: Sequence[Update]) -> None:
        self.record.rounds += 1
        self.record.seconds[self._size, self._rung].append(time.perf_counter() - self._start)
        won = self.record.won[self._sampling, self._rung]
        tokens = statistics.fmean(len(update.token_ids) for update in updates)
        won[:] = won[0] * MEMORY + tokens, won[1] * MEMORY + 1

    def _rate(self, rung: tuple[int, int, int]) -> float | None:
        (tokens, rounds), seconds = self.record.won[self._sampling, rung], self.record.seconds[self._size, rung]
        return tokens / rounds / statistics.median(seconds) if rounds and len(seconds) == TIMINGS else None
