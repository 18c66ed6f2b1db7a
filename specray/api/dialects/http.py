"""What the HTTP dialects share: reading a body, and sending a reply whole or as events."""

import asyncio
import json
import operator
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from specray.api.backend import Backend
from specray.api.completion import Completion, join
from specray.api.full_collections import full_collections
from specray.api.json_input import load_body
from specray.api.limits import check_size
from specray.api.offload import LARGE_REQUEST_BYTES, are_large, offload_if
from specray.api.query import Query
from specray.errors import InvalidRequestError, SpecrayError
from specray.validation import parse

Json = dict[str, Any]
T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=BaseModel)


class Reply(Protocol):
    """One request's reply in one dialect. Events are encoded by `event`.

    In place of a value, its JSON may have a function that returns one. The encoder holds the GIL
    except while it calls those, so a long list should consist of them.
    """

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
        return parse(body_type, load_body(content), InvalidRequestError)

    full_collections.note_request(len(content))
    request.state.is_large = len(content) > LARGE_REQUEST_BYTES
    return await offload_if(request.state.is_large, check)


async def answer(backend: Backend, request: Request, query: Query, reply: Reply) -> Response:
    """A large request may have a large reply, since Responses repeats parts of it."""
    batches, is_large = backend.generate(query), request.state.is_large
    if query.streams:
        # The status line waits for the first token, so that a refusal still gets its own.
        first = await _unless_disconnected(request, anext(batches))
        events = _stream(reply, first, batches, is_large)
        return StreamingResponse(events, media_type="text/event-stream")
    pieces = await _unless_disconnected(request, _collect(batches))
    content = await offload_if(is_large or are_large(pieces), _encode_whole, reply, pieces)
    return Response(content, media_type=JSONResponse.media_type)


def event(content: Json, name: str = "") -> str:
    """A server-sent event."""
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {_encode(content, ensure_ascii=True)}\n\n"


def _encode(content: Json, ensure_ascii: bool) -> str:
    return json.dumps(
        content, ensure_ascii=ensure_ascii, separators=(",", ":"), default=operator.call
    )


def _encode_whole(reply: Reply, pieces: list[Completion]) -> bytes:
    return _encode(reply.whole(join(pieces)), ensure_ascii=False).encode()


async def _collect(batches: AsyncIterator[list[Completion]]) -> list[Completion]:
    return [piece async for batch in batches for piece in batch]


async def _stream(
    reply: Reply,
    first: list[Completion],
    rest: AsyncGenerator[list[Completion], None],
    is_request_large: bool,
) -> AsyncIterator[bytes]:
    def encode(batch: list[Completion]) -> bytes:
        return "".join(each for piece in batch for each in reply.events(piece)).encode()

    async with aclosing(rest):
        yield await offload_if(is_request_large or are_large(first), encode, first)
        try:
            async for batch in rest:
                ends_large = is_request_large and any(piece.finish_reason for piece in batch)
                yield await offload_if(ends_large or are_large(batch), encode, batch)
        except SpecrayError as error:
            yield "".join(reply.error_events(error)).encode()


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
