"""The route of responses."""

import asyncio

from fastapi import APIRouter, Request, Response

from specray.api.backend import Backend
from specray.api.dialects.http import answer, read_body
from specray.api.dialects.responses.replies import ResponsesReply
from specray.api.dialects.responses.requests import RENAMED, ResponsesBody
from specray.api.query import Query
from specray.errors import ContextOverflowError, InvalidRequestError


def add_routes(routes: APIRouter, backend: Backend) -> None:
    @routes.post("/v1/responses")
    async def responses(request: Request) -> Response:
        body = await read_body(request, ResponsesBody)

        def translate() -> tuple[Query, ResponsesReply]:
            return body.to_query(), ResponsesReply(body.model or backend.model_names[0], body)

        try:
            return await answer(backend, request, *await asyncio.to_thread(translate))
        except ContextOverflowError as error:  # the engine knows no field's name
            error.param = "input"
            raise
        except InvalidRequestError as error:  # the query was checked under chat's names
            field = (error.param or "").partition("[")[0].partition(".")[0]
            error.param = RENAMED.get(field, error.param)
            raise
