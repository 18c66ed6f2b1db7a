"""Each private name that specray uses is still there, and still means what it did."""

import asyncio
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import ray
from grpc.aio._server import Server
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.serve._private.common import DeploymentID
from ray.serve._private.proxy import ProxyActor
from ray.serve._private.proxy_response_generator import ProxyResponseGenerator
from ray.serve._private.replica_result import ReplicaResult
from ray.serve.handle import DeploymentBroadcastResponse

from cluster.local import NODE_OPTIONS
from specray.serve import ray_compat

ROOT = Path(__file__).parents[2]


def test_this_is_the_ray_that_was_checked():
    assert ray.__version__.startswith(f"{ray_compat.CHECKED_RAY_VERSION}.")


def test_no_other_file_uses_a_private_name_or_a_mock():
    private = r"\b(ray|grpc)(\.\w+)*\._|ray\.scripts|__internal_head__|__RAY_|unittest"
    private += r"|_fetch_replica_results|\b_node_ip_address"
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
    replica, proxy = ray_compat.SERVE_ACTOR_CLASSES
    assert ProxyActor.__ray_metadata__.class_name == proxy
    assert DeploymentID("Router", "app").to_replica_actor_class_name().startswith(replica)


def test_the_api_server_is_off_while_a_local_ray_starts(monkeypatch):
    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    assert '"_node_ip_address"' in inspect.getsource(ray.init)
    original, during = Node.start_api_server, []
    monkeypatch.setattr(ray, "init", lambda *_, **__: during.append(Node.start_api_server))
    ray_compat.init_local()
    assert during != [original] == [Node.start_api_server]
    monkeypatch.delattr(Node, "start_api_server")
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
