"""What a user installs, run from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specray import Client, SamplingParams
from tests.support.server import Server

ROOT = Path(__file__).parent.parent
PROTO = Path("specray/api/proto")


@pytest.mark.ray
def test_a_wheel_built_from_the_sdist_serves_with_its_own_kernels(tiny, tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target"]
    subprocess.run([*pip, site, wheel], check=True)
    assert (site / PROTO / "inference.proto").exists()

    server = Server(tmp_path, tiny, command=[site / "bin/specray"], path=[site])
    with server, Client(server.grpc_address) as client:
        (answer,) = client.generate("hi", SamplingParams(max_tokens=5, ignore_eos=True))
        maps = Path(f"/proc/{server.workers('target')[0]['pid']}/maps")
        assert not maps.exists() or f"{site}/specray_kernels/cpu/_native" in maps.read_text()
        assert server.stop() == []
    assert len(answer.token_ids) == 5


def test_the_stubs_match_the_proto(tmp_path):
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", ".", *outputs]
    subprocess.run([*protoc, PROTO / "inference.proto"], cwd=ROOT, check=True)
    for name in ("inference_pb2.py", "inference_pb2_grpc.py"):
        assert (ROOT / PROTO / name).read_text() == (tmp_path / PROTO / name).read_text()


@pytest.mark.skipif(not shutil.which("buf"), reason="needs buf")
def test_the_proto_passes_buf_lint():
    subprocess.run(["buf", "lint"], cwd=ROOT, check=True)
