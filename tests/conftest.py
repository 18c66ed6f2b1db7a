import gc
import os
from pathlib import Path

import pytest

# Read as torch loads. Its idle threads would otherwise spin, on cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

gc.set_threshold(100_000)  # collecting takes a fifth of the time of importing torch, Ray and so on

import torch  # noqa: E402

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
    """Tests that share a cluster or a server go to one xdist worker, and the slowest go first."""
    items.sort(key=lambda item: (_group(item)[0], bool(item.get_closest_marker("stops_server"))))
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if name := _group(item)[1]:
                item.add_marker(pytest.mark.xdist_group(name))


def _group(item):
    """The test's place in the order, and the name of its group, if it has one."""
    if item.get_closest_marker("ray"):
        if "cluster" in item.fixturenames:
            return 0, "cluster"
        return (1, "ray-server") if "server" in item.fixturenames else (2, None)
    # Long tests, which must not be left for the end.
    if item.path.name in ("test_compiled.py", "test_triton.py") or item.get_closest_marker("hub"):
        return 2, None
    if "overlay" in item.fixturenames:
        return 3, "kubernetes"
    return (4, "server") if "server" in item.fixturenames else (5, None)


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
