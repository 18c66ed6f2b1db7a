import openai
import pytest

from specray import LLM, Client
from tests.support.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny, tiny_draft):
    flags = ["--speculative-model", tiny_draft, "--num-speculative-tokens", 4]
    flags += ["--tensor-parallel-size", 2, "--served-model-name", "tiny", "--max-num-seqs", 32]
    flags += ["--profiles", '{"short": {"num_speculative_tokens": 1, "proposers": "draft"}}']
    with Server(tmp_path_factory.mktemp("server"), tiny, *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as connected:
        yield connected


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as connected:
        yield connected


@pytest.fixture(scope="session")
def plain(tiny):
    """The same model in this process, on one rank and without drafts."""
    llm = LLM(tiny, proposers="none")
    return llm.generate
