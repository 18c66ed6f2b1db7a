"""What the HTTP dialects share: reading a body, and sending a reply whole or as events."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from specray.api.backend import Backend
from specray.api.completion import Completion, join
from specray.api.limits import check_size, load_json
from specray.api.query import Query
from specray.errors import InvalidRequestError, SpecrayError
from specray.validation import parse

Json = dict[str, Any]
T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=BaseModel)
_LARGE_BODY_BYTES = 1 << 16  # checking a larger one on the event loop would hold up other streams


class Reply(Protocol):
    """One request's reply in one dialect. Events are encoded by `event`."""

    def whole(self, completions: list[Completion]) -> Json: ...

    def events(self, piece: Completion) -> Iterator[str]:
        """With the first piece, those that open the stream; with the last, those that end it."""

    def error_events(self, error: SpecrayError) -> Iterator[str]:
        """They end a stream that has begun."""


async def read_body(request: Request, body_type: type[BodyT]) -> BodyT:
    if (length := request.headers.get("content-length", "")).isdecimal():
        check_size(int(length))
    content = bytearray()
    async for part in request.stream():
        content += part
        check_size(len(content))

    def check() -> BodyT:
        return parse(body_type, load_json(bytes(content), "the body"), InvalidRequestError)

    return await asyncio.to_thread(check) if len(content) > _LARGE_BODY_BYTES else check()


async def answer(backend: Backend, request: Request, query: Query, reply: Reply) -> Response:
    batches = backend.generate(query)
    if query.streams:
        # The status line waits for the first token, so that a refusal still gets its own.
        first = await _unless_disconnected(request, anext(batches))
        return StreamingResponse(_stream(reply, first, batches), media_type="text/event-stream")
    return JSONResponse(reply.whole(await _unless_disconnected(request, _collect(batches))))


def event(content: Json, name: str = "") -> str:
    """A server-sent event."""
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(content, separators=(',', ':'))}\n\n"


async def _collect(batches: AsyncIterator[list[Completion]]) -> list[Completion]:
    return join([piece async for batch in batches for piece in batch])


async def _stream(
    reply: Reply, first: list[Completion], rest: AsyncGenerator[list[Completion], None]
) -> AsyncIterator[str]:
    def encode(batch: list[Completion]) -> str:
        return "".join(each for piece in batch for each in reply.events(piece))

    async with aclosing(rest):
        yield encode(first)
        try:
            async for batch in rest:
                yield encode(batch)
        except SpecrayError as error:
            yield "".join(reply.error_events(error))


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
