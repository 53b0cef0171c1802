"""Continuous batching: which sequences run, and how each step's prefill is shared among them."""

from collections import deque

import torch

from eagle.decoding.runner import Runner
from eagle.decoding.sequence import Sequence, Update

OLDEST_SHARE = 4  # the oldest prompt gets at least a quarter of each chunk, so that short ones cannot starve it


class Scheduler:
    """Sequences start in the order of their arrival, as soon as the batch has a place and the cache has room."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.settings = runner.settings
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. Raises UserError for one that the cache could never hold."""
        self.runner.pool.budget.check(sequence)
        self.waiting.append(sequence)

    @torch.inference_mode()
    def cancel(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._remove(sequence)

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """At most one chunk of prefill, so that a long prompt never stalls the others, and then one round."""
        self._admit()
        was_decoding = any(not sequence.in_prefill for sequence in self.running)
        updates = []
        if chunks := self._share_chunk():
            updates += self.runner.prefill(chunks)
            self._retire()
        # If nothing was being decoded, the first tokens go out at once, and the round waits for the next step.
        if was_decoding:
            updates += self.runner.decode([sequence for sequence in self.running if not sequence.in_prefill])
            self._retire()
        return updates

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.settings.batch_size and self.runner.add(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        if self.waiting and not self.running:
            raise RuntimeError("a sequence is longer than those that this batch's cache was made for")

    def _share_chunk(self) -> dict[Sequence, int]:
        """How many prompt tokens of each sequence the next pass takes: the oldest's share, then the shortest first."""
        prefilling = [sequence for sequence in self.running if sequence.in_prefill]
        if not prefilling:
            return {}
        if self.runner.prefixes and self.runner.prefixes.is_empty:
            prefilling = prefilling[:1]  # the others can then start from what they share with it
        chunk = self.settings.prefill_chunk
        shortest_first = sorted(prefilling, key=lambda sequence: sequence.num_uncached)
        turns = [(prefilling[0], chunk // OLDEST_SHARE), *((sequence, chunk) for sequence in shortest_first)]

        counts: dict[Sequence, int] = {}
        left = chunk
        for sequence, most in turns:
            if not left:
                break
            self.runner.restore_prefix(sequence)
            given = counts.get(sequence, 0)
            if more := min(most, left, sequence.num_uncached - given):
                counts[sequence] = given + more
                left -= more
        return counts

    def _retire(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.generation.finish_reason]:
            self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.runner.remove(sequence)
