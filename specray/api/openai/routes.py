"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from specray.api.backend import Backend
from specray.api.completion import Completion, join
from specray.api.openai.replies import ChatReply, CompletionReply, Reply
from specray.api.openai.requests import ChatBody, CompletionBody, GenerationBody
from specray.errors import InvalidRequestError, SpecrayError
from specray.validation import parse

T = TypeVar("T")
_CLIENT_GONE = 499


def build_routes(backend: Backend) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = int(time.time())

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _answer(backend, request, CompletionBody, CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _answer(backend, request, ChatBody, ChatReply)

    @app.get("/v1/models")
    async def models() -> Response:
        common = {"object": "model", "created": started, "owned_by": "specray"}
        data = [{"id": name, **common} for name in backend.model_names]
        return JSONResponse({"object": "list", "data": data})

    @app.get("/health")
    async def health() -> Response:
        ready = (await backend.status())["ready"]
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(await backend.status())

    @app.exception_handler(SpecrayError)
    async def refuse(request: Request, error: SpecrayError) -> Response:
        return JSONResponse(_error_body(str(error), error.http_status), error.http_status)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return JSONResponse(_error_body(error.detail, error.status_code), error.status_code)

    return app


async def _answer(
    backend: Backend, request: Request, body_type: type[GenerationBody], reply_type: type[Reply]
) -> Response:
    body = parse(body_type, await _read_json(request), InvalidRequestError)
    reply = reply_type(body.model or backend.model_names[0], body)
    batches = backend.generate(body.to_query())
    if body.stream:
        # The status line waits for the first token, so that a refusal still gets its own.
        first = await _unless_disconnected(request, anext(batches))
        return StreamingResponse(_events(reply, first, batches), media_type="text/event-stream")
    return JSONResponse(reply.whole(await _unless_disconnected(request, _collect(batches))))


async def _read_json(request: Request) -> object:
    try:
        return json.loads(await request.body())
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None


async def _collect(batches: AsyncIterator[list[Completion]]) -> list[Completion]:
    return join([piece async for batch in batches for piece in batch])


async def _events(
    reply: Reply, first: list[Completion], rest: AsyncGenerator[list[Completion], None]
) -> AsyncIterator[str]:
    def encode(batch: list[Completion]) -> str:
        return "".join(_event(chunk) for piece in batch for chunk in reply.chunks(piece))

    async with aclosing(rest):
        yield encode(first)
        try:
            async for batch in rest:
                yield encode(batch)
        except SpecrayError as error:
            yield _event(_error_body(str(error), error.http_status))
    yield "data: [DONE]\n\n"


async def _unless_disconnected(request: Request, work: Awaitable[T]) -> T:
    """Until a response has begun, nothing else notices that its client has gone."""

    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(_CLIENT_GONE, "the client closed the connection")
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"


def _error_body(message: str, status: int) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
