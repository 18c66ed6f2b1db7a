"""The routes of completions, chat, models and tokens."""

import asyncio
import time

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
        prompt, options = body.messages or body.prompt or "", body.to_options()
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
