"""Continuous batching: prompts wait in a queue and take the place of rows that finish."""

from collections import deque

import torch

from eagle.decoding.batch import Batch
from eagle.decoding.sequence import Row, Update


class Scheduler:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.waiting: deque[Row] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.batch.rows)

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """One chunk's worth of prefill, so that a long prompt never stalls the others, then one round."""
        updates, batch = [], self.batch
        budget, capacity = batch.settings.prefill_chunk, batch.settings.batch_size
        running = len(batch.rows) > self._prefilling()
        while budget:
            if not self._prefilling():
                if not self.waiting or len(batch.rows) == capacity:
                    break
                expected = min(capacity, len(batch.rows) + len(self.waiting))
                batch.add(self.waiting.popleft(), expected)
            spent, first = batch.prefill(budget)
            budget -= spent
            updates += [first] if first else []
            self._retire()
        # When nothing else was running, first tokens go out at once and the round waits for the next step.
        if running and (rows := batch.rows[: len(batch.rows) - self._prefilling()]):
            updates += batch.round(rows)
            self._retire()
        return updates

    @torch.inference_mode()
    def cancel(self, row: Row) -> None:
        if row in self.waiting:
            self.waiting.remove(row)
        elif row in self.batch.rows:
            self.batch.remove(row)

    def _prefilling(self) -> bool:
        return bool(self.batch.rows) and not self.batch.rows[-1].generation.token_ids

    def _retire(self) -> None:
        for row in self.batch.rows[::-1]:
            if row.generation.finish_reason:
                self.batch.remove(row)
