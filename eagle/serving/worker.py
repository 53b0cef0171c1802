"""The engine's side of the server: one thread decodes for every request, in a continuous batch."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from eagle.decoding import Engine, Update
from eagle.decoding.scheduler import Scheduler
from eagle.decoding.sequence import Row
from eagle.serving.metrics import Metrics

log = logging.getLogger(__name__)

SEND_SECONDS = 0.04  # later tokens go out in bunches, since each waking of the event loop stalls a CPU's pass


class Job:
    """One request's rows. It is made and read on the event loop, and written by the worker."""

    def __init__(self, rows: list[Row], streams: bool, plain: bool = False) -> None:
        self.rows, self.streams, self.plain = rows, streams, plain
        self.arrived, self.cancelled = time.perf_counter(), False
        self.seconds = 0.0  # spent in the steps that it had a part in
        self.unfinished = len(rows)
        self._loop, self._out = asyncio.get_running_loop(), asyncio.Queue[list[Update] | None]()
        self._held, self._sent = list[Update](), 0.0

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Until every row has ended. Raises RuntimeError if the job was dropped before that."""
        while (updates := await self._out.get()) is not None:
            yield updates
        if self.unfinished:
            raise RuntimeError("decoding was stopped before the answer ended; see the server's log")

    def add(self, update: Update) -> None:
        self._held.append(update)
        if not self.unfinished or (self.streams and time.perf_counter() - self._sent > SEND_SECONDS):
            self._send(self._held)
            self._held, self._sent = [], time.perf_counter()

    def close(self) -> None:
        self._send(None)

    def _send(self, item: list[Update] | None) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._out.put_nowait, item)


class Worker:
    def __init__(self, engine: Engine, waiting: int, metrics: Metrics) -> None:
        self.engine, self.metrics, self.capacity = engine, metrics, engine.settings.batch_size + waiting
        self._inbox: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._jobs: set[Job] = set()
        self._owners: dict[int, Job] = {}  # by the id of a row's generation
        self._schedulers: dict[bool, Scheduler] = {}  # by whether they decode plainly
        self._admitted, self._lock = 0, threading.Lock()
        metrics.running.set_function(lambda: sum(len(each.batch.rows) for each in list(self._schedulers.values())))
        metrics.admitted.set_function(lambda: self._admitted)

    def submit(self, job: Job) -> bool:
        """From any thread. False if the queue has no room for it."""
        with self._lock:
            if self._admitted + len(job.rows) > self.capacity:
                return False
            self._admitted += len(job.rows)
        self._inbox.put(job)
        return True

    def run(self, stop: threading.Event) -> None:
        try:
            while not stop.is_set():
                try:
                    self._step()
                except Exception:
                    log.exception("Decoding failed, so the running requests are dropped")
                    self._drop_all()
        finally:
            self._drop_all()

    def _step(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._admit(self._inbox.get(block=not self._jobs, timeout=0.1))
        for job in [job for job in self._jobs if job.cancelled]:
            for row in job.rows:
                if not row.generation.finish_reason:
                    self._schedulers[job.plain].cancel(row)
            self._end(job, "cancelled")
        for plain, scheduler in list(self._schedulers.items()):
            if not scheduler.busy:  # which frees its cache
                del self._schedulers[plain]
                continue
            start, updates = time.perf_counter(), scheduler.step()
            jobs = [self._owners[id(update.generation)] for update in updates]
            for job in set(jobs):
                job.seconds += time.perf_counter() - start
            # A row can have two updates in one step, and its generation shows only the end.
            last = {id(update.generation): update for update in updates}
            for job, update in zip(jobs, updates, strict=True):
                ended = update.generation.finish_reason is not None and last[id(update.generation)] is update
                self._deliver(job, update, ended)

    def _admit(self, job: Job) -> None:
        self._jobs.add(job)
        self._owners |= {id(row.generation): job for row in job.rows}
        if job.plain not in self._schedulers:
            settings = self.engine.settings
            self._schedulers[job.plain] = self.engine.scheduler(settings.plain() if job.plain else settings)
        self._schedulers[job.plain].waiting.extend(job.rows)

    def _deliver(self, job: Job, update: Update, ended: bool) -> None:
        self.metrics.count(update, time.perf_counter() - job.arrived, drafts=not job.plain)
        job.unfinished -= ended
        if not job.unfinished:
            self._release(job, "finished")  # first, so that a client which asks again at once finds room
        job.add(update)
        if not job.unfinished:
            job.close()

    def _end(self, job: Job, outcome: str) -> None:
        self._release(job, outcome)
        job.close()

    def _release(self, job: Job, outcome: str) -> None:
        self._jobs.remove(job)
        for row in job.rows:
            del self._owners[id(row.generation)]
        with self._lock:
            self._admitted -= len(job.rows)
        self.metrics.requests.labels(outcome).inc()

    def _drop_all(self) -> None:
        self._schedulers.clear()
        for job in list(self._jobs):
            self._end(job, "failed")
