"""Each private name that specray uses is still there, and still means what it did."""

import asyncio
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pytest
import ray
from grpc._cython import cygrpc
from grpc.aio._server import Server
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.serve import context as serve_context
from ray.serve._private import constants, default_impl, grpc_util, router
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.common import DeploymentID, EndpointInfo
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.proxy import HTTPProxy, ProxyActor, gRPCProxy
from ray.serve._private.proxy_response_generator import ProxyResponseGenerator
from ray.serve._private.proxy_router import ProxyRouter
from ray.serve._private.replica_result import ReplicaResult
from ray.serve.config import HTTPOptions, gRPCOptions
from ray.serve.handle import DeploymentBroadcastResponse, DeploymentHandle

from cluster.local import NODE_OPTIONS
from specray.api.proto.inference_pb2_grpc import add_InferenceServicer_to_server
from specray.errors import ConfigError, SpecrayError
from specray.serve import local, proxy, ray_compat

ROOT = Path(__file__).parents[2]


def test_this_is_the_ray_that_was_checked():
    assert ray.__version__.startswith(f"{ray_compat.CHECKED_RAY_VERSION}.")


def test_no_other_file_uses_a_private_name_or_a_mock():
    private = r"\b(ray|grpc)(\.\w+)*\._|ray\.scripts|__internal_head__|__RAY_|unittest"
    private += r"|_fetch_replica_results|\b_node_ip_address|_get_global_client|_asyncio_router"
    sources = [*ROOT.glob("specray/**/*.py"), *ROOT.glob("cluster/*.py")]
    found = [path.name for path in sources if re.search(private, path.read_text())]
    assert [name for name in found if "_pb2" not in name] == ["ray_compat.py"]


def test_importing_it_leaves_ray_unimported():
    program = "import sys, specray.serve.local; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_constants_are_rays():
    assert ray_compat.HEAD_NODE_RESOURCE == HEAD_NODE_RESOURCE_NAME
    assert ray_compat.SETUP_HOOK_VARIABLE == ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR
    assert {"start", "drain-node"} <= import_module(ray_compat.CLI_MODULE).cli.commands.keys()
    replica, proxy_class = ray_compat.SERVE_ACTOR_CLASSES
    assert ProxyActor.__ray_metadata__.class_name == proxy_class
    assert DeploymentID("Router", "app").to_replica_actor_class_name().startswith(replica)


@pytest.mark.parametrize("name", ["start_api_server", "start_monitor"])
def test_the_api_server_and_the_autoscaler_are_off_while_a_local_ray_starts(monkeypatch, name):
    assert f"self.{name}(" in inspect.getsource(Node.start_head_processes)
    assert '"_node_ip_address"' in inspect.getsource(ray.init)
    original, during = getattr(Node, name), []
    monkeypatch.setattr(ray, "init", lambda *_, **__: during.append(getattr(Node, name)))
    ray_compat.init_local()
    assert during != [original] == [getattr(Node, name)]
    monkeypatch.delattr(Node, name)
    with pytest.raises(AttributeError):
        ray_compat.init_local()
    assert len(during) == 1


def test_a_worker_node_takes_the_clusters_options():
    inspect.signature(RayParams).bind(**NODE_OPTIONS, gcs_address="", labels={})
    inspect.signature(Node).bind(None, head=False, spawn_reaper=False)


def test_a_broadcast_gives_each_replicas_result_apart():
    assert inspect.iscoroutinefunction(ReplicaResult.get_async)

    async def broadcast():
        return [SimpleNamespace(get_async=name) for name in "ab"]

    response = DeploymentBroadcastResponse(broadcast(), None)
    assert asyncio.run(ray_compat.results_by_replica(response)) == ["a", "b"]


def test_every_asyncio_grpc_server_binds_through_the_wrapper(monkeypatch):
    for name in ("add_insecure_port", "add_secure_port"):
        monkeypatch.setattr(Server, name, getattr(Server, name))  # to have it restored
    ray_compat.wrap_grpc_add_port(lambda add_port: lambda *_: -7)

    async def bind():
        server = grpc.aio.server()
        return server.add_insecure_port("127.0.0.1:0"), server.add_secure_port("127.0.0.1:0", None)

    assert asyncio.run(bind()) == (-7, -7)


@pytest.mark.parametrize("finished", [False, True])
def test_the_end_of_a_proxys_call_cancels_an_unfinished_response(finished):
    ray_compat.cancel_abandoned_streams()
    cancelled = []

    class Response:
        def __await__(self):
            return asyncio.sleep(0).__await__()

        def cancel(self):
            cancelled.append(True)

    async def call():
        generator = ProxyResponseGenerator(Response(), timeout_s=None)
        if finished:
            await anext(generator)

    asyncio.run(call())
    assert cancelled == ([] if finished else [True])


def test_ray_reads_every_variable_that_specray_sets():
    folder = Path(ray.__file__).parent
    files = ["core/src/ray/raylet/raylet", "_private/node.py", "serve/_private/constants.py"]
    contents = b"".join((folder / name).read_bytes() for name in files)
    names = [name for name in local._TUNING if name.startswith("RAY_")]
    assert [name for name in names if name.encode() not in contents] == []
    assert hasattr(constants, proxy.PREPARE_VARIABLE)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (Exception("The current node timed out."), SpecrayError, "node timed out. On a busy"),
        (TimeoutError(), SpecrayError, "^Ray did not start: TimeoutError"),
        (RuntimeError("Traceback:\n  x\nOSError: full\n"), SpecrayError, "start: OSError: full"),
        (ConfigError("no key"), ConfigError, "^no key$"),
    ],
)
def test_a_start_that_fails_or_times_out_gives_a_message(monkeypatch, error, kind, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(ray, "init", fail)
    monkeypatch.setattr(local.psutil.Process, "children", lambda *_, **__: [])  # those of others
    with pytest.raises(kind, match=message), local.local_ray():
        pass


def test_the_tls_files_are_those_of_serves_client(monkeypatch):
    client = ServeControllerClient.__new__(ServeControllerClient)
    client._http_config = HTTPOptions(ssl_keyfile="key", ssl_certfile="cert")
    monkeypatch.setattr(serve_context, "_get_global_client", lambda: client)
    assert ray_compat.http_tls_files() == ("cert", "key")


def test_the_grpc_proxy_takes_the_credentials_and_a_limit_on_requests_alone(monkeypatch):
    for module, name in [
        (grpc_util, "DEFAULT_GRPC_SERVER_OPTIONS"),
        (default_impl, "add_grpc_address"),
    ]:
        monkeypatch.setattr(module, name, getattr(module, name))  # to have it restored
    seen = {}

    def bind(server, address, credentials=None):
        raise InterruptedError(credentials)  # before any port is open

    monkeypatch.setattr(Server, "__init__", lambda _, options, **__: seen.update(options))
    monkeypatch.setattr(Server, "add_secure_port", bind)
    monkeypatch.setattr(Server, "add_insecure_port", bind)
    ray_compat.configure_grpc_proxy(1000, "credentials")
    with pytest.raises(InterruptedError, match="credentials"):
        asyncio.run(grpc_util.start_grpc_server(None, gRPCOptions(), event_loop=None))
    assert seen["grpc.max_receive_message_length"] == 1000
    assert seen["grpc.max_send_message_length"] == 2**31 - 1


def test_a_handle_knows_its_deployments_max_ongoing_requests():
    assert "_router" in inspect.getsource(DeploymentHandle)
    for kind in (router.CurrentLoopRouter, router.SingletonThreadRouter):
        assert "self._asyncio_router = " in inspect.getsource(kind)
    assert "self._metrics_manager.update_deployment_config(" in inspect.getsource(router)
    manager = SimpleNamespace(_shutdown=False, _deployment_config=None)
    inner = SimpleNamespace(_metrics_manager=manager)
    handle = SimpleNamespace(_router=SimpleNamespace(_asyncio_router=inner))
    assert ray_compat.max_ongoing_requests(handle) == 0
    manager.autoscaling_config, manager.metrics_pusher = None, SimpleNamespace(stop_tasks=list)
    config = DeploymentConfig(max_ongoing_requests=7)
    router.RouterMetricsManager.update_deployment_config(manager, config, 1)
    assert ray_compat.max_ongoing_requests(handle) == 7


def make_proxy(kind):
    """With one application, under /llm. Its handle is its name."""
    made = kind.__new__(kind)
    made.proxy_router = ProxyRouter(lambda deployment, _: deployment.app_name)
    made.proxy_router.update_routes({DeploymentID("Gateway", "app"): EndpointInfo("/llm")})
    return made


def test_each_http_request_passes_the_guard(monkeypatch):
    monkeypatch.setattr(HTTPProxy, "__call__", HTTPProxy.__call__)  # to have it restored
    seen = []

    async def guard(handle, path, *_):
        seen.append((handle, path))

    ray_compat.wrap_http_requests(guard)
    for path in ("/root/llm/health", "/root/other"):
        scope = {"type": "http", "path": path, "root_path": "/root"}
        asyncio.run(make_proxy(HTTPProxy)(scope, None, None))
    assert seen == [("app", "/health"), (None, "/other")]


def test_each_grpc_call_passes_the_guard():
    async def guard(handle, method, forward, request, context):
        yield f"{handle} {method} {request}".encode()

    async def call():
        server = grpc_util.gRPCGenericServer(make_proxy(gRPCProxy).service_handler_factory)
        ray_compat.wrap_grpc_calls(server, guard)
        handlers = server._override_method_handler("m", grpc.unary_unary_rpc_method_handler(None))
        context = SimpleNamespace(invocation_metadata=tuple)
        stream = handlers.unary_stream("b", context)
        return await handlers.unary_unary("a", context), [reply async for reply in stream]

    assert asyncio.run(call()) == (b"app m a", [b"app m b"])


def test_the_proxy_parses_our_methods_with_our_functions():
    method = "/specray.v1.Inference/Generate"

    async def parsers():
        server = grpc_util.gRPCGenericServer(make_proxy(gRPCProxy).service_handler_factory)
        ray_compat.replace_grpc_parsers(server, {method: len})
        add_InferenceServicer_to_server(Mock(), server)
        ((handlers,),) = server.generic_rpc_handlers
        return {name: each.request_deserializer for name, each in handlers._method_handlers.items()}

    assert [name for name, parser in asyncio.run(parsers()).items() if parser is len] == [method]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_batch_frees_its_buffers_however_it_ends_and_no_sooner(fails, is_cancelled):
    freed, error = [], OSError("the client has left")

    async def batch(ended):
        await ended
        freed.append(True)

    async def run():
        ended = asyncio.Future()
        outcome = ray_compat.run_to_end(batch(ended))
        if is_cancelled:
            outcome.cancel()
        await asyncio.sleep(0)
        assert not freed  # gRPC's core is still using them
        ended.set_exception(error) if fails else ended.set_result(None)
        await asyncio.sleep(0)
        return outcome

    outcome = asyncio.run(run())
    assert freed
    assert outcome.cancelled() == is_cancelled
    assert is_cancelled or outcome.exception() is (error if fails else None)


def test_every_batch_of_an_abandoned_grpc_stream_runs_to_its_end(monkeypatch):
    batches, run_to_end = [], ray_compat.run_to_end
    monkeypatch.setattr(cygrpc, "execute_batch", cygrpc.execute_batch)  # so that it is put back
    monkeypatch.setattr(ray_compat, "run_to_end", lambda b: batches.append(b) or run_to_end(b))
    ray_compat.free_failed_batches.__wrapped__()
    failures = []

    async def abandon():
        handled = asyncio.Event()

        async def reply(request, context):
            await context.write(request)
            try:
                await asyncio.Future()
            except asyncio.CancelledError:  # Serve's replicas also write after it
                failures.extend(
                    await asyncio.gather(context.write(b"late"), return_exceptions=True)
                )
                handled.set()
                raise

        server, methods = grpc.aio.server(), {"m": grpc.unary_stream_rpc_method_handler(reply)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("s", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.unary_stream("/s/m")(b"hello")
            assert await call.read() == b"hello"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call.read(), 0.05)
            await asyncio.wait_for(handled.wait(), 30)
        await server.stop(None)

    asyncio.run(abandon())
    assert [type(failure) for failure in failures] == [cygrpc.ExecuteBatchError]
    assert batches
    assert all(batch.cr_frame is None for batch in batches)
