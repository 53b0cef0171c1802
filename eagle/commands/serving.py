"""The commands that answer prompts: in the terminal, and over HTTP."""

import io
import logging
import os
import select
import signal
import socket
import sys
import threading
from dataclasses import dataclass, field
from typing import ClassVar

from eagle.commands.base import DecodingCommand
from eagle.errors import UserError

log = logging.getLogger(__name__)

LOOPBACK = ("127.0.0.1", "::1", "localhost")


@dataclass
class ChatCommand(DecodingCommand):
    """Talk to the target, with accepted draft tokens in colour. Or answer one prompt, given or piped."""

    writes: ClassVar[bool] = False

    prompt: str | None = None
    system: str | None = None

    def run(self) -> None:
        if not self.target.name:
            self.require_drafter("chat")
        from eagle.serving.chat import ChatSession

        session = ChatSession(self.engine(), self.system, self.seed)
        if not sys.stdin.isatty():
            parts = (self.prompt, _read_piped())
            session.say("\n\n".join(part for part in parts if part))
        elif self.prompt is not None:
            session.say(self.prompt)
        else:
            session.loop()


@dataclass
class ServeCommand(DecodingCommand):
    """An OpenAI-compatible HTTP API, with a page that races plain and speculative decoding."""

    writes: ClassVar[bool] = False

    host: str = "127.0.0.1"
    port: int = 8000  # 0: any free one
    queue: int = 64  # prompts that may wait for a place in the batch
    api_key: str | None = None  # None: DRAFTHEAD_API_KEY, if that is set
    model_name: str | None = None  # None: the target's
    allowed_hosts: list[str] = field(default_factory=list)  # more names to answer under, such as a proxy's
    drain_seconds: float = 25.0  # for requests to finish after SIGTERM; Kubernetes and Slurm kill after 30

    def run(self) -> None:
        self._check()
        key = self._key()
        allowed_hosts = list(self.allowed_hosts)
        if allowed_hosts or not key:  # with a key and no list, every name is allowed already
            allowed_hosts.append(self.host)

        is_ipv6 = ":" in self.host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        with socket.create_server((self.host, self.port), family=family) as listener:
            from eagle.serving.server import serve

            engine = self.engine()
            engine.generate([0], max_new_tokens=4)  # so that no request waits for `auto` to time the machine
            if not key and self.host not in LOOPBACK:
                log.warning("Anyone who can reach this machine can use the server; DRAFTHEAD_API_KEY guards it")
            stop, abort = _events_for_sigterm()
            log.info("Serving on http://%s:%d", f"[{self.host}]" if is_ipv6 else self.host, listener.getsockname()[1])
            serve(
                engine,
                listener,
                self.queue,
                key,
                self.model_name,
                stop,
                abort=abort,
                drain_seconds=self.drain_seconds,
                allowed_hosts=allowed_hosts,
            )

    def _check(self) -> None:
        if not self.target.name:
            self.require_drafter("serve")
        if not 0 <= self.port < 2**16:
            raise UserError(f"port={self.port} must be from 0 to 65535")
        if not self.host:
            raise UserError("host is empty; 0.0.0.0 listens everywhere")
        if self.queue < 0:
            raise UserError(f"queue={self.queue} must be at least 0")
        if not self.drain_seconds >= 0:
            raise UserError(f"drain_seconds={self.drain_seconds} must be at least 0")
        if self.target.tensor_parallel > 1:
            raise UserError("serve runs in one process; spread the target with target.device_map")
        for name in self.allowed_hosts:
            if not name or ":" in name or "/" in name:
                raise UserError(
                    f"allowed_hosts has {name!r}; give a name with no scheme or port, as in llm.example.com"
                )

    def _key(self) -> str | None:
        key = os.environ.get("DRAFTHEAD_API_KEY") if self.api_key is None else self.api_key
        if key is None:
            return None
        if not key.strip():
            raise UserError("the API key is empty; leave it out to serve without one")
        return key.strip()


def _read_piped() -> str:
    """All of standard input, however long its writer takes. It is read as a text file is, whatever its line ends."""
    is_ready, _, _ = select.select([sys.stdin], [], [], 1)
    if not is_ready:
        log.info("Waiting for the piped text to end. Add </dev/null if there is none.")
    try:
        return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().strip()
    except UnicodeError as error:
        raise UserError(f"the piped text is not UTF-8: {error}") from error


def _events_for_sigterm() -> tuple[threading.Event, threading.Event]:
    """The events that the first SIGTERM and the second set."""
    first = threading.Event()
    second = threading.Event()

    def on_sigterm(*_: object) -> None:
        if first.is_set():
            second.set()
        else:
            first.set()

    signal.signal(signal.SIGTERM, on_sigterm)
    return first, second
