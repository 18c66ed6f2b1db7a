import ipaddress
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from specray import SamplingParams, SpeculationParams
from specray.errors import ConfigError, UnavailableError
from specray.serve.loopback import check_listeners
from tests.support.server import GUARD, Server, is_alive, wait_for
from tests.support.tiny import edit_json, save_model

SEEDED = SamplingParams(seed=5, max_tokens=30, ignore_eos=True)


@pytest.mark.ray
def test_every_port_is_on_loopback(server):
    processes = [server.process, *server.process.children(recursive=True)]
    connections = [each for process in processes for each in process.net_connections("inet")]
    addresses = [each.laddr for each in connections if not each.raddr]
    assert int(server.grpc_address.split(":")[1]) in [port for _, port in addresses]
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip, _ in addresses)


@pytest.mark.ray
def test_every_worker_has_the_niceness_of_the_command(server):
    children = server.process.children(recursive=True)
    serves = [c for c in children if any(n in " ".join(c.cmdline()) for n in ("Gateway", "Proxy"))]
    workers = [psutil.Process(worker["pid"]) for worker in server.status()["workers"]]
    assert (len(serves), len(workers)) == (2, 4)
    assert {process.nice() for process in serves + workers} == {server.process.nice()}
    assert "niceness" not in server.log.read_text()


def test_a_port_beyond_loopback_stops_the_start(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)):
        check_listeners([psutil.Process()], set())
        real = psutil.Process().net_connections("tcp")
    exposed = [each._replace(laddr=("::", 7)) for each in real]
    monkeypatch.setattr(psutil.Process, "net_connections", lambda *_: exposed)
    check_listeners([psutil.Process()], {7})
    with pytest.raises(ConfigError, match="listens on :: port 7"):
        check_listeners([psutil.Process()], set())


@pytest.mark.ray
def test_nothing_calls_out_or_writes_into_the_home(server, client):
    client.generate("hi", SEEDED)
    assert server.outbound.read_text() == ""
    assert list(server.home.iterdir()) == []
    commands = [" ".join(child.cmdline()) for child in server.process.children(recursive=True)]
    assert not [command for command in commands if "dashboard.py" in command]


def test_the_guard_would_notice_a_call(tmp_path):
    # Only the audit event is raised; no socket exists.
    program = "import sys; sys.audit('socket.connect', None, ('example.invalid', 80))"
    environment = {"PYTHONPATH": str(GUARD), "OUTBOUND_LOG": str(tmp_path / "log")}
    assert subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True
    ).returncode
    assert "example.invalid" in (tmp_path / "log").read_text()


@pytest.mark.ray
def test_a_killed_drafter_costs_only_speed_and_comes_back(server, client):
    def ask():
        drafts = SpeculationParams(proposers=["draft"])
        return client.generate("hi", SEEDED, drafts, timeout=60)[0]

    before, (drafter,) = ask(), server.workers("draft")
    os.kill(drafter["pid"], signal.SIGKILL)
    assert ask().token_ids == before.token_ids
    wait_for(lambda: ask().speculation == before.speculation, 120, "the same acceptance", pause=0.5)
    assert server.workers("draft")[0]["pid"] != drafter["pid"]


@pytest.mark.ray
def test_a_checkpoint_that_fails_in_a_rank_is_reported_in_one_line(tmp_path):
    folder = save_model(tmp_path / "model")
    edit_json(tmp_path / "model/config.json", num_hidden_layers=3)
    server = Server(tmp_path, folder)
    assert server.process.wait(300) == 1
    log = server.log.read_text()
    assert log.splitlines()[-1].startswith(f"specray: {folder} lacks the tensor model.layers.2")
    assert "Traceback" not in log


@pytest.mark.stops_server
@pytest.mark.ray
def test_sigterm_lets_a_running_request_end_and_refuses_new_ones(server, client, plain):
    long = SamplingParams(seed=5, max_tokens=200, ignore_eos=True)
    children = server.process.children(recursive=True)
    with ThreadPoolExecutor() as pool, server.paused(server.workers("target")[0]["pid"]):
        running = pool.submit(client.generate, "hi", long)
        wait_for(lambda: server.status()["requests"], 30, "the request")
        server.process.terminate()
        wait_for(lambda: not server.status()["ready"], 30, "failing health")
        with pytest.raises(UnavailableError, match="shutting down"):
            client.generate("hi", SEEDED)
    assert running.result()[0].token_ids == plain("hi", long)[0].token_ids
    assert server.process.wait(60) == 0
    assert not any(map(is_alive, children))
