"""NCCL and symmetric memory, eagerly and inside a graph."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from specray.models.collectives import add_in_order
from specray.models.parallel import Group
from specray.synthetic.models import TINY, make_runner
from specray.worker.checks.collectives import check_collectives, prepare_collectives
from tests.support.backends import triton_ops

pytestmark = pytest.mark.gpu


def replay(run, x, values):
    """What a graph of `run(x)` gives once `x` holds `values`."""
    run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = run(x)
    x.copy_(values)
    graph.replay()
    return result.clone()


def test_each_of_nccls_ways_replays_on_one_rank():
    group = Group.connect(dist.HashStore(), 0, 1, "127.0.0.1", "nccl")
    runs = [lambda x, way=way: way.run(2 * x) for way in group.sum_ways]
    runs += [lambda x, way=way: way.run(2 * x)[0] for way in group.gather_ways]
    values = torch.arange(64.0, device="cuda")
    for run in runs:
        assert torch.equal(replay(run, torch.zeros_like(values), values), 2 * values)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_way_to_sum_passes_its_check_and_replays_on_two_gpus(tmp_path):
    program = f"import {__name__} as m, sys; m.run_rank(int(sys.argv[1]), sys.argv[2])"
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, rank, tmp_path / "store"], cwd=root) for rank in "01"]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def run_rank(rank, store):
    torch.cuda.set_device(rank)
    group = Group.connect(dist.FileStore(store), rank, 2, "127.0.0.1", "nccl")
    runner = make_runner(TINY, triton_ops("cuda", torch.bfloat16), group)
    prepare_collectives(runner)
    check_collectives(runner)
    assert not runner.checks.fallbacks
    terms = torch.randn(2, 5, 4096, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()
    for way in group.sum_ways:  # two terms have the same sum in either order
        total = replay(lambda x, way=way: way.run(x.clone()), 0 * terms[0], terms[rank])
        assert torch.equal(total, add_in_order(terms.clone().unbind())), way.name
