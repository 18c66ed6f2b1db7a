"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specray.api.backend import Backend
from specray.api.completion import Completion, join
from specray.api.dialects.openai.replies import ChatReply, CompletionReply, Reply
from specray.api.dialects.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from specray.api.limits import check_size, load_json
from specray.api.options import Options
from specray.errors import InvalidRequestError, SpecrayError
from specray.validation import parse

T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=BaseModel)
_CLIENT_GONE = 499
_LARGE_BODY_BYTES = 1 << 16  # checking a larger one on the event loop would hold up other streams
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def build_routes(backend: Backend) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(_guarded_routes(backend))

    @app.get("/health")
    async def health() -> Response:
        ready = (await backend.status())["ready"]
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await backend.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(SpecrayError)
    async def refuse(request: Request, error: SpecrayError) -> Response:
        status = error.http_status
        return JSONResponse(
            _error_body(error.brief, status, error.code), status, _HEADERS.get(status)
        )

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return JSONResponse(_error_body(error.detail, error.status_code, None), error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=_CLIENT_GONE)

    return app


def _guarded_routes(backend: Backend) -> APIRouter:
    async def authorize(request: Request) -> None:
        backend.api_key.check(request.headers.get("authorization"))

    routes, started = APIRouter(dependencies=[Depends(authorize)]), int(time.time())
    frontend = backend.frontend

    @routes.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _answer(
            backend, request, await _read(request, CompletionBody), CompletionReply
        )

    @routes.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _answer(backend, request, await _read(request, ChatBody), ChatReply)

    @routes.get("/v1/models")
    async def models() -> Response:
        common = {"object": "model", "created": started, "owned_by": "specray"}
        common["max_model_len"] = await backend.max_model_len()
        data = [{"id": name, **common} for name in backend.model_names]
        return JSONResponse({"object": "list", "data": data})

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await _read(request, TokenizeBody)
        backend.find_profile(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequestError("set exactly one of prompt and messages")
        given = body.model_dump(include={"tools", "chat_template_kwargs"})
        prompt, options = (
            body.messages or body.prompt or "",
            parse(Options, given, InvalidRequestError),
        )
        tokens = await asyncio.to_thread(
            frontend.tokenize, prompt, options, body.add_special_tokens
        )
        limit = await backend.max_model_len()
        return JSONResponse({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await _read(request, DetokenizeBody)
        backend.find_profile(body.model)
        return JSONResponse({"prompt": await asyncio.to_thread(frontend.detokenize, body.tokens)})

    @routes.get("/status")
    async def status() -> Response:
        return JSONResponse(await backend.status())

    return routes


async def _read(request: Request, body_type: type[BodyT]) -> BodyT:
    if (length := request.headers.get("content-length", "")).isdecimal():
        check_size(int(length))
    content = bytearray()
    async for part in request.stream():
        content += part
        check_size(len(content))

    def check() -> BodyT:
        return parse(body_type, load_json(bytes(content), "the body"), InvalidRequestError)

    return await asyncio.to_thread(check) if len(content) > _LARGE_BODY_BYTES else check()


async def _answer(
    backend: Backend, request: Request, body: GenerationBody, reply_type: type[Reply]
) -> Response:
    reply = reply_type(body.model or backend.model_names[0], body)
    batches = backend.generate(body.to_query())
    if body.stream:
        # The status line waits for the first token, so that a refusal still gets its own.
        first = await _unless_disconnected(request, anext(batches))
        return StreamingResponse(_events(reply, first, batches), media_type="text/event-stream")
    return JSONResponse(reply.whole(await _unless_disconnected(request, _collect(batches))))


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
            yield _event(_error_body(error.brief, error.http_status, error.code))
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
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"


def _error_body(message: str, status: int, code: str | None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
