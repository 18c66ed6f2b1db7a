"""`specray serve` as a user starts it."""

import contextlib
import os
import signal
import ssl
import subprocess
import sys
import time
from collections import Counter
from functools import cached_property
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from cluster.local import free_ports

GUARD = Path(__file__).parent / "guard"
KEY = "the-test-servers-key"
LONG_CONTEXT = 32768


def wait_for(condition, seconds, what, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
    return result


class Service:
    """What any running server shows of itself."""

    url, key = "", None
    ca_file = None  # signed the certificate of a server that has TLS

    @property
    def metadata(self):
        """For a gRPC stub."""
        return [("authorization", f"Bearer {self.key}")] if self.key else []

    @cached_property
    def http(self):
        """Sends the key. It keeps no connection open, since a server may close an idle one."""
        limits = httpx.Limits(max_keepalive_connections=0)
        options = {"headers": self.metadata, "timeout": 120, "limits": limits}
        # Without TLS, loading the certificates would take longer than most requests.
        verify = ssl.create_default_context(cafile=self.ca_file) if self.ca_file else False
        return httpx.Client(base_url=self.url, verify=verify, **options)

    @contextlib.contextmanager
    def paused(self, pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def status(self):
        return self.http.get("/status").json()

    def held(self):
        """The only replica's running and waiting requests, KV tokens, and drafter's requests."""
        (replica,) = self.status()["replicas"]
        names = ("running", "waiting", "kv_cache_tokens_used", "draft_requests")
        return tuple(replica[name] for name in names)

    def is_idle(self):
        return not any(self.held()) and not self.status()["requests"]

    def samples(self):
        page = self.http.get("/metrics").text
        return [
            sample for family in text_string_to_metric_families(page) for sample in family.samples
        ]

    def metrics(self, **labels):
        """By name, summed over the samples that have these labels."""
        totals = Counter()
        for sample in self.samples():
            if labels.items() <= sample.labels.items():
                totals[sample.name.removeprefix("specray:")] += sample.value
        return totals

    def workers(self, role):
        return [worker for worker in self.status()["workers"] if worker["role"] == role]


class Server(Service):
    """Every Python process under it is kept from the network, and has an empty home."""

    def __init__(
        self,
        folder,
        *arguments,
        command=(sys.executable, "-m", "specray"),
        path=(),
        key=None,
        ca_file=None,
    ):
        self.key, self.ca_file = key, ca_file
        port, grpc_port = free_ports(2)
        self.url = f"{'https' if ca_file else 'http'}://127.0.0.1:{port}"
        self.grpc_address = f"127.0.0.1:{grpc_port}"
        self.log, self.outbound, self.home = folder / "log", folder / "outbound", folder / "home"
        self.home.mkdir()
        self.outbound.touch()
        environment = os.environ | {
            "HOME": str(self.home),
            "PYTHONPATH": os.pathsep.join(map(str, [GUARD, *path])),
            "OUTBOUND_LOG": str(self.outbound),
        }
        environment.pop("SPECRAY_API_KEY", None)
        ports = ["--port", port, "--grpc-port", grpc_port]
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [*command, "serve", *map(str, [*arguments, *ports])],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd=folder,
            )

    def __enter__(self):
        try:
            wait_for(lambda: "Ready" in self.log.read_text() or self.ended(), 300, "the server")
            assert not self.ended(), self.log.read_text()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def ended(self):
        return self.process.poll() is not None

    def gateway(self):
        """Its process. /status lists only the replicas'."""
        found = []
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "Gateway" in "".join(child.cmdline()[:1]):
                    found.append(child)
        (gateway,) = found
        return gateway

    def stop(self, number=signal.SIGTERM):
        """Returns the processes that it left behind."""
        if self.ended():
            return []
        children = self.process.children(recursive=True)
        self.process.send_signal(number)
        try:
            self.process.wait(90)
        except psutil.TimeoutExpired:
            for process in [self.process, *children]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
        return [child for child in children if is_alive(child)]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
