import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest

from eagle import DecodeConfig, Engine
from eagle.serving.server import serve


@contextmanager
def running(engine, **settings):
    """A real server on a free loopback port. Yields its URL."""
    abort = settings.setdefault("abort", threading.Event())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        settings |= {"model_name": "tiny"}
        thread = threading.Thread(target=serve, args=(engine, listener), kwargs=settings)
        thread.start()
        try:
            yield url
        finally:
            abort.set()
            thread.join()


@pytest.fixture(scope="module")
def engine(target, trained_head):
    decode = DecodeConfig(mode="dynamic_tree", depth=3, nodes=8, branches=3, batch_size=8, max_new_tokens=24)
    return Engine(target, trained_head, decode)


@pytest.fixture(scope="module")
def url(engine):
    with running(engine) as address:
        yield address


@pytest.fixture
def start_server():
    with ExitStack() as servers:
        yield lambda engine, **settings: servers.enter_context(running(engine, **settings))
