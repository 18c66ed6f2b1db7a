"""The HTTP application: every dialect's routes, the key, and the server's own routes."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specray.api import page
from specray.api.backend import Backend
from specray.api.dialects import openapi
from specray.api.dialects.anthropic import routes as anthropic
from specray.api.dialects.http_errors import error_body, error_response
from specray.api.dialects.openai import routes as openai
from specray.api.dialects.recording import RecordingMiddleware, path_within_app
from specray.api.dialects.responses import routes as responses
from specray.api.record import CANCELLED, ID_HEADER, RequestRecord
from specray.errors import InvalidRequestError, SpecrayError

_CLIENT_GONE = 499


def build_routes(backend: Backend, allowed_origins: Sequence[str] = ()) -> FastAPI:
    async def authorize(request: Request) -> None:
        backend.api_key.check(
            request.headers.get("authorization"), request.headers.get("x-api-key")
        )

    guarded = APIRouter(dependencies=[Depends(authorize)])
    openai.add_routes(guarded, backend)
    responses.add_routes(guarded, backend)
    anthropic.add_routes(guarded, backend)

    @guarded.get("/status")
    async def status() -> Response:
        return JSONResponse(await backend.status())

    app = FastAPI(openapi_url=None)
    app.include_router(guarded)
    page.add_routes(app)
    app.add_middleware(RecordingMiddleware, on_end=lambda record: backend.report(record))
    if allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER, "retry-after"],
        )

    @app.get("/health")
    async def health() -> Response:
        ready = await backend.is_ready()
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await backend.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/version")
    async def show_version() -> Response:
        return JSONResponse({"version": version("specray")})

    describe = cache(lambda: openapi.describe(app))

    @app.get("/openapi.json", include_in_schema=False)
    def description() -> Response:  # in a thread, since the first takes a while
        return JSONResponse(describe())

    _add_error_handlers(app)
    return app


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(SpecrayError)
    async def refuse(request: Request, error: SpecrayError) -> Response:
        RequestRecord.current().note_failure(error)
        return error_response(path_within_app(request.scope), error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        RequestRecord.current().error = InvalidRequestError.code
        body = error_body(path_within_app(request.scope), error.detail, error.status_code)
        return JSONResponse(body, error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(request: Request, error: ClientDisconnect) -> Response:
        RequestRecord.current().error = CANCELLED
        return Response(status_code=_CLIENT_GONE)

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        return await refuse(request, SpecrayError("the server failed; its log has the cause"))
