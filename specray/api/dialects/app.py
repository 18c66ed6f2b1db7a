"""The HTTP application: every dialect's routes, the key, and the server's own routes."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specray.api.backend import Backend
from specray.api.dialects.openai import routes as openai
from specray.api.dialects.openai.replies import error_body
from specray.errors import SpecrayError

_CLIENT_GONE = 499
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def build_routes(backend: Backend) -> FastAPI:
    async def authorize(request: Request) -> None:
        backend.api_key.check(request.headers.get("authorization"))

    guarded = APIRouter(dependencies=[Depends(authorize)])
    openai.add_routes(guarded, backend)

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
        body = error_body(error.brief, status, error.code, error.param)
        return JSONResponse(body, status, _HEADERS.get(status))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return JSONResponse(error_body(error.detail, error.status_code), error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=_CLIENT_GONE)

    return app
