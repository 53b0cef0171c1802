"""The HTTP routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from eagle.decoding import Sequence, Update
from eagle.decoding.noise import derive_seed
from eagle.decoding.tree import SOURCE_NAMES
from eagle.serving import protocol
from eagle.serving.errors import Guard, as_api_error, error_response, shutting_down
from eagle.serving.hosts import HostPolicy
from eagle.serving.protocol import ApiError, Reply
from eagle.serving.worker import PendingRequest, Worker

MOST_BYTES = 4 * 2**20  # of a request's body
PAGE = Path(__file__).with_name("page.html")
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)

Body = TypeVar("Body", bound=protocol.Request)


class Api:
    def __init__(self, worker: Worker, model: str, api_key: str | None, hosts: HostPolicy) -> None:
        self.worker, self.engine, self.model, self._key = worker, worker.engine, model, api_key
        self._hosts = hosts
        self._started, self._watchers = int(time.time()), set[asyncio.Task]()

    def app(self) -> FastAPI:
        app = FastAPI(title="drafthead", openapi_url=None)
        app.get("/")(lambda: HTMLResponse(PAGE.read_bytes(), headers={"Content-Security-Policy": PAGE_POLICY}))
        app.get("/health")(self.health)
        guarded = APIRouter(dependencies=[Depends(self.authorise)])
        guarded.get("/metrics")(self.metrics)
        guarded.get("/v1/models")(lambda: {"object": "list", "data": [self.describe(self.model)]})
        guarded.get("/v1/models/{name:path}")(self.describe)
        guarded.post("/v1/chat/completions")(self.chat)
        guarded.post("/v1/completions")(self.complete)
        guarded.post("/rounds")(self.rounds)
        app.include_router(guarded)
        for kind in (HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _refuse)
        app.add_middleware(Guard, hosts=self._hosts)
        return app

    async def health(self) -> dict[str, str]:
        if self.worker.stop.is_set():
            raise shutting_down()
        return {"status": "ok"}

    async def authorise(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self._key.encode())):
            raise ApiError(401, "this server needs its API key, as 'Authorization: Bearer KEY'", code="invalid_api_key")

    def metrics(self) -> Response:
        return Response(generate_latest(self.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def describe(self, name: str) -> dict[str, Any]:
        if name != self.model:
            raise ApiError(404, f"the only model here is {self.model!r}, not {name!r}", "model", "model_not_found")
        limit = self.engine.target.max_positions
        return {"id": name, "object": "model", "created": self._started, "owned_by": "local", "max_model_len": limit}

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, await _read(request, protocol.ChatRequest), Reply(True, self.model))

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, await _read(request, protocol.CompletionRequest), Reply(False, self.model))

    async def rounds(self, request: Request) -> Response:
        """For the page: each round with its draft tree, and the time so far."""
        body = await _read(request, protocol.PageRequest)
        pending = await self._start(request, body, body.plain)

        async def events() -> AsyncIterator[Any]:
            async for updates in pending.updates():
                yield {"seconds": pending.seconds, "rounds": [self._round(update) for update in updates]}

        return _event_stream(events())

    async def _answer(self, request: Request, body: protocol.Request, reply: Reply) -> Response:
        pending = await self._start(request, body)
        generations = [sequence.generation for sequence in pending.sequences]

        async def events() -> AsyncIterator[Any]:
            begun = set[int]()
            async for updates in pending.updates():
                for index in dict.fromkeys(update.index for update in updates):
                    text = "".join(update.text for update in updates if update.index == index)
                    if text or index not in begun:
                        yield reply.chunk(index, text, first=index not in begun)
                    begun.add(index)
            for index, generation in enumerate(generations):
                yield reply.chunk(index, "", generation.finish_reason)
            if body.stream_options.include_usage:
                yield reply.usage_chunk(protocol.usage(generations, body.n))

        if body.stream:
            return _event_stream(events())
        async for _ in pending.updates():
            pass
        return JSONResponse(reply.whole(generations, protocol.usage(generations, body.n)))

    async def _start(self, request: Request, body: protocol.Request, plain: bool = False) -> PendingRequest:
        self.describe(body.model or self.model)
        if (answers := len(body.given()) * body.n) > self.worker.capacity:
            raise ApiError(400, f"it asks for {answers} answers, and this server holds {self.worker.capacity}", "n")
        pending = PendingRequest(await run_in_threadpool(self._sequences, body), body.stream, plain)
        try:
            self.worker.submit(pending)
        except ApiError:
            self.worker.metrics.requests.labels("refused").inc()
            raise

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":  # which also follows a finished reply
                pass
            pending.cancelled = True

        self._watchers.add(task := asyncio.create_task(watch()))
        task.add_done_callback(self._watchers.discard)
        return pending

    def _sequences(self, body: protocol.Request) -> list[Sequence]:
        seed, sequences = secrets.randbits(63) if body.seed is None else body.seed, list[Sequence]()
        try:
            decode = replace(self.engine.settings, **body.settings())
            for prompt in body.given():
                tokens = body.encode(prompt, self.engine)
                for index in range(len(sequences), len(sequences) + body.n):
                    sequence = Sequence(index, tokens, decode, derive_seed(seed, index), self.engine.target)
                    self.worker.cache_budget.check(sequence)
                    sequences.append(sequence)
        except ValueError as error:
            code = "context_length_exceeded" if "target's context" in str(error) else None
            raise ApiError(400, str(error), "messages" if hasattr(body, "messages") else "prompt", code) from error
        except RecursionError as error:  # JSON text inside a message escapes the body's own limit on depth
            raise ApiError(400, "a message is nested too deeply", "messages") from error
        return sequences

    def _round(self, update: Update) -> dict[str, Any]:
        found: dict[str, Any] = {"pieces": update.pieces, "sources": update.sources, "nodes": []}
        if (tree := update.tree) and tree.size > 1:
            fields = (
                field[update.tree_index].tolist() for field in (tree.tokens, tree.parents, tree.depths, tree.sources)
            )
            won, decode = {0}, self.engine.target.chat.tokenizer.decode
            for node, (token, parent, depth, source) in enumerate(zip(*fields, strict=True)):
                if source in SOURCE_NAMES:  # not padding, which comes last
                    if parent in won and update.token_ids[:-1][depth - 1 : depth] == [token]:
                        won.add(node)
                    entry = {"text": decode([token]), "parent": parent, "depth": depth, "source": SOURCE_NAMES[source]}
                    found["nodes"].append(entry | {"accepted": node in won})
        return found


async def _read(request: Request, kind: type[Body]) -> Body:
    # A browser lets any site post other types to a local server without asking.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the body must be JSON, sent with 'Content-Type: application/json'")
    too_large, body = ApiError(413, f"the body is larger than {MOST_BYTES // 2**20} MiB"), bytearray()
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    async for part in request.stream():
        body += part
        if len(body) > MOST_BYTES:
            raise too_large
    try:
        return await run_in_threadpool(kind.model_validate_json, body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        if first["type"] == "extra_forbidden":
            name = ".".join(map(str, first["loc"]))
            raise ApiError(400, f"{name} is not supported", param, "unsupported_parameter") from error
        raise ApiError(400, f"{param or 'the body'}: {first['msg']}", param) from error


def _event_stream(events: AsyncIterator[Any]) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except (asyncio.CancelledError, GeneratorExit):  # nobody is reading any more
            raise
        except BaseException as error:  # the status has been sent, so the error travels as an event
            yield f"data: {json.dumps(as_api_error(error).body)}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(ApiError(error.status_code, error.detail))
    return error_response(ApiError(400, "the client left"))
