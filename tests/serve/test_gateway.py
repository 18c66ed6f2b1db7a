import asyncio
from types import SimpleNamespace

import httpx

from specray.config import ServeConfig
from specray.serve.app import resolve_for_serving
from specray.serve.gateway import Gateway, GatewaySettings
from tests.support.in_process import LocalHandle


def replica(limit):
    return SimpleNamespace(max_model_len=lambda: asyncio.sleep(0, limit))


def test_the_reported_context_is_the_least_that_a_replica_holds(tiny, monkeypatch):
    config, handle, clock = ServeConfig(model=tiny), LocalHandle([]), SimpleNamespace(now=1.0)
    monkeypatch.setattr("specray.serve.gateway.monotonic", lambda: clock.now)
    gateway = Gateway(
        resolve_for_serving(config, has_gpu=False), GatewaySettings.of(config), handle
    )
    transport = httpx.ASGITransport(gateway.__serve_build_asgi_app__())

    async def reported(*limits, after_s=60):
        handle.replicas, clock.now = list(map(replica, limits)), clock.now + after_s
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            (model,) = (await http.get("/v1/models")).json()["data"]
            tokenized = (await http.post("/tokenize", json={"prompt": "a"})).json()
        assert model["max_model_len"] == tokenized["max_model_len"]
        return model["max_model_len"]

    assert asyncio.run(reported()) == 512  # the model's, before any replica is up
    assert asyncio.run(reported(400, 96)) == 96
    assert asyncio.run(reported(400, after_s=1)) == 96  # not every request asks the replicas
    assert asyncio.run(reported()) == 96
    assert asyncio.run(reported(400)) == 400
