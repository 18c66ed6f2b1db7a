"""A Ray cluster of several nodes on this machine, on loopback, for trying `serve deploy`.

python -m cluster.local --workers 2
"""

import argparse
import contextlib
import json
import random
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

import psutil
from huggingface_hub.constants import HF_HOME

from specray.serve import loopback, ray_compat
from specray.serve.local import local_environment

_START_TIMEOUT_S = 180
_PORTS = range(20000, 32768)  # above those of Ray's workers
_WORKER = """
import json, signal, sys
from specray.serve.ray_compat import start_worker_node
node = start_worker_node(json.loads(sys.argv[1]))
print("Ray runtime started")
signal.pause()
"""
# The nodes share one address, so none may have a fixed port.
NODE_OPTIONS = {
    "node_ip_address": "127.0.0.1",
    "object_store_memory": 100_000_000,
    "min_worker_port": 0,
    "max_worker_port": 0,
    "dashboard_agent_listen_port": 0,
}
_CLIENT_VARIABLES = (
    "RAY_ADDRESS",
    "RAY_AUTH_MODE",
    "RAY_AUTH_TOKEN",
    "RAY_DASHBOARD_ADDRESS",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
)


def free_ports(count: int) -> list[int]:
    """From a range that the system does not hand out, or Ray might take one before it is used."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


class Node:
    def __init__(self, arguments: list[str], log: Path, environment: dict[str, str]) -> None:
        self._log = log
        with log.open("w") as output:
            self._process = psutil.Popen(
                [sys.executable, *arguments],
                env=environment | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while "Ray runtime started" not in self._log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"a node did not start:\n{self._log.read_text()}")
            time.sleep(0.1)

    def processes(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        return [self._process, *self._process.children(recursive=True)]

    def send(self, number: signal.Signals) -> None:
        """To all of its processes, as if it happened to a machine."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        self.send(signal.SIGSTOP)  # so that none can start another meanwhile
        self.send(signal.SIGKILL)
        self._process.wait()


class LocalCluster:
    """The head has no CPUs to give, like the heads of the other configs."""

    node_class = Node

    def __init__(
        self, num_workers: int, cpus: int, variables: dict[str, str] | None = None
    ) -> None:
        self._sizes = num_workers, cpus
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        # In a home without this file, the head would ask the clouds' metadata addresses.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._port, self._api_port, self._client_port = free_ports(3)
        self.environment = local_environment() | {
            "HOME": str(self.folder),
            "HF_HOME": HF_HOME,
            "RAY_ADDRESS": f"127.0.0.1:{self._port}",
            "RAY_DASHBOARD_ADDRESS": f"http://127.0.0.1:{self._api_port}",
            ray_compat.SETUP_HOOK_VARIABLE: loopback.HOOK,
            loopback.PUBLIC_ADDRESS: "127.0.0.1:0",
            **(variables or {}),
        }
        self.nodes: list[Node] = []

    def __enter__(self) -> Self:
        num_workers, cpus = self._sizes
        options = NODE_OPTIONS | {
            "num_cpus": 0,
            "port": self._port,
            "dashboard_port": self._api_port,
            "ray_client_server_port": self._client_port,
            "temp_dir": self.folder,
        }
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        try:
            self._start(["-m", ray_compat.CLI_MODULE, "start", "--head", "--block", *flags])
            for _ in range(num_workers):
                self.add_worker(cpus)
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def add_worker(
        self, cpus: int, labels: dict[str, str] | None = None, gpus: int | None = None
    ) -> Node:
        options = NODE_OPTIONS | {
            "gcs_address": self.environment["RAY_ADDRESS"],
            "num_cpus": cpus,
            "num_gpus": gpus,  # None has Ray count them
            "labels": labels,
            "include_log_monitor": False,
        }
        return self._start(["-c", _WORKER, json.dumps(options)])

    def _start(self, arguments: list[str]) -> Node:
        node = self.node_class(
            arguments, self.folder / f"node-{len(self.nodes)}.log", self.environment
        )
        self._stack.callback(node.kill)
        self.nodes.append(node)
        node.wait()  # nodes that start together take the same names for their sockets
        return node


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="nodes beside the head")
    parser.add_argument("--cpus", type=int, default=9, help="what each claims to have")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), LocalCluster(options.workers, options.cpus) as ray:
        exports = ray.folder / "client.sh"
        exports.write_text(
            "".join(f"export {n}={shlex.quote(ray.environment[n])}\n" for n in _CLIENT_VARIABLES)
        )
        print(f"Ready. Ctrl-C stops it. In another terminal:\n  . {exports}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
