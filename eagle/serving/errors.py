"""Turns every refusal and failure into a reply in OpenAI's error shape."""

import asyncio
import logging

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eagle.serving.hosts import HostPolicy
from eagle.serving.protocol import ApiError

log = logging.getLogger(__name__)


def shutting_down(message: str = "the server is shutting down") -> ApiError:
    return ApiError(503, message, code="server_shutting_down")


def as_api_error(error: BaseException) -> ApiError:
    """What the client is told. The cause of an unexpected error goes to the log only."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):  # uvicorn cancels the requests that outlast its shutdown
        return shutting_down()
    log.error("A request failed", exc_info=error)
    return ApiError(500, "the server failed to answer; see the server's log")


def error_response(error: ApiError) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status == 429 else None
    return JSONResponse(error.body, error.status, headers)


class Guard:
    """ASGI middleware around all routes: it applies the host policy, and answers for whatever a route raises."""

    def __init__(self, app: ASGIApp, hosts: HostPolicy) -> None:
        self.app = app
        self.hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        reply_started = False

        async def send_and_note(message: Message) -> None:
            nonlocal reply_started
            reply_started = True
            await send(message)

        try:
            headers = Headers(scope=scope)
            self.hosts.check(headers.get("host"), headers.get("origin"))
            await self.app(scope, receive, send_and_note)
        except BaseException as error:  # a panic in the tokenizer's Rust code is not an Exception
            response = error_response(as_api_error(error))
            if not reply_started:
                await response(scope, receive, send)
