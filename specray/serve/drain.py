"""Lets running requests end before a server, or one node of a cluster, is stopped."""

import contextlib
import logging
import subprocess
import sys
import time

import ray
from ray.util.state import list_actors

from specray.errors import ConfigError, UnavailableError
from specray.serve.control import call_gateways
from specray.serve.ray_compat import CLI_MODULE, HEAD_NODE_RESOURCE, SERVE_ACTOR_CLASSES

_POLL_S = 1.0
_FLUSH_S = 0.5  # for the proxy to write the last messages


def drain_gateways(timeout_s: float) -> None:
    with contextlib.suppress(UnavailableError):  # then there is nothing more to wait for
        call_gateways("drain", timeout_s=timeout_s)
    time.sleep(_FLUSH_S)


def drain_node(ray_address: str, node_id: str | None, timeout_s: float) -> None:
    """On the head, drains the Gateway. On any other node, waits until Serve has left it."""
    try:
        ray.init(ray_address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise ConfigError(f"cannot join the Ray at {ray_address}: {error}") from None
    node_id = node_id or ray.get_runtime_context().get_node_id()
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if node_id not in nodes:
        raise ConfigError(f"the cluster has no node {node_id}, only {', '.join(nodes)}")
    if HEAD_NODE_RESOURCE in nodes[node_id]:
        drain_gateways(timeout_s)
        return
    deadline = time.monotonic() + timeout_s
    flags = {
        "--address": ray.get_runtime_context().gcs_address,
        "--node-id": node_id,
        "--reason": "DRAIN_NODE_REASON_PREEMPTION",
        "--reason-message": "specray drain",
        "--deadline-remaining-seconds": int(timeout_s),
    }
    command = [sys.executable, "-m", CLI_MODULE, "drain-node"]
    subprocess.run([*command, *(f"{flag}={value}" for flag, value in flags.items())], check=True)
    while _serves(node_id) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _serves(node_id: str) -> bool:
    actors = list_actors(filters=[("node_id", "=", node_id), ("state", "=", "ALIVE")])
    return any(actor.class_name.startswith(SERVE_ACTOR_CLASSES) for actor in actors)
