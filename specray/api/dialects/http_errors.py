"""An error in each HTTP dialect. Serve's proxy imports this, so it must not lead to torch."""

from typing import Any

from starlette.responses import JSONResponse

from specray.errors import SpecrayError

ANTHROPIC_PATH = "/v1/messages"

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def error_response(path: str, error: SpecrayError) -> JSONResponse:
    status = error.http_status
    body = error_body(path, error.brief, status, error.code, error.param)
    return JSONResponse(body, status, _HEADERS.get(status))


def error_body(
    path: str, message: str, status: int, code: str | None = None, param: str | None = None
) -> dict[str, Any]:
    """The path decides the dialect, since a request that no route takes has nothing else."""
    if path.startswith(ANTHROPIC_PATH):
        return anthropic_error(message, status, param)
    return openai_error(message, status, code, param)


def openai_error(message: str, status: int, code: str | None, param: str | None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(message: str, status: int, param: str | None = None) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    error: dict[str, Any] = {"type": kind, "message": message}
    if param == "thread":
        # The SDK's tool runner asks for a thread, and only on this code does it go on without one.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}
