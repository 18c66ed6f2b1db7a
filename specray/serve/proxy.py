"""What runs inside Serve's proxy: the gRPC services, their TLS, and the limits on what comes in."""

import functools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from ray.serve.exceptions import RequestCancelledError
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specray.api.dialects.grpc.limits import parse_within_limits
from specray.api.dialects.http_errors import error_response
from specray.api.limits import MAX_BODY_BYTES
from specray.api.proto import inference_pb2 as pb
from specray.api.proto.inference_pb2_grpc import add_InferenceServicer_to_server
from specray.errors import InvalidRequestError, OverloadedError, SpecrayError
from specray.serve import ray_compat
from specray.serve.admission import SPARE_REQUESTS, Admission
from specray.serve.tls import load_certificate

logger = logging.getLogger(__name__)

PREPARE_VARIABLE, PREPARE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH", f"{__name__}.prepare"
# gRPC refuses a larger message unread, but in its own words. One below this gets ours.
MAX_MESSAGE_BYTES = 2 * MAX_BODY_BYTES

_LIMITED_METHODS = {  # with the type of each one's request
    "/specray.v1.Inference/Generate": pb.GenerateRequest,
    "/specray.v1.Inference/GenerateStream": pb.GenerateRequest,
    "/specray.v1.Inference/Tokenize": pb.TokenizeRequest,
    "/specray.v1.Inference/Detokenize": pb.DetokenizeRequest,
}
# By the application's name, and by whether the calls only convert tokens, which needs no engine.
_admissions: dict[tuple[str, bool], Admission] = {}
_TOKEN_CALLS = "tokenize", "count_tokens"  # how their paths and methods end


@functools.cache
def prepare() -> None:
    """Serve calls this before the proxy opens a port. gRPC takes the certificate of HTTP."""
    certificate = load_certificate(*ray_compat.http_tls_files())
    credentials = certificate.grpc_credentials() if certificate else None
    ray_compat.configure_grpc_proxy(MAX_MESSAGE_BYTES, credentials)


def add_servicers(servicer: Any, server: Any) -> None:
    """For Serve's `grpc_servicer_functions`. It runs before the gRPC server starts."""
    if not prepare.cache_info().currsize and any(ray_compat.http_tls_files()):
        logger.warning(
            "HTTP has TLS, but gRPC has none. Set %s to %s in controller_options.",
            PREPARE_VARIABLE,
            PREPARE,
        )
    ray_compat.cancel_abandoned_streams()
    ray_compat.free_failed_batches()
    logging.getLogger("asyncio").addFilter(_is_a_fault)
    ray_compat.wrap_http_requests(guard_http)
    ray_compat.wrap_grpc_calls(server, guard_grpc)
    ray_compat.replace_grpc_parsers(server, {name: find_parser(name) for name in _LIMITED_METHODS})
    add_InferenceServicer_to_server(servicer, server)
    add_HealthServicer_to_server(servicer, server)


async def guard_http(
    handle: Any, path: str, forward: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """`handle` is that of the application which has the request, and `path` lies within it."""
    if not (limit := _find_limit(handle)):
        return await forward(scope, receive, send)
    admission, receive = _find_admission(handle, path), _cut_off(receive)
    # Only the Gateway knows which origins may read a reply, so it alone answers a browser's page.
    is_from_page = "origin" in Headers(scope=scope)
    if (scope["method"], path) == ("GET", "/health") and not is_from_page:
        ready = await admission.readiness.get()
        return await JSONResponse({"ready": ready}, 200 if ready else 503)(scope, receive, send)
    if scope["method"] != "POST" or is_from_page:
        return await forward(scope, receive, send)
    try:
        async with admission.admit(limit) as note_reply:

            async def send_reply(message: Message) -> None:
                note_reply()
                await send(message)

            await forward(scope, receive, send_reply)
    except OverloadedError as error:
        admission.count_refusal(error)
        await error_response(path, error)(scope, receive, send)


def find_parser(method: str) -> Callable[[bytes], object]:
    """It returns a refusal for `guard_grpc` to send, since gRPC would hide a raised one."""

    def parse(content: bytes) -> object:
        try:
            return parse_within_limits(_LIMITED_METHODS[method], content)
        except InvalidRequestError as refusal:
            return refusal.with_traceback(None)  # whose frames hold the content

    return parse


async def guard_grpc(
    handle: Any,
    method: str,
    forward: Callable[[], AsyncGenerator[bytes, None]],
    request: Any,
    context: grpc.aio.ServicerContext[Any, Any],
) -> AsyncIterator[bytes]:
    limit = _find_limit(handle)
    if isinstance(request, InvalidRequestError):
        if limit:
            _find_admission(handle, method).count_refusal(request)
        _refuse_call(context, request)
        return
    if method not in _LIMITED_METHODS or not limit:
        async with aclosing(forward()) as replies:
            async for reply in replies:
                yield reply
        return
    admission = _find_admission(handle, method)
    try:
        async with admission.admit(limit) as note_reply, aclosing(forward()) as replies:
            async for reply in replies:
                note_reply()
                yield reply
    except OverloadedError as error:
        admission.count_refusal(error)
        _refuse_call(context, error)


def _refuse_call(context: grpc.aio.ServicerContext[Any, Any], error: SpecrayError) -> None:
    context.set_code(grpc.StatusCode[error.grpc_code])
    context.set_details(error.brief)


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Serve leaves one of these errors in a task when a client abandons a stream."""
    error = record.exc_info[1] if record.exc_info else None
    is_closing = str(error) == "async generator ignored GeneratorExit"
    return not (is_closing or isinstance(error, RequestCancelledError | StopAsyncIteration))


def _find_limit(handle: Any) -> int:
    """0 for another application than specray's, which the same proxy may serve."""
    if handle is None or handle.deployment_name != "Gateway":
        return 0
    return max(0, ray_compat.max_ongoing_requests(handle) - SPARE_REQUESTS)


def _find_admission(handle: Any, route: str) -> Admission:
    async def call(method: str, *arguments: object) -> Any:
        return await handle.options(method_name=method, stream=False).remote(*arguments)

    if (key := (handle.app_name, route.lower().endswith(_TOKEN_CALLS))) not in _admissions:
        _admissions[key] = Admission(call)
    return _admissions[key]


def _cut_off(receive: Receive) -> Receive:
    """Drops what follows the first part beyond the limit, on which the Gateway refuses the body.

    The proxy reads ahead of the Gateway without bound, and would keep all of it.
    """
    num_bytes = 0

    async def receive_within_limit() -> Message:
        nonlocal num_bytes
        message = await receive()
        while num_bytes > MAX_BODY_BYTES and message["type"] == "http.request":
            message = await receive()
        num_bytes += len(message.get("body", b""))
        return message

    return receive_within_limit
