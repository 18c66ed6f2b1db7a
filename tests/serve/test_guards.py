"""A server with a key and a short queue."""

import contextlib
import json
import socket
import time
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
from tests.support.server import Server, wait_for
from tests.support.tiny import save_model

pytestmark = pytest.mark.ray
KEY = "the-test-servers-key"
AUTHORIZED = {"authorization": f"Bearer {KEY}"}
SHORT = SamplingParams(max_tokens=2)
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
NUM_LONG = 4000  # tokens; seconds of work


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)
    flags = ["--speculative-model", model, "--num-speculative-tokens", 1, "--api-key", KEY]
    flags += ["--max-num-seqs", 1, "--max-queued-requests", 1, "--max-num-batched-tokens", 2]
    with Server(tmp_path_factory.mktemp("guarded"), model, *flags, headers=AUTHORIZED) as server:
        yield server


def held(server):
    (replica,) = server.status()["replicas"]
    names = ("running", "waiting", "kv_cache_tokens_used", "draft_requests")
    return tuple(replica[name] for name in names)


@contextlib.contextmanager
def connection(server, protocol, streams, prompt="a"):
    """A long request, whose client reads nothing and vanishes at the end of the block."""
    sampling = {"ignore_eos": True, "max_tokens": NUM_LONG, "logprobs": 20}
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
        call = method(
            GenerateRequest(prompt=prompt, sampling=sampling), metadata=[*AUTHORIZED.items()]
        )
        yield
        call.cancel()


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_vanishes_leaves_nothing_in_target_or_draft(
    guarded, phase, protocol, streams
):
    before = guarded.metrics()
    with contextlib.ExitStack() as others:
        if phase == "queued":
            others.enter_context(connection(guarded, "grpc", True))
            wait_for(lambda: held(guarded)[0], 30, "the request in front")
        prompt = f"{protocol}{streams}" + "p" * NUM_LONG if phase == "prefill" else "a"
        with connection(guarded, protocol, streams, prompt):
            wait_for(lambda: held(guarded)[1 if phase == "queued" else 3], 30, phase)
            if phase == "decode":
                wait_for(lambda: (guarded.metrics() - before)["generation_tokens_total"], 30, phase)
        if phase == "queued":
            wait_for(lambda: held(guarded)[:2] == (1, 0), 2, "an empty queue")
    wait_for(lambda: not any(held(guarded)), 2, "nothing held")
    generated = (guarded.metrics() - before)["generation_tokens_total"]
    assert generated < (1 if phase == "prefill" else NUM_LONG)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_client_that_has_stopped_reading_holds_up_nothing_and_can_still_vanish(guarded, protocol):
    def generated():
        return (guarded.metrics() - before)["generation_tokens_total"]

    before = guarded.metrics()
    with connection(guarded, protocol, True):
        wait_for(lambda: generated() > 600, 60, "more than its window holds")
    wait_for(lambda: not any(held(guarded)), 30, "nothing held")
    assert generated() < NUM_LONG


def test_a_deadline_reaches_the_engine(guarded):
    before = guarded.metrics()
    with (
        Client(guarded.grpc_address, api_key=KEY) as client,
        pytest.raises(Exception, match="DEADLINE"),
    ):
        client.generate("a", SamplingParams(ignore_eos=True, max_tokens=8000), timeout=0.5)
    wait_for(lambda: not any(held(guarded)), 2, "nothing held")
    assert (guarded.metrics() - before)["generation_tokens_total"] < 8000


def test_a_full_queue_refuses_at_once_and_recovers(guarded):
    url, (rank,) = f"{guarded.url}/v1/completions", guarded.workers("target")
    with Client(guarded.grpc_address, api_key=KEY) as client:
        with connection(guarded, "http", True), connection(guarded, "grpc", False):
            wait_for(lambda: held(guarded)[:2] == (1, 1), 30, "a full queue")
            with guarded.paused(rank["pid"]):
                response = httpx.post(url, json={"prompt": "a"}, headers=AUTHORIZED)
                with pytest.raises(OverloadedError, match="RESOURCE_EXHAUSTED: the queue is full"):
                    client.generate("a", SHORT)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        wait_for(lambda: not any(held(guarded)), 30, "an empty queue")
        assert client.generate("a", SHORT)


@pytest.mark.parametrize("authorization", [None, "Bearer wrong", f"Basic {KEY}", KEY])
def test_without_the_key_only_health_and_metrics_answer(guarded, authorization):
    headers = {"authorization": authorization} if authorization else {}
    routes = ["GET status", "GET v1/models", "POST v1/completions", "POST v1/chat/completions"]
    for method, route in map(str.split, [*routes, "POST tokenize", "POST detokenize"]):
        response = httpx.request(method, f"{guarded.url}/{route}", headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert all(httpx.get(f"{guarded.url}/{route}").is_success for route in ("health", "metrics"))


@pytest.mark.parametrize("key", [None, "wrong"])
def test_without_the_key_only_grpcs_health_answers(guarded, key):
    with Client(guarded.grpc_address, api_key=key) as client:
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
        (lambda: json.dumps({"prompt": "a" * 100_000}), 400, "100000 characters"),
        (lambda: json.dumps({"prompt": "a", "n": 129}), 400, "128"),
        (lambda: json.dumps({"prompt": ["a"] * 9, "n": 128}), 400, "above 1024"),
        (lambda: json.dumps({"prompt": "a", "stop": ["x"] * 65}), 400, "stop"),
    ],
)
def test_past_a_limit_is_a_refusal(guarded, body, status, named):
    response = httpx.post(
        f"{guarded.url}/v1/completions", content=body(), headers=AUTHORIZED, timeout=60
    )
    assert response.status_code == status
    assert named in response.json()["error"]["message"]


def test_neither_the_key_nor_a_prompt_is_in_any_log(guarded):
    private = "a-private-remark"
    with Client(guarded.grpc_address, api_key=KEY) as client:
        client.generate(private, SHORT)
        with pytest.raises(InvalidRequestError, match=private):
            client.generate(private, structured_outputs={"regex": f"({private}"})
    httpx.post(f"{guarded.url}/v1/completions", json={"prompt": [private, 1]}, headers=AUTHORIZED)
    time.sleep(1)
    (raylet,) = (child for child in guarded.process.children() if child.name() == "raylet")
    folder = next(each for each in raylet.cmdline() if each.startswith("--log_dir=")).split("=")[1]
    logs = [guarded.log, *(path for path in Path(folder).rglob("*") if path.is_file())]
    assert len(logs) > 10
    assert [
        log for log in logs for text in (KEY, private) if text.encode() in log.read_bytes()
    ] == []
