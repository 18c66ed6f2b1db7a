import os
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must not even import the other tests, which need Ray and pydantic."""
    if config.option.markexpr == "gpu" and collection_path.parent == Path(__file__).parent:
        return collection_path.name != "kernels"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, one worker takes all tests that start Ray, and so shares one server."""
    for item in items:
        if item.get_closest_marker("ray") and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group("ray"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory, tiny):
    from tests.support.tiny import save_similar

    return save_similar(tmp_path_factory.mktemp("tiny_draft"), tiny)


@pytest.fixture(scope="session")
def oracle(tiny):
    from tests.support.tiny import load_oracle

    return load_oracle(tiny)
