"""The routes of completions, chat, models and tokens."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from specray.api.backend import Backend
from specray.api.dialects.http import Json, answer, read_body
from specray.api.dialects.openai.replies import ChatReply, CompletionReply, Reply
from specray.api.dialects.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from specray.errors import ContextOverflowError, InvalidRequestError


def add_routes(routes: APIRouter, backend: Backend) -> None:
    frontend, started = backend.frontend, int(time.time())

    async def generate(request: Request, body: GenerationBody, reply_type: type[Reply]) -> Response:
        reply = reply_type(body.model or backend.model_names[0], body)
        try:
            return await answer(backend, request, body.to_query(), reply)
        except ContextOverflowError as error:  # the engine knows no field's name
            error.param = body.prompt_field
            raise

    async def describe_models(names: list[str]) -> list[Json]:
        common = {"object": "model", "created": started, "owned_by": "specray"}
        common["max_model_len"] = await backend.max_model_len()
        return [{"id": name, **common} for name in names]

    @routes.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, await read_body(request, CompletionBody), CompletionReply)

    @routes.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, await read_body(request, ChatBody), ChatReply)

    @routes.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": await describe_models(backend.model_names)})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if not name:  # the list's path, with a slash at its end
            return await models()
        backend.find_profile(name)
        return JSONResponse((await describe_models([name]))[0])

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeBody)
        backend.find_profile(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequestError("set exactly one of prompt and messages", param="prompt")
        prompt, limit = body.messages or body.prompt or "", await backend.max_model_len()

        def describe() -> Json:
            tokens = frontend.tokenize(prompt, body.to_options(), body.add_special_tokens)
            return {"count": len(tokens), "max_model_len": limit, "tokens": tokens}

        return await _respond_in_thread(describe)

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeBody)
        backend.find_profile(body.model)
        return await _respond_in_thread(lambda: {"prompt": frontend.detokenize(body.tokens)})


async def _respond_in_thread(describe: Callable[[], Json]) -> Response:
    """`json` would hold the GIL ten times as long as msgspec does for a list of ids."""
    content = await asyncio.to_thread(lambda: msgspec.json.encode(describe()))
    return Response(content, media_type=JSONResponse.media_type)
