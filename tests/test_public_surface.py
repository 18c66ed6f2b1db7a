"""What users rely on. tests/public_surface/ lists it, a promise a line, as of release 0.1.0.

A removal or a change fails here, and an addition does not. Add its line once it is released.
"""

from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from specray import Client, SamplingParams
from tests.support import surface
from tests.support.in_process import InProcessServer

LISTS = Path(__file__).parent / "public_surface"


def missing(name, present):
    promised = (LISTS / f"{name}.txt").read_text().splitlines()
    assert promised
    return sorted(set(promised) - set(present))


@pytest.mark.parametrize("name", ["python", "config", "commands", "proto"])
def test_nothing_is_removed_or_changed(name):
    assert missing(name, getattr(surface, name)()) == []


def test_every_route_and_request_field_is_there():
    assert missing("http", surface.http(SimpleNamespace(frontend=None))) == []


def test_every_metric_and_status_key_is_there(tiny):
    settings = {"model": tiny, "speculative_model": tiny, "num_speculative_tokens": 2}
    with InProcessServer(**settings) as server, Client(server.grpc_address) as client:
        client.generate("hi", SamplingParams(max_tokens=9, ignore_eos=True))
        assert missing("metrics", surface.metrics(server)) == []
        assert missing("status", surface.status(server)) == []


@pytest.mark.parametrize(
    "path",
    [
        "specray.serve:build_app",
        "specray.serve.proxy:add_servicers",
        "specray.cli:main",
        "specray.api.proto.inference_pb2:GenerateRequest",
        "specray.api.proto.inference_pb2_grpc:InferenceStub",
    ],
)
def test_a_path_that_configs_and_clients_name_can_be_imported(path):
    module, name = path.split(":")
    assert callable(getattr(import_module(module), name))


def test_the_proto_file_is_where_the_docs_say():
    assert (Path(import_module("specray").__file__).parent / "api/proto/inference.proto").exists()
