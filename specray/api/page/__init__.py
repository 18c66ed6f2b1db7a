"""The page at `GET /`. Its files need no key; the page sends the key with its own requests."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Response

# Not from `mimetypes`, which follows the machine's settings: browsers run a module only if its
# type is JavaScript's.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse a string as HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # modules of two versions must not meet after an upgrade
}


def add_routes(app: FastAPI) -> None:
    """One route for each file, so that no request names a path on disk."""
    for file in files(__name__).joinpath("static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            app.add_api_route(
                "/" if file.name == "index.html" else f"/static/{file.name}",
                _send(file.read_bytes(), media_type),
                methods=["GET", "HEAD"],
                include_in_schema=False,
            )


def _send(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def page() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return page
