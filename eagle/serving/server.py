"""Runs the routes and the worker side by side."""

import socket
import threading
from pathlib import Path

import uvicorn

from eagle.decoding import Engine
from eagle.serving.app import Api
from eagle.serving.metrics import Metrics
from eagle.serving.worker import Worker


def serve(
    engine: Engine,
    listener: socket.socket,
    queue: int = 64,
    api_key: str | None = None,
    model_name: str | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Answer requests on a listening socket until `stop` is set or Ctrl-C is pressed.

    The engine keeps the calling thread and HTTP gets a new one. The other way round, OpenMP would start a second
    pool of threads, and slow both.
    """
    target, stop = engine.target.name, stop or threading.Event()
    # Connections inherit this. Without it, each reply's last packet waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    worker = Worker(engine, queue, Metrics())
    api = Api(worker, model_name or (Path(target).name if Path(target).is_absolute() else target), api_key)
    http = uvicorn.Server(uvicorn.Config(api.app(), log_level="warning", timeout_graceful_shutdown=2))

    def answer() -> None:
        try:
            http.run([listener])
        finally:
            stop.set()

    thread = threading.Thread(target=answer, name="http")
    thread.start()
    try:
        worker.run(stop)
    finally:
        http.should_exit = True
        thread.join()
