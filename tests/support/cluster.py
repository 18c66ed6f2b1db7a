"""A cluster of several nodes, and `serve deploy` on it, as a user runs them."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

from cluster.local import LocalCluster, free_ports
from tests.support.server import GUARD, Service, wait_for

CPU_CONFIG = Path(__file__).parents[2] / "deployments/cpu.yaml"


class Cluster(LocalCluster, Service):
    """Every Python process in it is kept from the network."""

    def __init__(self, num_workers, cpus):
        super().__init__(num_workers, cpus)
        self.deployed = None  # the arguments of the last `deploy`
        self.labelled = []  # nodes
        self.outbound = self.folder / "outbound"
        self.outbound.touch()
        self.environment |= {"PYTHONPATH": str(GUARD), "OUTBOUND_LOG": str(self.outbound)}
        self.environment.pop("SPECRAY_API_KEY", None)
        self.ports = free_ports(2)
        self.url, self.grpc_address = (
            f"http://127.0.0.1:{self.ports[0]}",
            f"127.0.0.1:{self.ports[1]}",
        )

    def add_worker(self, cpus, labels=None, gpus=None):
        node = super().add_worker(cpus, labels, gpus)
        self.labelled += [node] if labels else []
        return node

    def reset_nodes(self):
        """Back to the workers that it started with, or their like."""
        num_workers, cpus = self._sizes
        alive = [node for node in self.nodes[1:] if node.processes()]
        kept = [node for node in alive if node not in self.labelled][:num_workers]
        for node in alive:
            if node not in kept:
                node.kill()
        for _ in range(num_workers - len(kept)):
            self.add_worker(cpus)

        def settled():
            return (
                sum(node["state"] == "ALIVE" for node in self.listing("nodes")) == 1 + num_workers
            )

        wait_for(settled, 120, "Ray to see these nodes", pause=0.3)

    def run(self, program, *arguments):
        command = [Path(sys.executable).with_name(program), *map(str, arguments)]
        result = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=240
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def deploy(self, router=None, user_config=None, **args):
        """The shipped CPU config, with other `args`, and Serve's own options for the Router."""
        config = yaml.safe_load(CPU_CONFIG.read_text())
        config["proxy_location"] = "HeadOnly"  # the nodes share their ports
        config["http_options"] |= {"host": "127.0.0.1", "port": self.ports[0]}
        config["grpc_options"]["port"] = self.ports[1]
        (application,) = config["applications"]
        application["args"] |= {"kv_cache_tokens": None, "max_replicas": None} | args
        application["deployments"] = [{"name": "Router", **router}] if router else []
        if user_config:
            application["deployments"].append({"name": "Gateway", "user_config": user_config})
        (self.folder / "serve.yaml").write_text(yaml.safe_dump(config))
        self.run("serve", "deploy", self.folder / "serve.yaml")
        self.deployed = router, args

    def delete(self):
        config = self._serve()
        body = {"applications": [], "proxy_location": config["proxy_location"]}
        body |= {"http_options": {"host": "127.0.0.1", "port": self.ports[0]}}
        body |= {"grpc_options": config["grpc_options"]}
        self.api("PUT", "/api/serve/applications/", json=body)
        wait_for(lambda: not self._serve()["applications"], 120, "the deletion", pause=0.3)
        self.deployed = None

    def api(self, method, path, **options):
        address, token = (self.environment[f"RAY_{n}"] for n in ("DASHBOARD_ADDRESS", "AUTH_TOKEN"))
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.request(
            method, address + path, headers=headers, timeout=60, verify=False, **options
        ).raise_for_status()

    def listing(self, kind):
        return self.api("GET", f"/api/v0/{kind}?limit=1000").json()["data"]["result"]["result"]

    def application(self):
        return self._serve()["applications"]["specray"]

    def wait_until(self, state="RUNNING"):
        def settled():
            application = self.application()
            return application["status"] in ("RUNNING", "DEPLOY_FAILED") and application

        application = wait_for(settled, 240, "the deployment", pause=0.5)
        parts = [application, *application["deployments"].values()]
        assert application["status"] == state, "\n".join(part["message"] for part in parts)
        return application

    def wait_for_workers(self, count):
        """That many Routers, ranks and drafters, all of them ready."""

        def ready():
            with contextlib.suppress(httpx.TransportError, json.JSONDecodeError):
                workers = self.status()["workers"]
                return [w["state"] for w in workers] == ["ready"] * count and workers

        return wait_for(ready, 240, f"{count} workers", pause=0.3)

    def node_of(self, pid):
        return next(node for node in self.nodes if pid in [p.pid for p in node.processes()])

    def _serve(self):
        return self.api("GET", "/api/serve/applications/").json()
