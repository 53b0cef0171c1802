"""The server's two batches, which share one KV cache: that of the API, and that of the page's plain runs."""

from dataclasses import replace

from eagle.decoding import DraftContext, Sequence
from eagle.decoding.policy import SizePolicy
from eagle.decoding.runner import Runner
from eagle.decoding.scheduler import Scheduler
from eagle.decoding.shapes import PLAIN
from eagle.engine import Engine


class Schedulers:
    """`main` decodes with the engine's settings. `plain` decodes without drafts, one sequence at a time.

    Both take their slots from one pool, so together they stay within `decode.cache_gib`. Sequences wait here, in one
    queue, so that neither scheduler can keep taking the slots that the other is waiting for.
    """

    def __init__(self, engine: Engine) -> None:
        self.main = engine.planner.scheduler(engine.settings)
        self._pool = self.main.runner.pool
        plain_settings = replace(engine.settings.plain(), batch_size=1)
        context = DraftContext(engine.target, plain_settings, self._pool)
        self.plain = Scheduler(Runner(context, SizePolicy(PLAIN), None, [], self.main.runner.launcher.graphs))
        self._both = (self.main, self.plain)
        self._waiting: dict[Sequence, Scheduler] = {}  # in the order of their arrival

    @property
    def num_running(self) -> int:
        return sum(len(scheduler.running) for scheduler in self._both)

    def add(self, sequence: Sequence, plain: bool) -> None:
        """Queue a sequence. Raises UserError for one that the cache could never hold."""
        self._pool.budget.check(sequence)
        self._waiting[sequence] = self.plain if plain else self.main

    def cancel(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        for scheduler in self._both:
            scheduler.cancel(sequence)

    def ready(self) -> list[Scheduler]:
        """Hand over the waiting sequences that can start now, and return the schedulers that have a step to take."""
        for sequence, scheduler in list(self._waiting.items()):
            if len(scheduler.running) + len(scheduler.waiting) >= scheduler.settings.batch_size:
                continue
            if self._slots_for(sequence) > self._free_slots():
                break  # if later sequences could pass it, short ones would starve a long one
            del self._waiting[sequence]
            scheduler.add(sequence)
        return [scheduler for scheduler in self._both if scheduler.busy]

    def _free_slots(self) -> int:
        """A sequence that was handed over takes its slots only in the next step, so they are counted here."""
        promised = sum(self._slots_for(sequence) for scheduler in self._both for sequence in scheduler.waiting)
        return self._pool.allocator.free_slots - promised

    def _slots_for(self, sequence: Sequence) -> int:
        return self._pool.budget.slots_for(sequence.max_length)
