"""The key, the limits, and clients that leave. Only Serve's proxy can show the last."""

import contextlib
import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from specray import Client, SamplingParams
from specray.api.proto.inference_pb2 import GenerateRequest
from specray.api.proto.inference_pb2_grpc import InferenceStub
from specray.errors import InvalidRequestError, OverloadedError, UnauthenticatedError
from tests.support.in_process import InProcessServer
from tests.support.marks import on_both_servers
from tests.support.server import KEY, wait_for

SHORT = SamplingParams(max_tokens=2)
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
NUM_LONG = 30_000  # tokens; many seconds of work, as a prompt or as an answer
MAX_NUM_SEQS, MAX_QUEUED = 32, 18  # of the server on Ray


@pytest.fixture(scope="module")
def in_process_server(tiny):
    with InProcessServer(model=tiny, api_key=KEY) as running:
        yield running


@contextlib.contextmanager
def connection(server, protocol, streams, prompt="a", n=1):
    """A long request, whose client reads nothing and vanishes at the end of the block."""
    sampling = {"ignore_eos": True, "max_tokens": NUM_LONG, "logprobs": 20, "n": n}
    if protocol == "http":
        body = json.dumps({"prompt": prompt, "stream": streams, **sampling})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as peer:
            peer.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            yield
        return
    with grpc.insecure_channel(server.grpc_address, SMALL_WINDOW) as channel:
        stub = InferenceStub(channel)
        method = stub.GenerateStream if streams else stub.Generate.future
        call = method(GenerateRequest(prompt=prompt, sampling=sampling), metadata=server.metadata)
        yield
        call.cancel()


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
@pytest.mark.ray
def test_a_client_that_vanishes_leaves_nothing_in_target_or_draft(server, phase, protocol, streams):
    before = server.metrics()
    with contextlib.ExitStack() as others:
        if phase == "queued":
            others.enter_context(connection(server, "grpc", False, n=MAX_NUM_SEQS))
            wait_for(lambda: server.held()[0] == MAX_NUM_SEQS, 30, "a full batch")
        prompt = f"{protocol}{streams}" + "p" * NUM_LONG if phase == "prefill" else "a"
        with connection(server, protocol, streams, prompt):
            wait_for(lambda: server.held()[1 if phase == "queued" else 3], 30, phase)
            if phase == "decode":
                wait_for(lambda: (server.metrics() - before)["generation_tokens_total"], 30, phase)
        if phase == "queued":
            wait_for(lambda: server.held()[:2] == (MAX_NUM_SEQS, 0), 30, "an empty queue")
    wait_for(lambda: not any(server.held()), 30, "nothing held")
    generated = (server.metrics() - before)["generation_tokens_total"]
    assert generated < (1 if phase == "prefill" else NUM_LONG)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.ray
def test_a_client_that_has_stopped_reading_holds_up_nothing_and_can_still_vanish(server, protocol):
    def generated():
        return (server.metrics() - before)["generation_tokens_total"]

    before = server.metrics()
    with connection(server, protocol, True, n=4):
        wait_for(lambda: generated() > 600, 60, "more than its window holds")
    wait_for(lambda: not any(server.held()), 30, "nothing held")
    assert generated() < NUM_LONG


@pytest.mark.ray
def test_a_deadline_reaches_the_engine(server):
    before = server.metrics()
    with (
        Client(server.grpc_address, api_key=KEY) as client,
        pytest.raises(Exception, match="DEADLINE"),
    ):
        client.generate("a", SamplingParams(ignore_eos=True, max_tokens=NUM_LONG), timeout=0.5)
    wait_for(lambda: not any(server.held()), 30, "nothing held")
    assert (server.metrics() - before)["generation_tokens_total"] < NUM_LONG


@pytest.mark.ray
def test_a_full_queue_refuses_at_once_and_recovers(server):
    rank = server.workers("target")[0]
    with Client(server.grpc_address, api_key=KEY) as client:
        with (
            connection(server, "http", True, n=MAX_NUM_SEQS),
            connection(server, "grpc", False, n=MAX_QUEUED),
        ):
            wait_for(lambda: server.held()[:2] == (MAX_NUM_SEQS, MAX_QUEUED), 30, "a full queue")
            with server.paused(rank["pid"]):
                response = server.http.post("/v1/completions", json={"prompt": "a"})
                with pytest.raises(OverloadedError, match="RESOURCE_EXHAUSTED: the queue is full"):
                    client.generate("a", SHORT)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        wait_for(server.is_idle, 30, "an empty queue")
        assert client.generate("a", SHORT)


@pytest.mark.parametrize("authorization", [None, "Bearer wrong", f"Basic {KEY}", KEY])
@on_both_servers
def test_without_the_key_only_health_and_metrics_answer(server, authorization):
    headers = {"authorization": authorization} if authorization else {}
    routes = ["GET status", "GET v1/models", "POST v1/completions", "POST v1/chat/completions"]
    for method, route in map(str.split, [*routes, "POST tokenize", "POST detokenize"]):
        response = httpx.request(method, f"{server.url}/{route}", headers=headers, verify=False)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert all(
        httpx.get(f"{server.url}/{route}", verify=False).is_success
        for route in ("health", "metrics")
    )


@pytest.mark.parametrize("key", [None, "wrong"])
@on_both_servers
def test_without_the_key_only_grpcs_health_answers(server, key):
    with Client(server.grpc_address, api_key=key) as client:
        calls = [client.generate, lambda text: list(client.stream(text)), client.tokenize]
        for call in [*calls, lambda _: client.detokenize([1]), lambda _: client.status()]:
            with pytest.raises(UnauthenticatedError):
                call("a")
        assert HealthStub(client._channel).Check(HealthCheckRequest()).status


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (lambda: json.dumps({"prompt": "a" * (17 << 20)}), 413, "16 MiB"),
        (lambda: iter([b" " * (1 << 20)] * 17), 413, "16 MiB"),
        (lambda: '{"prompt": ' + "[" * 70 + "]" * 70 + "}", 400, "64 levels"),
        (lambda: "[" * 100_000, 400, "64 levels"),
        (lambda: json.dumps({"prompt": "a" * 300_000}), 400, "300000 characters"),
        (lambda: json.dumps({"prompt": "a", "n": 129}), 400, "128"),
        (lambda: json.dumps({"prompt": ["a"] * 9, "n": 128}), 400, "above 1024"),
        (lambda: json.dumps({"prompt": "a", "stop": ["x"] * 65}), 400, "stop"),
    ],
)
@on_both_servers
def test_past_a_limit_is_a_refusal(server, body, status, named):
    response = server.http.post("/v1/completions", content=body())
    assert response.status_code == status
    assert named in response.json()["error"]["message"]


@pytest.mark.ray
def test_neither_the_key_nor_a_prompt_is_in_any_log(server):
    private = "a-private-remark"
    with Client(server.grpc_address, api_key=KEY) as client:
        client.generate(private, SHORT)
        with pytest.raises(InvalidRequestError, match=private):
            client.generate(private, structured_outputs={"regex": f"({private}"})
    server.http.post("/v1/completions", json={"prompt": [private, 1]})
    time.sleep(1)  # for Ray to flush its logs
    (raylet,) = (child for child in server.process.children() if child.name() == "raylet")
    folder = next(each for each in raylet.cmdline() if each.startswith("--log_dir=")).split("=")[1]
    logs = [server.log, *(path for path in Path(folder).rglob("*") if path.is_file())]
    assert len(logs) > 10
    assert [
        log for log in logs for text in (KEY, private) if text.encode() in log.read_bytes()
    ] == []


@pytest.mark.ray
def test_messages_of_more_than_4_mib_pass_between_the_servers_processes(server, client):
    body = {"prompt": "a", "n": 32, "max_tokens": 400, "logprobs": 20, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.json()["usage"]["completion_tokens"] == 32 * 400
    assert len(reply.content) > 4 << 20
    assert client.generate("a", SHORT, prediction="a" * (5 << 20))


@pytest.mark.parametrize(("mebibytes", "named"), [(17, "16 MiB"), (40, "larger than max")])
@pytest.mark.ray
def test_an_oversized_grpc_message_is_an_invalid_request(client, mebibytes, named):
    with pytest.raises(InvalidRequestError, match=named):
        client.generate("a" * (mebibytes << 20))


@pytest.mark.ray
def test_the_excess_of_a_burst_is_refused_without_the_gateway(server):
    def ask():
        return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})

    gateway = server.gateway()
    limit, excess, before = MAX_NUM_SEQS + MAX_QUEUED, 10, server.metrics(code="queue_full")
    assert server.http.get("/health").is_success
    with ThreadPoolExecutor(limit + excess) as pool:
        with server.paused(gateway.pid):
            calls = [pool.submit(ask) for _ in range(limit + excess)]
            wait_for(lambda: sum(call.done() for call in calls) == excess, 30, "the refusals")
            assert "ready" in server.http.get("/health").json()
            with Client(server.grpc_address, api_key=KEY) as client:
                with pytest.raises(OverloadedError, match="RESOURCE_EXHAUSTED: the queue is full"):
                    client.generate("a", SHORT)
                with pytest.raises(OverloadedError):
                    list(client.stream("a", SHORT))
        assert Counter(call.result().status_code for call in calls) == {200: limit, 429: excess}

    def counted():
        return (server.metrics(code="queue_full") - before)["request_errors_total"]

    wait_for(lambda: counted() == excess + 2, 30, "the count of refusals")
