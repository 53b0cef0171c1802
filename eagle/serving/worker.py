"""The engine's side of the server: one thread decodes for every request, in a continuous batch."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from eagle.decoding import Sequence, Update
from eagle.decoding.scheduler import Scheduler
from eagle.engine import Engine
from eagle.serving.errors import shutting_down
from eagle.serving.metrics import Metrics
from eagle.serving.protocol import ApiError
from eagle.serving.schedulers import Schedulers

log = logging.getLogger(__name__)

SEND_SECONDS = 0.04  # later tokens go out in bunches, since each waking of the event loop stalls a CPU's pass


class PendingRequest:
    """One request's sequences. It is made and read on the event loop, and written by the worker."""

    def __init__(self, sequences: list[Sequence], streams: bool, plain: bool = False) -> None:
        self.sequences = sequences
        self.streams = streams
        self.plain = plain  # whether it is the page's run without drafts
        self.arrived = time.perf_counter()
        self.cancelled = False
        self.seconds = 0.0  # spent in the steps that it had a part in
        self.unfinished = len(sequences)
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[list[Update] | None] = asyncio.Queue()
        self._unsent: list[Update] = []
        self._last_sent = 0.0
        self._error: ApiError | None = None

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Yield updates until every sequence has ended. Raises ApiError if the request was dropped before that."""
        while (updates := await self._outbox.get()) is not None:
            yield updates
        if self._error:
            raise self._error

    def add(self, update: Update) -> None:
        """Pass an update on: soon if the request streams, and otherwise when its last sequence ends."""
        self._unsent.append(update)
        is_due = self.streams and time.perf_counter() - self._last_sent > SEND_SECONDS
        if is_due or not self.unfinished:
            self._send(self._unsent)
            self._unsent = []
            self._last_sent = time.perf_counter()

    def close(self, error: ApiError | None = None) -> None:
        """End `updates`, with `error` if the answer is incomplete."""
        self._error = error
        if self._unsent:
            self._send(self._unsent)
        self._send(None)

    def _send(self, item: list[Update] | None) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, item)


class Worker:
    """Decodes the admitted requests. It admits none once `stop` is set."""

    def __init__(self, engine: Engine, waiting: int, metrics: Metrics, stop: threading.Event) -> None:
        self.engine = engine
        self.metrics = metrics
        self.stop = stop
        self.capacity = engine.settings.batch_size + waiting  # in sequences
        self.cache_budget = engine.planner.plan(engine.settings).budget
        self._inbox: queue.SimpleQueue[PendingRequest] = queue.SimpleQueue()
        self._requests: set[PendingRequest] = set()
        self._owners: dict[int, PendingRequest] = {}  # by the id of a sequence's generation
        self._schedulers: Schedulers | None = None  # None while the server is idle
        self._admitted = 0  # sequences
        self._lock = threading.Lock()
        metrics.running.set_function(self._num_running)
        metrics.admitted.set_function(lambda: self._admitted)

    def submit(self, request: PendingRequest) -> None:
        """Queue a request, from any thread. Raises ApiError if the server is shutting down or the queue is full."""
        # All under the lock, so that no request can arrive after the worker's last look at the inbox.
        with self._lock:
            if self.stop.is_set():
                raise shutting_down()
            if self._admitted + len(request.sequences) > self.capacity:
                raise ApiError(429, "the queue is full; try again shortly", code="rate_limit_exceeded")
            self._admitted += len(request.sequences)
            self._inbox.put(request)

    def run(self, drain_seconds: float, abort: threading.Event) -> None:
        """Decode until `stop` is set and the admitted requests have ended, or their time is up, or `abort` is set."""
        try:
            while not self.stop.is_set() and not abort.is_set():
                self._step_or_drop()
            self._drain(drain_seconds, abort)
        finally:
            self._shut_down()

    def _num_running(self) -> int:
        schedulers = self._schedulers  # read once, since this runs on another thread
        return schedulers.num_running if schedulers else 0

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
        if self._requests:
            log.warning("Stopped with %d of the requests unfinished", len(self._requests))
        self._drop_all(shutting_down("the server shut down before the answer ended"))

    def _step_or_drop(self) -> None:
        try:
            self._step()
        except Exception:
            log.exception("Decoding failed, so the running requests are dropped")
            self._drop_all(ApiError(500, "decoding was stopped before the answer ended; see the server's log"))

    def _step(self) -> None:
        self._read_inbox()
        if self._schedulers is None:
            return
        self._drop_cancelled(self._schedulers)
        for scheduler in self._schedulers.ready():
            self._run_scheduler(scheduler)
        if not self._requests:
            self._schedulers = None

    def _read_inbox(self) -> None:
        """Admit the requests that have arrived. With nothing to decode, wait a moment for one."""
        with suppress(queue.Empty):
            while True:
                self._admit(self._inbox.get(block=not self._requests, timeout=0.1))

    def _drop_cancelled(self, schedulers: Schedulers) -> None:
        cancelled = [request for request in self._requests if request.cancelled]
        for request in cancelled:
            for sequence in request.sequences:
                schedulers.cancel(sequence)
            self._end(request, "cancelled", ApiError(400, "the client left"))

    def _run_scheduler(self, scheduler: Scheduler) -> None:
        """Take one step, and give each update to its request."""
        start = time.perf_counter()
        updates = scheduler.step()
        seconds = time.perf_counter() - start
        requests = [self._owners[id(update.generation)] for update in updates]
        for request in set(requests):
            request.seconds += seconds
        # A sequence can have two updates in one step, and its generation shows only the end.
        last_updates = {id(update.generation): update for update in updates}
        for request, update in zip(requests, updates, strict=True):
            is_last = last_updates[id(update.generation)] is update
            self._deliver(request, update, ended=is_last and update.generation.finish_reason is not None)

    def _register(self, request: PendingRequest) -> None:
        self._requests.add(request)
        self._owners |= {id(sequence.generation): request for sequence in request.sequences}

    def _admit(self, request: PendingRequest) -> None:
        self._register(request)
        if self._schedulers is None:
            self._schedulers = Schedulers(self.engine)
        for sequence in request.sequences:
            self._schedulers.add(sequence, request.plain)

    def _deliver(self, request: PendingRequest, update: Update, ended: bool) -> None:
        self.metrics.count(update, time.perf_counter() - request.arrived, drafts=not request.plain)
        if ended:
            request.unfinished -= 1
        if not request.unfinished:
            self._release(request, "finished")  # first, so that a client which asks again at once finds room
        request.add(update)
        if not request.unfinished:
            request.close()

    def _end(self, request: PendingRequest, outcome: str, error: ApiError) -> None:
        self._release(request, outcome)
        request.close(error)

    def _release(self, request: PendingRequest, outcome: str) -> None:
        self._requests.remove(request)
        for sequence in request.sequences:
            del self._owners[id(sequence.generation)]
        with self._lock:
            self._admitted -= len(request.sequences)
        self.metrics.requests.labels(outcome).inc()

    def _drop_all(self, error: ApiError) -> None:
        self._schedulers = None
        for request in list(self._requests):
            self._end(request, "failed", error)
