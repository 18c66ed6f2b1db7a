"""The HTTP application: every dialect's routes, the key, and the server's own routes."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specray.api.backend import Backend
from specray.api.dialects.anthropic import replies as anthropic_replies
from specray.api.dialects.anthropic import routes as anthropic
from specray.api.dialects.http import Json
from specray.api.dialects.openai import replies as openai_replies
from specray.api.dialects.openai import routes as openai
from specray.api.dialects.responses import routes as responses
from specray.errors import SpecrayError

_CLIENT_GONE = 499
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def build_routes(backend: Backend) -> FastAPI:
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
        body = _error_body(request, error.brief, status, error.code, error.param)
        return JSONResponse(body, status, _HEADERS.get(status))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        body = _error_body(request, error.detail, error.status_code)
        return JSONResponse(body, error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=_CLIENT_GONE)

    return app


def _error_body(
    request: Request, message: str, status: int, code: str | None = None, param: str | None = None
) -> Json:
    """The path decides the dialect, since a request that no route takes has nothing else."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if path.startswith(anthropic.PATH):
        return anthropic_replies.error_body(message, status, param)
    return openai_replies.error_body(message, status, code, param)
