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
from eagle.serving.errors import shutting_down
from eagle.serving.metrics import Metrics
from eagle.serving.protocol import ApiError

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
        self._error: ApiError | None = None

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Until every row has ended. Raises ApiError if the job was dropped before that."""
        while (updates := await self._out.get()) is not None:
            yield updates
        if self._error:
            raise self._error

    def add(self, update: Update) -> None:
        self._held.append(update)
        if not self.unfinished or (self.streams and time.perf_counter() - self._sent > SEND_SECONDS):
            self._send(self._held)
            self._held, self._sent = [], time.perf_counter()

    def close(self, error: ApiError | None = None) -> None:
        """End `updates`, with `error` if the answer is incomplete."""
        self._error = error
        if self._held:
            self._send(self._held)
        self._send(None)

    def _send(self, item: list[Update] | None) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._out.put_nowait, item)


class Worker:
    """Decodes the admitted jobs. It admits none once `stop` is set."""

    def __init__(self, engine: Engine, waiting: int, metrics: Metrics, stop: threading.Event) -> None:
        self.engine, self.metrics, self.capacity = engine, metrics, engine.settings.batch_size + waiting
        self.stop = stop
        self._inbox: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._jobs: set[Job] = set()
        self._owners: dict[int, Job] = {}  # by the id of a row's generation
        self._schedulers: dict[bool, Scheduler] = {}  # by whether they decode plainly
        self._admitted, self._lock = 0, threading.Lock()
        metrics.running.set_function(lambda: sum(len(each.batch.rows) for each in list(self._schedulers.values())))
        metrics.admitted.set_function(lambda: self._admitted)

    def submit(self, job: Job) -> None:
        """From any thread. Raises ApiError if the server is shutting down or the queue has no room."""
        # All under the lock, so that no job can arrive after the worker's last look at the inbox.
        with self._lock:
            if self.stop.is_set():
                raise shutting_down()
            if self._admitted + len(job.rows) > self.capacity:
                raise ApiError(429, "the queue is full; try again shortly", code="rate_limit_exceeded")
            self._admitted += len(job.rows)
            self._inbox.put(job)

    def run(self, drain_seconds: float, abort: threading.Event) -> None:
        """Decode until `stop` is set and the admitted jobs have ended, or their time is up, or `abort` is set."""
        try:
            while not self.stop.is_set() and not abort.is_set():
                self._step_or_drop()
            self._drain(drain_seconds, abort)
        finally:
            self._shut_down()

    def _drain(self, seconds: float, abort: threading.Event) -> None:
        deadline = time.monotonic() + seconds
        if self._admitted and not abort.is_set():
            log.info("Stopping: the requests in flight have %g s to finish", seconds)
        while self._admitted and not abort.is_set() and time.monotonic() < deadline:
            self._step_or_drop()

    def _shut_down(self) -> None:
        with self._lock:
            self.stop.set()
        while not self._inbox.empty():
            self._register(self._inbox.get())
        if self._jobs:
            log.warning("Stopped with %d of the requests unfinished", len(self._jobs))
        self._drop_all(shutting_down("the server shut down before the answer ended"))

    def _step_or_drop(self) -> None:
        try:
            self._step()
        except Exception:
            log.exception("Decoding failed, so the running requests are dropped")
            self._drop_all(ApiError(500, "decoding was stopped before the answer ended; see the server's log"))

    def _step(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._admit(self._inbox.get(block=not self._jobs, timeout=0.1))
        for job in [job for job in self._jobs if job.cancelled]:
            for row in job.rows:
                if not row.generation.finish_reason:
                    self._schedulers[job.plain].cancel(row)
            self._end(job, "cancelled", ApiError(400, "the client left"))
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

    def _register(self, job: Job) -> None:
        self._jobs.add(job)
        self._owners |= {id(row.generation): job for row in job.rows}

    def _admit(self, job: Job) -> None:
        self._register(job)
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

    def _end(self, job: Job, outcome: str, error: ApiError) -> None:
        self._release(job, outcome)
        job.close(error)

    def _release(self, job: Job, outcome: str) -> None:
        self._jobs.remove(job)
        for row in job.rows:
            del self._owners[id(row.generation)]
        with self._lock:
            self._admitted -= len(job.rows)
        self.metrics.requests.labels(outcome).inc()

    def _drop_all(self, error: ApiError) -> None:
        self._schedulers.clear()
        for job in list(self._jobs):
            self._end(job, "failed", error)
