import json
import logging
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import grpc
import httpx
import pytest

from specray import SamplingParams
from specray.api.proto.inference_pb2 import GenerateRequest
from specray.api.proto.inference_pb2_grpc import InferenceStub
from specray.serve.logs import LineFormatter
from tests.support.in_process import InProcessServer
from tests.support.marks import on_both_servers
from tests.support.server import KEY, wait_for

SECRET = "a secret prompt"
BODY = {"prompt": SECRET, "max_tokens": 30, "ignore_eos": True, "seed": 0}


@pytest.fixture(scope="module")
def in_process_server(tiny, tiny_draft):
    settings = {"num_speculative_tokens": 3, "max_num_seqs": 1, "api_key": KEY}
    settings |= {"served_model_name": ["tiny", "alias"], "allowed_origins": ["https://app.example"]}
    with InProcessServer(model=tiny, speculative_model=tiny_draft, **settings) as running:
        yield running


@pytest.fixture
def find_line(caplog):
    """Waits for a request's line, and gives its fields."""
    caplog.set_level(logging.INFO, "specray")

    def find(request_id):
        def lines():
            every = (json.loads(LineFormatter("", "json").format(r)) for r in caplog.records)
            return [x for x in every if x.get("id") == request_id and x["message"] == "request"]

        (line,) = wait_for(lines, 30, "the request's line")
        return line

    yield find
    own = [record for record in caplog.get_records("call") if record.name.startswith("specray")]
    text = "".join(map(LineFormatter("", "text").format, own))
    assert SECRET not in text
    assert KEY not in text


def post(server, request_id, path="/v1/completions", **changes):
    return server.http.post(path, json=BODY | changes, headers={"X-Request-Id": request_id})


def test_the_line_says_what_the_reply_says(server, find_line):
    before = server.metrics()
    reply = post(server, "one", model="alias", n=2).json()
    line, stats = find_line("one"), reply["speculation"]
    assert (line["route"], line["model"]) == ("POST /v1/completions", "alias")
    assert (line["outcome"], line["completion_tokens"]) == ("length", 60)
    assert line["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert line["acceptance"] == round(stats["accepted_tokens"] / stats["drafted_tokens"], 4)
    assert 0 <= line["queue_s"] < line["first_token_s"] < line["total_s"]
    change = server.metrics() - before
    assert change["e2e_request_latency_seconds_count"] == 1
    assert change["e2e_request_latency_seconds_sum"] == pytest.approx(line["total_s"], abs=1e-4)
    assert change["request_queue_time_seconds_sum"] == pytest.approx(line["queue_s"], abs=1e-4)


def test_time_behind_another_request_is_queue_time(server, find_line):
    with ThreadPoolExecutor() as pool:
        pool.submit(post, server, "long", n=8, max_tokens=400)
        wait_for(lambda: server.held()[0], 30, "the first request")
        post(server, "short", max_tokens=1)
    long, short = find_line("long"), find_line("short")
    assert long["first_token_s"] < long["total_s"] / 2  # though it was not streamed
    assert short["queue_s"] > short["total_s"] / 2


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"temperature": SECRET}, "invalid_request"),
        ({"model": SECRET}, "model_not_found"),
        ({"path": f"/v1/{SECRET}"}, "invalid_request"),
        ({"path": "/v1/messages"}, "invalid_request"),
    ],
)
def test_a_refusal_is_logged_and_counted_by_its_code(server, find_line, changes, code):
    before = server.metrics(code=code)
    post(server, "bad", **changes)
    assert find_line("bad")["outcome"] == code
    assert (server.metrics(code=code) - before)["request_errors_total"] == 1


def test_an_error_within_a_stream_is_logged(server, find_line):
    shape = {"structured_outputs": {"regex": "[a-z]{9}((cd){90}){90}"}, "ignore_eos": False}
    reply = post(server, "late", stream=True, speculation={"enabled": False}, **shape)
    assert "invalid_request" in reply.text
    assert find_line("late")["outcome"] == "invalid_request"


def test_a_client_that_leaves_is_no_error(server, find_line):
    before, body = server.metrics(), BODY | {"stream": True, "n": 8, "max_tokens": 400}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        request_id = reply.headers["x-request-id"]
    assert find_line(request_id)["outcome"] == "cancelled"
    assert not (server.metrics() - before)["request_errors_total"]


def test_a_crash_is_a_500_whose_frames_are_logged_without_its_message(
    server, find_line, caplog, monkeypatch
):
    def crash(query, profile):
        raise KeyError(query.prompts[0][0])

    monkeypatch.setattr(server.gateway.frontend, "start", crash)
    reply = post(server, "crash")
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "internal_error")
    assert find_line("crash")["outcome"] == "internal_error"
    (failure,) = [record for record in caplog.records if "KeyError" in record.getMessage()]
    assert "in crash" in LineFormatter("", "text").format(failure)


def test_an_id_cannot_forge_a_field(server, find_line, caplog):
    post(server, forged := 'x" outcome=stop \t[2J')
    find_line(forged)
    record = next(each for each in caplog.records if each.getMessage() == "request")
    assert r'id="x\" outcome=stop \t[2J" ' in LineFormatter("", "text").format(record)


@on_both_servers
@pytest.mark.parametrize("given", [[], [("x-request-id", "mine")]])
def test_both_protocols_return_the_id(server, given):
    reply = server.http.post("/v1/completions", json=BODY, headers=given)
    ids = reply.headers.get_list("x-request-id")
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = InferenceStub(channel)
        request = GenerateRequest(prompt="hi", sampling={"max_tokens": 2})
        _, whole = stub.Generate.with_call(request, metadata=server.metadata + given)
        streamed = stub.GenerateStream(request, metadata=server.metadata + given)
        list(streamed)
        ids += [dict(call.trailing_metadata())["x-request-id"] for call in (whole, streamed)]
    assert ids == ["mine"] * 3 if given else len(set(ids)) == len(ids) == 3


@pytest.mark.ray
def test_the_command_prints_each_line_as_it_is(server):
    for _ in range(3):
        post(server, "printed")

    def lines():
        found = [line for line in server.log.read_text().splitlines() if "id=printed" in line]
        return len(found) == 3 and found

    assert {line.split()[1] for line in wait_for(lines, 30, "three lines")} == {"INFO"}
    assert SECRET not in server.log.read_text()


def test_only_the_allowed_origins_may_call(server):
    def allowed(origin):
        asks = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asks["Access-Control-Request-Headers"] = "authorization"
        preflight = httpx.options(f"{server.url}/v1/completions", headers=asks)
        refusal = httpx.post(f"{server.url}/v1/completions", headers={"Origin": origin})
        return [each.headers.get("access-control-allow-origin") for each in (preflight, refusal)]

    assert allowed("https://app.example") == ["https://app.example"] * 2
    assert allowed("https://other.example") == [None, None]


def test_the_version_needs_no_key(server):
    assert httpx.get(f"{server.url}/version").json() == {"version": version("specray")}


@pytest.mark.ray
def test_clients_that_leave_put_no_traceback_in_the_log(server, client):
    start, endless = len(server.log.read_text()), BODY | {"stream": True, "max_tokens": 9000}
    for _ in range(20):
        next(client.stream("a", SamplingParams(ignore_eos=True)))
        with server.http.stream("POST", "/v1/completions", json=endless):
            pass

    def log():
        text = server.log.read_text()[start:]
        return text.count("outcome=cancelled") >= 40 and text

    assert "never retrieved" not in wait_for(log, 60, "a line for each")
