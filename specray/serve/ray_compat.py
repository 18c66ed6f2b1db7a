"""Every use of a private name of Ray or grpcio. tests/serve/test_ray_compat.py checks each.

Imports are inside the functions: Ray reads its environment when it is imported, and local.py, which
sets that environment, imports this module first.
"""

import asyncio
import contextlib
import functools
import importlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any

CHECKED_RAY_VERSION = "2.61"  # pyproject.toml allows no other

HEAD_NODE_RESOURCE = "node:__internal_head__"  # only the head has it
CLI_MODULE = "ray.scripts.scripts"  # the `ray` command, for `python -m`
# Names a function that each worker process runs first, also in jobs that have no runtime_env.
SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
SERVE_ACTOR_CLASSES = ("ServeReplica", "ProxyActor")  # how their class names begin

AddPort = Callable[..., int]


def init_local(**options: Any) -> None:
    """Starts a Ray on loopback, without its API server and its autoscaler.

    The API server asks the clouds' metadata addresses where it runs, even with usage stats off.
    The autoscaler takes 50 MB, and has no node to add. Serve works without both. If Ray has renamed
    a method, this raises before anything starts.
    """
    import ray
    from ray._private.node import Node

    skipped = {name: getattr(Node, name) for name in ("start_api_server", "start_monitor")}
    for name in skipped:
        setattr(Node, name, lambda *_, **__: None)
    try:
        ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, **options)
    finally:
        for name, method in skipped.items():
            setattr(Node, name, method)


def start_worker_node(options: dict[str, Any]) -> object:
    """Joins a cluster as a node, which runs until this process ends.

    `ray start` joins only under a setting that also swaps 127.0.0.1 for the LAN's address.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    return Node(RayParams(**options), head=False, spawn_reaper=False)


async def results_by_replica(broadcast: Any) -> list[Callable[[], Any]]:
    """For each replica of a `handle.broadcast(...)`, an async function that gives its answer.

    The public `results_async` drops all answers if one replica hangs.
    """
    return [result.get_async for result in await broadcast._fetch_replica_results_async()]


def wrap_grpc_add_port(wrap: Callable[[AddPort], AddPort]) -> None:
    """Wraps the methods by which every asyncio gRPC server of this process binds a port."""
    from grpc.aio._server import Server

    for name in ("add_insecure_port", "add_secure_port"):
        setattr(Server, name, wrap(getattr(Server, name)))


@functools.cache
def cancel_abandoned_streams() -> None:
    """Makes Serve's proxy cancel a replica's call whenever the client's call has ended.

    Serve passes a cancellation on only while the proxy waits for the replica. One that comes during
    a write, as it must once a client has stopped reading, is lost, and the answer would be
    generated to its end.
    """
    from ray.serve._private.proxy_response_generator import ProxyResponseGenerator

    initialize = ProxyResponseGenerator.__init__

    def initialize_and_watch(generator: Any, response: Any, **options: Any) -> None:
        initialize(generator, response, **options)
        if call := asyncio.current_task():
            call.add_done_callback(lambda _: generator._done or response.cancel())

    ProxyResponseGenerator.__init__ = initialize_and_watch  # type: ignore[method-assign,assignment]


@functools.cache
def free_failed_batches() -> None:
    """Has grpcio free the buffers of a read or write that fails or is cancelled.

    Version 1.86 frees them only after a success, and so leaks up to 4 kB for a client that leaves.
    """
    cygrpc: Any = importlib.import_module("grpc._cython.cygrpc")
    execute_batch = cygrpc.execute_batch

    async def execute_and_free(*arguments: object) -> None:
        await run_to_end(execute_batch(*arguments))

    cygrpc.execute_batch = execute_and_free


def run_to_end(batch: Coroutine[Any, None, None]) -> asyncio.Future[None]:
    """Starts a coroutine that awaits one future, and resumes it however that future ends.

    The future returned has the same outcome. Cancelling it leaves the coroutine alone.
    """
    awaited: asyncio.Future[None] = batch.send(None)
    outcome = awaited.get_loop().create_future()

    def resume(_: object) -> None:
        # Thrown into an `await`, StopIteration ends it as a result would (PEP 380).
        with contextlib.suppress(StopIteration):
            batch.throw(StopIteration())
        error = awaited.exception()
        if outcome.cancelled():
            return
        if error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    awaited.add_done_callback(resume)
    return outcome


def http_tls_files() -> tuple[str | None, str | None]:
    """The certificate's file and the key's, in the `http_options` of the Serve that is running."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    return client.http_config.ssl_certfile, client.http_config.ssl_keyfile


def configure_grpc_proxy(max_request_bytes: int, credentials: Any) -> None:
    """For a proxy that has yet to make its gRPC server. Without credentials, it has no TLS.

    Serve's one setting for the size of a message would also bound the replies.
    """
    from ray.serve._private import default_impl, grpc_util

    options = dict(grpc_util.DEFAULT_GRPC_SERVER_OPTIONS)  # type: ignore[attr-defined]
    options["grpc.max_receive_message_length"] = max_request_bytes
    grpc_util.DEFAULT_GRPC_SERVER_OPTIONS = list(options.items())  # type: ignore[attr-defined]

    def add_secure_address(grpc_server: Any, server_address: str) -> None:
        grpc_server.add_secure_port(server_address, credentials)

    if credentials:
        assert default_impl.add_grpc_address is not None  # raises if Ray has renamed it
        default_impl.add_grpc_address = add_secure_address


def max_ongoing_requests(handle: Any) -> int:
    """That option of the handle's deployment, or 0 until the controller has sent it."""
    config = handle._router._asyncio_router._metrics_manager._deployment_config
    return config.max_ongoing_requests if config else 0


@functools.cache
def wrap_http_requests(guard: Callable[..., Awaitable[None]]) -> None:
    """Has the proxy call `guard(handle, path, forward, scope, receive, send)` for each request."""
    from ray.serve._private.proxy import HTTPProxy

    forward = HTTPProxy.__call__

    async def call(proxy: Any, scope: Any, receive: Any, send: Any) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = proxy.proxy_router.match_route(path) if scope["type"] == "http" else None
        prefix, handle, _ = route or ("", None, None)
        path = path.removeprefix(prefix.rstrip("/"))
        await guard(handle, path, functools.partial(forward, proxy), scope, receive, send)

    HTTPProxy.__call__ = call  # type: ignore[method-assign]


def wrap_grpc_calls(server: Any, guard: Callable[..., AsyncIterator[bytes]]) -> None:
    """Has services added later reply with `guard(handle, method, forward, request, context)`.

    A unary call is a stream of at most one reply, to `guard` and from `forward()`.
    """
    from ray.serve._private.proxy_request_response import gRPCStreamingType

    make_handler = server.service_handler_factory
    router = make_handler.__self__.proxy_router

    def make_guarded_handler(service_method: str, streaming_type: Any) -> Any:
        handler = make_handler(service_method, streaming_type)

        def guarded(forward: Any, request: Any, context: Any) -> AsyncIterator[bytes]:
            application = dict(context.invocation_metadata()).get("application", "")
            _, handle, _ = router.get_handle_for_endpoint(application) or ("", None, None)
            return guard(handle, service_method, forward, request, context)

        async def unary_unary(request: Any, context: Any) -> bytes:
            async def forward() -> AsyncIterator[bytes]:
                yield await handler(request, context)

            return b"".join([reply async for reply in guarded(forward, request, context)])

        async def unary_stream(request: Any, context: Any) -> AsyncIterator[bytes]:
            async for reply in guarded(lambda: handler(request, context), request, context):
                yield reply

        return {
            gRPCStreamingType.UNARY_UNARY: unary_unary,
            gRPCStreamingType.UNARY_STREAM: unary_stream,
        }.get(streaming_type, handler)

    server.service_handler_factory = make_guarded_handler


def replace_grpc_parsers(server: Any, parsers: Mapping[str, Callable[[bytes], object]]) -> None:
    """Has the named methods of services added later read their requests with these functions."""
    override = server._override_method_handler

    def override_with_parser(method: str, handler: Any) -> Any:
        parser = parsers.get(method, handler.request_deserializer)
        return override(method, handler._replace(request_deserializer=parser))

    server._override_method_handler = override_with_parser
