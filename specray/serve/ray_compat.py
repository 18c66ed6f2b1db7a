"""Every use of a private name of Ray or grpcio. tests/serve/test_ray_compat.py checks each.

Imports are inside the functions: Ray reads its environment when it is imported, and local.py, which
sets that environment, imports this module first.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

CHECKED_RAY_VERSION = "2.61"  # pyproject.toml allows no other

HEAD_NODE_RESOURCE = "node:__internal_head__"  # only the head has it
CLI_MODULE = "ray.scripts.scripts"  # the `ray` command, for `python -m`
# Names a function that each worker process runs first, also in jobs that have no runtime_env.
SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
SERVE_ACTOR_CLASSES = ("ServeReplica", "ProxyActor")  # how their class names begin

AddPort = Callable[..., int]


def init_local(**options: Any) -> None:
    """Starts a Ray on loopback, without its API server.

    The API server asks the clouds' metadata addresses where it runs, even with usage stats off.
    Serve works without it. If Ray has renamed the method, this raises before anything starts.
    """
    import ray
    from ray._private.node import Node

    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, **options)
    finally:
        Node.start_api_server = start_api_server  # type: ignore[method-assign]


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
