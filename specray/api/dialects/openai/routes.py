"""The routes of completions, chat, models and tokens."""

import asyncio
import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from specray.api.backend import Backend
from specray.api.dialects.http import answer, read_body
from specray.api.dialects.openai.replies import ChatReply, CompletionReply
from specray.api.dialects.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from specray.api.options import Options
from specray.errors import InvalidRequestError
from specray.validation import parse


def add_routes(routes: APIRouter, backend: Backend) -> None:
    frontend, started = backend.frontend, int(time.time())

    @routes.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        reply = CompletionReply(body.model or backend.model_names[0], body)
        return await answer(backend, request, body.to_query(), reply)

    @routes.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        reply = ChatReply(body.model or backend.model_names[0], body)
        return await answer(backend, request, body.to_query(), reply)

    @routes.get("/v1/models")
    async def models() -> Response:
        common = {"object": "model", "created": started, "owned_by": "specray"}
        common["max_model_len"] = await backend.max_model_len()
        data = [{"id": name, **common} for name in backend.model_names]
        return JSONResponse({"object": "list", "data": data})

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeBody)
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
        body = await read_body(request, DetokenizeBody)
        backend.find_profile(body.model)
        return JSONResponse({"prompt": await asyncio.to_thread(frontend.detokenize, body.tokens)})
