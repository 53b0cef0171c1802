"""The engine's side of the server: one thread decodes for every request, in a continuous batch."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

from eagle.decoding import Sequence, Update
from eagle.decoding.scheduler import Scheduler
from eagle.engine import Engine
from eagle.serving.errors import shutting_down
from eagle.serving.metrics import Metrics
from eagle.serving.protocol import ApiError

log = logging.getLogger(__name__)

SEND_SECONDS = 0.04  # later tokens go out in bunches, since each waking of the event loop stalls a CPU's pass


class PendingRequest:
    """One request's sequences. It is made and read on the event loop, and written by the worker."""

    def __init__(self, sequences: list[Sequence], streams: bool, plain: bool = False) -> None:
        self.sequences, self.streams, self.plain = sequences, streams, plain
        self.arrived, self.cancelled = time.perf_counter(), False
        self.seconds = 0.0  # spent in the steps that it had a part in
        self.unfinished = len(sequences)
        self._loop, self._out = asyncio.get_running_loop(), asyncio.Queue[list[Update] | None]()
        self._held, self._sent = list[Update](), 0.0
        self._error: ApiError | None = None

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Until every sequence has ended. Raises ApiError if the request was dropped before that."""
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
    """Decodes the admitted requests. It admits none once `stop` is set."""

    def __init__(self, engine: Engine, waiting: int, metrics: Metrics, stop: threading.Event) -> None:
        self.engine, self.metrics, self.capacity = engine, metrics, engine.settings.batch_size + waiting
        self.stop = stop
        # By whether a request is the page's plain run. Those run one at a time, in a cache of their own.
        self._settings = {False: engine.settings, True: replace(engine.settings.plain(), batch_size=1)}
        self.cache_budget = engine.planner.plan(engine.settings).budget  # which a plain run fits in too
        self._inbox: queue.SimpleQueue[PendingRequest] = queue.SimpleQueue()
        self._requests: set[PendingRequest] = set()
        self._owners: dict[int, PendingRequest] = {}  # by the id of a sequence's generation
        self._schedulers: dict[bool, Scheduler] = {}  # by whether they decode plainly
        self._admitted, self._lock = 0, threading.Lock()
        metrics.running.set_function(lambda: sum(len(each.running) for each in list(self._schedulers.values())))
        metrics.admitted.set_function(lambda: self._admitted)

    def submit(self, request: PendingRequest) -> None:
        """From any thread. Raises ApiError if the server is shutting down or the queue has no room."""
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
        with suppress(queue.Empty):
            while True:
                self._admit(self._inbox.get(block=not self._requests, timeout=0.1))
        for request in [request for request in self._requests if request.cancelled]:
            for sequence in request.sequences:
                if not sequence.generation.finish_reason:
                    self._schedulers[request.plain].cancel(sequence)
            self._end(request, "cancelled", ApiError(400, "the client left"))
        for plain, scheduler in list(self._schedulers.items()):
            if not scheduler.busy:  # which frees its cache
                del self._schedulers[plain]
                continue
            start, updates = time.perf_counter(), scheduler.step()
            requests = [self._owners[id(update.generation)] for update in updates]
            for request in set(requests):
                request.seconds += time.perf_counter() - start
            # A sequence can have two updates in one step, and its generation shows only the end.
            last = {id(update.generation): update for update in updates}
            for request, update in zip(requests, updates, strict=True):
                ended = update.generation.finish_reason is not None and last[id(update.generation)] is update
                self._deliver(request, update, ended)

    def _register(self, request: PendingRequest) -> None:
        self._requests.add(request)
        self._owners |= {id(sequence.generation): request for sequence in request.sequences}

    def _admit(self, request: PendingRequest) -> None:
        self._register(request)
        if request.plain not in self._schedulers:
            self._schedulers[request.plain] = self.engine.planner.scheduler(self._settings[request.plain])
        for sequence in request.sequences:
            self._schedulers[request.plain].add(sequence)

    def _deliver(self, request: PendingRequest, update: Update, ended: bool) -> None:
        self.metrics.count(update, time.perf_counter() - request.arrived, drafts=not request.plain)
        request.unfinished -= ended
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
        self._schedulers.clear()
        for request in list(self._requests):
            self._end(request, "failed", error)
