import pytest

from tests.page.browser import PROGRAMS, Page, start_chromium
from tests.page.servers import PausingServer
from tests.support.marks import need
from tests.support.replies import save_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="module")
def shared_server(chat_model):
    settings = {"num_speculative_tokens": 3, "profiles": {"short": {"num_speculative_tokens": 1}}}
    with PausingServer(chat_model, served_model_name="tiny", **settings) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.resume()


@pytest.fixture(scope="module")
def chromium():
    need(*PROGRAMS)
    with start_chromium() as driver:
        yield driver


@pytest.fixture
def page(chromium):
    """A script's error or a breach of the page's policy fails the test. A failed fetch does not."""
    page = Page(chromium)
    page.emulate()
    yield page
    chromium.get("about:blank")
    assert [each for each in chromium.get_log("browser") if each["source"] != "network"] == []
