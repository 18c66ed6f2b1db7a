"""The tests' cluster. Benchmarks use the plain one, whose start-up and recovery times are real."""

import contextlib
import socket
import sys

import psutil

from cluster.local import Node
from tests.support.cluster import Cluster
from tests.support.server import GUARD

_QUICK_RAY = {
    # Ray would take 15 s to notice a dead node. A slow one still has 10 s for each check.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.2",  # a replacement takes several rounds
}


class _NodeWithForks(Node):
    def __init__(self, arguments, log, environment):
        super().__init__(arguments, log, environment)
        self._forks = log.parent / "forks"

    def processes(self):
        processes = super().processes()
        for parent in list(processes):
            for record in self._forks.glob(f"{parent.pid}-*"):
                with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                    fork = psutil.Process(int(record.name.partition("-")[2]))
                    if fork.ppid() == int((self._forks / "pid").read_text()):  # pids are reused
                        processes.append(fork)
        return processes


class QuickCluster(Cluster):
    """Its workers come from guard/fork_server.py."""

    node_class = _NodeWithForks

    def __enter__(self):
        folder = self.folder / "forks"
        folder.mkdir()
        self.environment |= _QUICK_RAY | {"FORK_SERVER": str(folder)}
        with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as listener:
            command = [sys.executable, GUARD / "fork_server.py", str(listener.fileno())]
            server = psutil.Popen(command, env=self.environment, pass_fds=[listener.fileno()])
        (folder / "pid").write_text(str(server.pid))
        self._stack.callback(_kill_with_children, server)
        return super().__enter__()


def _kill_with_children(server):
    for process in [*server.children(recursive=True), server]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    server.wait()
