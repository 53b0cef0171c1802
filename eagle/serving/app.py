"""The HTTP routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from eagle.decoding import Generation, Sequence, Update
from eagle.decoding.seeds import derive_seed
from eagle.decoding.tree import SOURCE_NAMES
from eagle.errors import UserError
from eagle.serving import protocol
from eagle.serving.errors import Guard, as_api_error, error_response, shutting_down
from eagle.serving.hosts import HostPolicy
from eagle.serving.protocol import ApiError, Reply
from eagle.serving.worker import PendingRequest, Worker

MAX_BODY_BYTES = 4 * 2**20
PAGE = Path(__file__).with_name("page.html")
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


class Api:
    """The routes of one server. They turn a request into sequences, and the worker's updates into a reply."""

    def __init__(self, worker: Worker, model: str, api_key: str | None, hosts: HostPolicy) -> None:
        self.worker = worker
        self.engine = worker.engine
        self.model = model
        self._key = api_key
        self._hosts = hosts
        self._started = int(time.time())
        self._watchers: set[asyncio.Task] = set()  # the event loop itself keeps only weak references to tasks

    def app(self) -> FastAPI:
        app = FastAPI(title="drafthead", openapi_url=None)
        app.get("/")(self.page)
        app.get("/health")(self.health)
        guarded = APIRouter(dependencies=[Depends(self.authorise)])
        guarded.get("/metrics")(self.metrics)
        guarded.get("/v1/models")(self.models)
        guarded.get("/v1/models/{name:path}")(self.describe)
        guarded.post("/v1/chat/completions")(self.chat)
        guarded.post("/v1/completions")(self.complete)
        guarded.post("/rounds")(self.rounds)
        app.include_router(guarded)
        for kind in (HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _refuse)
        app.add_middleware(Guard, hosts=self._hosts)
        return app

    def page(self) -> Response:
        return HTMLResponse(PAGE.read_bytes(), headers={"Content-Security-Policy": PAGE_POLICY})

    async def health(self) -> dict[str, str]:
        if self.worker.stop.is_set():
            raise shutting_down()
        return {"status": "ok"}

    async def authorise(self, request: Request) -> None:
        if not self._key:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self._key.encode()):
            raise ApiError(401, "this server needs its API key, as 'Authorization: Bearer KEY'", code="invalid_api_key")

    def metrics(self) -> Response:
        return Response(generate_latest(self.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self.describe(self.model)]}

    def describe(self, name: str) -> dict[str, Any]:
        if name != self.model:
            raise ApiError(404, f"the only model here is {self.model!r}, not {name!r}", "model", "model_not_found")
        limit = self.engine.target.max_positions
        return {"id": name, "object": "model", "created": self._started, "owned_by": "local", "max_model_len": limit}

    async def chat(self, request: Request) -> Response:
        body = await _read(request, protocol.ChatRequest)
        return await self._answer(request, body, Reply(chat=True, model=self.model))

    async def complete(self, request: Request) -> Response:
        body = await _read(request, protocol.CompletionRequest)
        return await self._answer(request, body, Reply(chat=False, model=self.model))

    async def rounds(self, request: Request) -> Response:
        """The page's route. It streams each round with its draft tree, and the time so far."""
        body = await _read(request, protocol.PageRequest)
        pending = await self._start(request, body, body.plain)

        async def events() -> AsyncIterator[Any]:
            async for updates in pending.updates():
                yield {"seconds": pending.seconds, "rounds": [self._round(update) for update in updates]}

        return _event_stream(events())

    async def _answer(self, request: Request, body: protocol.Request, reply: Reply) -> Response:
        pending = await self._start(request, body)
        generations = [sequence.generation for sequence in pending.sequences]
        if body.stream:
            return _event_stream(_chunks(pending, generations, body, reply))
        async for _ in pending.updates():
            pass
        return JSONResponse(reply.whole(generations, protocol.usage(generations, body.n)))

    async def _start(self, request: Request, body: protocol.Request, plain: bool = False) -> PendingRequest:
        """Check the request and give it to the worker. It is cancelled if the client leaves."""
        self.describe(body.model or self.model)
        answers = len(body.given()) * body.n
        if answers > self.worker.capacity:
            raise ApiError(400, f"it asks for {answers} answers, and this server holds {self.worker.capacity}", "n")
        sequences = await run_in_threadpool(self._sequences, body)
        pending = PendingRequest(sequences, body.stream, plain)
        try:
            self.worker.submit(pending)
        except ApiError:
            self.worker.metrics.requests.labels("refused").inc()
            raise

        watcher = asyncio.create_task(_cancel_on_disconnect(request, pending))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return pending

    def _sequences(self, body: protocol.Request) -> list[Sequence]:
        """One sequence for each answer that the request asks for. A mistake in the request is a 400."""
        seed = secrets.randbits(63) if body.seed is None else body.seed
        sequences: list[Sequence] = []
        try:
            decode = replace(self.engine.settings, **body.settings())
            for prompt in body.given():
                tokens = body.encode(prompt, self.engine)
                for _ in range(body.n):
                    index = len(sequences)
                    sequence = Sequence(index, tokens, decode, derive_seed(seed, index), self.engine.target)
                    self.worker.cache_budget.check(sequence)
                    sequences.append(sequence)
        except UserError as error:
            param = "messages" if isinstance(body, protocol.ChatRequest) else "prompt"
            code = "context_length_exceeded" if "target's context" in str(error) else None
            raise ApiError(400, str(error), param, code) from error
        except RecursionError as error:  # JSON text inside a message escapes the body's own limit on depth
            raise ApiError(400, "a message is nested too deeply", "messages") from error
        return sequences

    def _round(self, update: Update) -> dict[str, Any]:
        return {"pieces": update.pieces, "sources": update.sources, "nodes": self._nodes(update)}

    def _nodes(self, update: Update) -> list[dict[str, Any]]:
        """The nodes of the tree that this round verified, as the page draws them. Empty if nothing was drafted."""
        tree = update.tree
        if tree is None or tree.size == 1:
            return []
        fields = (tree.tokens, tree.parents, tree.depths, tree.sources)
        columns = [field[update.tree_index].tolist() for field in fields]
        accepted_token_at = dict(enumerate(update.token_ids[:-1], 1))  # by depth; the last token is the target's own
        accepted = {0}  # the root
        nodes = []
        for node, (token, parent, depth, source) in enumerate(zip(*columns, strict=True)):
            if source not in SOURCE_NAMES:  # padding, which comes last
                continue
            if parent in accepted and accepted_token_at.get(depth) == token:
                accepted.add(node)
            nodes.append(
                {
                    "text": self.engine.target.chat.tokenizer.decode([token]),
                    "parent": parent,
                    "depth": depth,
                    "source": SOURCE_NAMES[source],
                    "accepted": node in accepted,
                }
            )
        return nodes


async def _chunks(
    pending: PendingRequest, generations: list[Generation], body: protocol.Request, reply: Reply
) -> AsyncIterator[dict[str, Any]]:
    """The chunks of a streamed reply: the text as it comes, then each finish reason, then the usage."""
    begun: set[int] = set()
    async for updates in pending.updates():
        for index in dict.fromkeys(update.index for update in updates):
            text = "".join(update.text for update in updates if update.index == index)
            is_first = index not in begun
            if text or is_first:
                yield reply.chunk(index, text, first=is_first)
            begun.add(index)
    for index, generation in enumerate(generations):
        yield reply.chunk(index, "", generation.finish_reason)
    if body.stream_options.include_usage:
        yield reply.usage_chunk(protocol.usage(generations, body.n))


async def _cancel_on_disconnect(request: Request, pending: PendingRequest) -> None:
    while (await request.receive())["type"] != "http.disconnect":  # which also follows a finished reply
        pass
    pending.cancelled = True


async def _read[Body: protocol.Request](request: Request, kind: type[Body]) -> Body:
    """The request's body, validated as `kind`."""
    # A browser lets any site post other types to a local server without asking.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the body must be JSON, sent with 'Content-Type: application/json'")
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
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
    """A response of server-sent events, which ends with [DONE] as OpenAI's do."""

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
