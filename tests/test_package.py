"""What a user installs, run from outside the checkout."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from specray import Client, SamplingParams
from tests.support.heads import Glm
from tests.support.language import make_text, save_trained_pair
from tests.support.marks import need
from tests.support.server import Server

ROOT = Path(__file__).parent.parent
PROTO = Path("specray/api/proto")
PAGE = ROOT / "specray/api/page/static"


@pytest.fixture
def site(tmp_path):
    """A folder into which the wheel, built from the sdist, has been installed."""
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    # Optimizing takes most of the build's time, and has no bearing on what the wheel holds.
    compiler = tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\nexec {sysconfig.get_config_var("CC")} "$@" -O0 -g0\n')
    compiler.chmod(0o755)
    build = [sys.executable, "-m", "build", "--no-isolation", source]
    subprocess.run(build, env=os.environ | {"CC": str(compiler)}, check=True)
    (wheel,) = source.glob("dist/*.whl")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target"]
    subprocess.run([*pip, site, wheel], check=True)
    return site


@pytest.mark.ray
def test_the_wheel_serves_with_its_own_kernels_two_quantized_ranks_and_their_mtp_layer(
    site, tmp_path
):
    assert (site / PROTO / "inference.proto").exists()
    target = save_trained_pair(tmp_path, Glm)["model"]
    flags = ["--tensor-parallel-size", 2, "--quantization", "int8", "--num-speculative-tokens", 3]
    server = Server(tmp_path, target, *flags, command=[site / "bin/specray"], path=[site])
    with server, Client(server.grpc_address) as client:
        (answer,) = client.generate(make_text(1, 0, 4), SamplingParams(temperature=0, max_tokens=9))
        assert answer.token_ids == make_text(1, 4, 9)
        assert server.metrics(proposer="head")["spec_decode_num_accepted_tokens_total"] == 6
        assert not server.workers("draft")
        for file in PAGE.iterdir():
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            assert server.http.get(path).content == file.read_bytes()
        maps = Path(f"/proc/{server.workers('target')[0]['pid']}/maps")
        assert not maps.exists() or f"{site}/specray_kernels/cpu/_native" in maps.read_text()
        assert server.stop(signal.SIGINT) == []


def test_the_stubs_match_the_proto(tmp_path):
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", ".", *outputs]
    subprocess.run([*protoc, PROTO / "inference.proto"], cwd=ROOT, check=True)
    for name in ("inference_pb2.py", "inference_pb2_grpc.py"):
        assert (ROOT / PROTO / name).read_text() == (tmp_path / PROTO / name).read_text()


def test_the_proto_passes_buf_lint():
    need("buf")
    subprocess.run(["buf", "lint"], cwd=ROOT, check=True)
