"""Gives each call of the HTTP API a record, and hands that over when the reply has ended."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specray.api.record import RequestRecord


class RecordingMiddleware:
    def __init__(self, app: ASGIApp, on_end: Callable[[RequestRecord], None]) -> None:
        self._app = app
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_api_call(scope):
            await self._app(scope, receive, send)
            return
        record = RequestRecord.begin("", Headers(scope=scope))
        try:
            await self._app(scope, receive, send)
        except BaseException as error:
            record.note_failure(error)
            raise
        finally:
            # The route's pattern, since the path itself is the client's text.
            record.route = f"{scope['method']} {getattr(scope.get('route'), 'path', 'unknown')}"
            record.end()
            self._on_end(record)


def path_within_app(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _is_api_call(scope: Scope) -> bool:
    """Probes, scrapes and the page's files are not."""
    if scope["type"] != "http":
        return False
    return scope["method"] == "POST" or path_within_app(scope).startswith("/v1/")
