"""`server` is in this process, unless the test is marked `ray`: then it is `specray serve`."""

import contextlib
import json

import openai
import pytest

from specray import LLM, Client
from tests.support.in_process import InProcessServer
from tests.support.server import KEY, LONG_CONTEXT, Server, wait_for
from tests.support.tiny import save_model, save_similar

SETTINGS = {
    "num_speculative_tokens": 4,
    "served_model_name": "tiny",
    "max_num_seqs": 32,
    "profiles": json.dumps({"short": {"num_speculative_tokens": 1, "proposers": "draft"}}),
}


@pytest.fixture(scope="session")
def in_process_server(tiny, tiny_draft):
    with InProcessServer(model=tiny, speculative_model=tiny_draft, **SETTINGS) as running:
        yield running


@pytest.fixture(scope="session")
def get_ray_server(tmp_path_factory):
    """One server for all tests, started again only if a test has stopped it.

    Its model has the weights of `tiny`, with a context so long that a request outlasts any test.
    """
    model = save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=LONG_CONTEXT)
    settings = SETTINGS | {
        "speculative_model": save_similar(tmp_path_factory.mktemp("long_draft"), model),
        "tensor_parallel_size": 2,
        "api_key": KEY,
        "max_queued_requests": 18,
        "max_num_batched_tokens": 32,  # so that a long prompt takes many steps
        "kv_cache_tokens": 4 * LONG_CONTEXT,
        "hang_timeout_s": 120,  # tests pause a rank
    }
    config = tmp_path_factory.mktemp("config") / "config.yaml"  # a test changes it and reloads
    config.write_text(
        json.dumps({"num_speculative_tokens": settings.pop("num_speculative_tokens")})
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags.append(f"--config={config}")
    servers = []

    def get():
        if not servers or servers[-1].ended():
            folder = tmp_path_factory.mktemp("server")
            servers.append(stack.enter_context(Server(folder, model, *flags, key=KEY)))
            servers[-1].config = config
        return servers[-1]

    with contextlib.ExitStack() as stack:
        yield get


@pytest.fixture
def on_ray(request):
    return bool(request.node.get_closest_marker("ray"))


@pytest.fixture
def server(request, on_ray):
    if on_ray:
        running = request.getfixturevalue("get_ray_server")()
    else:
        running = request.getfixturevalue("in_process_server")
    wait_for(running.is_idle, 60, "the end of an earlier test's requests")
    return running


@pytest.fixture
def client(server):
    with Client(server.grpc_address, api_key=server.key) as connected:
        yield connected


@pytest.fixture
def api(server):
    options = {"api_key": server.key or "none", "max_retries": 0, "http_client": server.http}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options)


@pytest.fixture(scope="session")
def plain(tiny):
    """The same model in this process, on one rank and without drafts."""
    llm = LLM(tiny, proposers="none")
    return llm.generate
