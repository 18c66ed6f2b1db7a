"""The proxy's guards, between made-up requests and a made-up Gateway."""

import asyncio
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import grpc
import httpx
import pytest
from starlette.responses import Response

from specray.api.dialects.http_errors import anthropic_error, openai_error
from specray.api.limits import MAX_BODY_BYTES, MAX_ITEMS
from specray.api.proto.inference_pb2 import GenerateRequest
from specray.serve import admission, proxy, ray_compat

LIMIT = 20
FULL = f"the queue is full, with {LIMIT} answers under way; try again shortly"


class Gateway:
    """It stands for its handle too. It answers requests only once `answers` is set."""

    deployment_name, app_name = "Gateway", "specray"

    def __init__(self):
        self.answers, self.takes_calls = asyncio.Event(), asyncio.Event()
        self.takes_calls.set()
        self.ready, self.num_forwarded, self.refusals = True, 0, Counter()
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://x")

    def options(self, method_name, stream):
        async def remote(*arguments):
            await self.takes_calls.wait()
            if method_name == "count_refusals":
                self.refusals[arguments[0]] += arguments[1]
            return self.ready

        return SimpleNamespace(remote=remote)

    async def app(self, scope, receive, send):
        async def forward(scope, receive, send):
            if scope["method"] == "POST":
                await self.generate()
            await Response()(scope, receive, send)

        await proxy.guard_http(self, scope["path"], forward, scope, receive, send)

    async def generate(self):
        self.num_forwarded += 1
        await self.answers.wait()

    async def grpc(self, method="Generate", **fields):
        async def forward():
            if method != "Status":
                await self.generate()
            yield b""

        codes = [grpc.StatusCode.OK]
        context = SimpleNamespace(set_code=codes.append, set_details=lambda _: None)
        content = GenerateRequest(**fields).SerializeToString()
        request = proxy.find_parser("/specray.v1.Inference/Generate")(content)
        name = f"/specray.v1.Inference/{method}"
        async for _ in proxy.guard_grpc(self, name, forward, request, context):
            pass
        return codes[-1].name

    async def fill(self, count=LIMIT):
        calls = [asyncio.create_task(self.grpc()) for _ in range(count)]
        await settle()
        return calls


async def settle():
    for _ in range(500):
        await asyncio.sleep(0)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(proxy, "_admissions", {})
    monkeypatch.setattr(admission, "_REPORT_PERIOD_S", 0)
    limit = admission.SPARE_REQUESTS + LIMIT
    monkeypatch.setattr(ray_compat, "max_ongoing_requests", lambda _: limit)
    return lambda scenario: asyncio.run(asyncio.wait_for(scenario(Gateway()), 60))


def test_the_excess_of_a_burst_is_refused_and_counted_while_the_gateway_is_stuck(run):
    async def scenario(gateway):
        gateway.takes_calls.clear()
        calls = await gateway.fill(100)
        assert [call.result() for call in calls if call.done()] == ["RESOURCE_EXHAUSTED"] * 80
        assert gateway.num_forwarded == admission.WINDOW
        gateway.takes_calls.set()
        await settle()
        assert (gateway.num_forwarded, gateway.refusals) == (LIMIT, {"queue_full": 80})
        gateway.answers.set()
        assert await asyncio.gather(*calls[:LIMIT], gateway.grpc()) == ["OK"] * (LIMIT + 1)

    run(scenario)


def test_a_refusal_has_the_body_of_its_dialect(run):
    async def scenario(gateway):
        await gateway.fill()
        for path, body in [
            ("/v1/completions", openai_error(FULL, 429, "queue_full", None)),
            ("/v1/messages", anthropic_error(FULL, 429)),
        ]:
            reply = await gateway.http.post(path)
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            assert reply.json() == body

    run(scenario)


def test_a_full_queue_leaves_room_for_tokenizing(run):
    async def scenario(gateway):
        await gateway.fill()
        calls = gateway.grpc("Detokenize"), gateway.http.post("/v1/messages/count_tokens")
        waiting = asyncio.gather(*calls)
        await settle()
        gateway.answers.set()
        code, reply = await waiting
        assert (code, reply.status_code) == ("OK", 200)

    run(scenario)


def test_a_full_queue_refuses_no_call_without_a_prompt(run):
    async def scenario(gateway):
        await gateway.fill()
        for path in ("/health", "/metrics", "/status", "/", "/version", "/v1/models"):
            assert (await gateway.http.get(path)).status_code == 200
        assert await gateway.grpc("Status") == "OK"

    run(scenario)


def test_cancelled_requests_give_up_their_places(run):
    async def scenario(gateway):
        gateway.takes_calls.clear()  # so that some are forwarded, and some wait for their turn
        for call in await gateway.fill():
            call.cancel()
        gateway.takes_calls.set()
        await settle()
        calls = await gateway.fill()
        gateway.answers.set()
        assert await asyncio.gather(*calls) == ["OK"] * LIMIT

    run(scenario)


def test_a_stream_that_has_begun_is_left_for_the_gateway_to_count(run):
    async def scenario(gateway):
        guard = admission.Admission(None)
        async with guard.admit(1) as note_reply:
            note_reply()
            async with guard.admit(1):
                with pytest.raises(admission.OverloadedError):
                    await guard.admit(1).__aenter__()

    run(scenario)


def test_health_gives_a_slow_gateways_last_answer_and_fails_for_a_silent_one(run, monkeypatch):
    async def scenario(gateway):
        async def health():
            reply = await gateway.http.get("/health")
            return reply.status_code, reply.json()

        gateway.ready = False
        assert await health() == (503, {"ready": False})
        gateway.ready = True
        assert await health() == (200, {"ready": True})
        gateway.takes_calls.clear()
        assert await health() == (200, {"ready": True})
        gateway.takes_calls.set()
        await settle()
        gateway.takes_calls.clear()
        monkeypatch.setattr(admission, "_GATEWAY_WAIT_S", 0)
        assert await health() == (503, {"ready": False})

    run(scenario)


def test_an_oversized_message_is_not_forwarded(run):
    async def scenario(gateway):
        assert await gateway.grpc(prompt="a" * MAX_BODY_BYTES) == "INVALID_ARGUMENT"
        assert await gateway.grpc(messages=[{}] * (MAX_ITEMS + 1)) == "INVALID_ARGUMENT"
        await settle()
        assert gateway.num_forwarded == 0
        assert gateway.refusals == {"request_too_large": 1, "invalid_request": 1}

    run(scenario)


@pytest.mark.parametrize(("deployment", "num_kept"), [("Gateway", 17), ("Another", 160)])
def test_a_body_is_cut_off_just_beyond_the_limit_but_not_another_applications(
    run, deployment, num_kept
):
    part = {"type": "http.request", "body": bytes(1 << 20), "more_body": True}
    messages, kept = iter([part] * 160 + [{"type": "http.disconnect"}]), []

    async def receive():
        return next(messages)

    async def forward(scope, receive, send):
        while (message := await receive()) is part:
            kept.append(message)

    async def scenario(gateway):
        gateway.deployment_name = deployment
        scope = {"method": "POST", "headers": []}
        await proxy.guard_http(gateway, "/v1/completions", forward, scope, receive, None)

    run(scenario)
    assert len(kept) == num_kept


def test_the_proxy_loads_no_torch():
    program = "import sys, specray.serve.proxy; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
