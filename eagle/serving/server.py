"""Runs the routes and the worker side by side."""

import socket
import threading
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from eagle.engine import Engine
from eagle.serving.app import Api
from eagle.serving.hosts import HostPolicy
from eagle.serving.metrics import Metrics
from eagle.serving.worker import Worker

FLUSH_SECONDS = 2  # for the last replies to reach their clients, once decoding has ended


def serve(
    engine: Engine,
    listener: socket.socket,
    queue: int = 64,
    api_key: str | None = None,
    model_name: str | None = None,
    stop: threading.Event | None = None,
    *,
    abort: threading.Event | None = None,
    drain_seconds: float = 0.0,
    allowed_hosts: Sequence[str] = (),
) -> None:
    """Answer requests on a listening socket.

    Once `stop` is set, new requests are refused, and those already admitted have `drain_seconds` to finish.
    `abort` or Ctrl-C ends them at once.

    The engine keeps the calling thread and HTTP gets a new one. The other way round, OpenMP would start a second
    pool of threads, and slow both.
    """
    stop = stop or threading.Event()
    abort = abort or threading.Event()
    # Connections inherit this. Without it, each reply's last packet waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    worker = Worker(engine, queue, Metrics(), stop)
    hosts = HostPolicy(listener.getsockname()[0], allowed_hosts, has_key=bool(api_key))
    api = Api(worker, model_name or _default_model_name(engine.target.name), api_key, hosts)
    http = uvicorn.Server(uvicorn.Config(api.app(), log_level="warning", timeout_graceful_shutdown=FLUSH_SECONDS))

    def run_http() -> None:
        try:
            http.run([listener])
        finally:
            abort.set()  # no client is left to decode for

    thread = threading.Thread(target=run_http, name="http")
    thread.start()
    try:
        worker.run(drain_seconds, abort)
    finally:
        http.should_exit = True
        thread.join()


def _default_model_name(target_name: str) -> str:
    """The target's name. Of an absolute path, clients see only the last part."""
    path = Path(target_name)
    return path.name if path.is_absolute() else target_name
