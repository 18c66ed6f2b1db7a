"""Keeps Serve's gRPC servers off the network. They bind every interface, and have no setting."""

import ipaddress
import os
from collections.abc import Iterable
from typing import Any

import psutil

from specray.errors import ConfigError
from specray.serve.ray_compat import AddPort, wrap_grpc_add_port

PUBLIC_ADDRESS = "SPECRAY_GRPC_ADDRESS"  # where the proxy is to listen
PRIVATE_HOST = "SPECRAY_PRIVATE_HOST"  # where the replicas are to; unset on a real cluster
HOOK = f"{__name__}.install"


def install() -> None:
    """Runs first in each of Ray's worker processes."""
    wrap_grpc_add_port(_redirecting)


def check_listeners(processes: Iterable[psutil.Process], public_ports: set[int]) -> None:
    """Raises if a port is exposed, as it may be under a Ray on which `install` has no effect."""
    for process in processes:
        try:
            name, connections = process.name(), process.net_connections("tcp")
        except psutil.NoSuchProcess:
            continue
        for connection in connections:
            if connection.status != psutil.CONN_LISTEN:
                continue
            host, port = connection.laddr[:2]
            if port not in public_ports and not is_loopback(host):
                raise ConfigError(
                    f"{name} listens on {host} port {port}, beyond this machine. specray cannot "
                    "keep this release of Ray local; install the one in constraints.txt"
                )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _redirecting(add_port: AddPort) -> AddPort:
    def add_redirected_port(server: Any, address: str, *credentials: Any) -> int:
        host, _, port = address.rpartition(":")
        if host in ("[::]", "0.0.0.0"):
            public = os.environ[PUBLIC_ADDRESS]
            private = f"{os.environ.get(PRIVATE_HOST, host)}:{port}"
            address = public if public.endswith(f":{port}") else private
        return add_port(server, address, *credentials)

    return add_redirected_port
