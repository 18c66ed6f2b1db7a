"""The routes of messages, and of counting their tokens."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from specray.api.backend import Backend
from specray.api.dialects.anthropic.replies import MessageReply
from specray.api.dialects.anthropic.requests import CountBody, MessagesBody
from specray.api.dialects.http import answer, read_body
from specray.api.dialects.http_errors import ANTHROPIC_PATH


def add_routes(routes: APIRouter, backend: Backend) -> None:
    @routes.post(ANTHROPIC_PATH)
    async def messages(request: Request) -> Response:
        body = await read_body(request, MessagesBody)
        if cap := backend.frontend.max_tokens:  # so that reaching it is reported as `max_tokens`
            body = body.model_copy(update={"max_tokens": min(cap, body.max_tokens)})
        reply = MessageReply(body.model or backend.model_names[0], body)
        # Translating a long conversation on the event loop would hold up other streams.
        return await answer(backend, request, await asyncio.to_thread(body.to_query), reply)

    @routes.post(f"{ANTHROPIC_PATH}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body = await read_body(request, CountBody)
        backend.find_profile(body.model)

        def count() -> int:
            query = body.to_query()
            ((prompt, _),) = query.prompts
            return len(backend.frontend.tokenize(prompt, query.options))

        return JSONResponse({"input_tokens": await asyncio.to_thread(count)})
