"""`serve deploy` on nodes that claim to have GPUs. See support/guard/pretend_gpus.py.

Ray puts a placement group on the node with the most free GPUs, so the nodes that ranks must avoid
have the most.
"""

import json
import os
import signal
from typing import NamedTuple

import pytest

from specray import LLM, Client, SamplingParams
from specray.serve.ray_compat import SETUP_HOOK_VARIABLE
from tests.support.quick_cluster import QuickCluster
from tests.support.server import wait_for

pytestmark = pytest.mark.ray

SEEDED = SamplingParams(seed=3, max_tokens=24, ignore_eos=True, n=2)  # one for each drafter
MASK = "6,3"  # of the node `large`, where these GPUs have the indices 0 and 1
NODES = {  # labels and GPUs
    "large": ({}, 2),
    "cheap": ({"kind": "cheap"}, 4),
    "reserved": ({"specray/role": "draft"}, 8),
}


class Gpu(NamedTuple):
    node: str
    index: int


class GpuCluster(QuickCluster):
    def __enter__(self):
        self.records = self.folder / "gpus"
        self.records.mkdir()
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)
        self.environment[SETUP_HOOK_VARIABLE] = "pretend_gpus.install"
        self.environment["GPU_RECORDS"] = str(self.records)
        self.names = {}
        return super().__enter__()

    def add_gpu_node(self, name):
        unmasked = self.environment
        self.environment = unmasked | ({"CUDA_VISIBLE_DEVICES": MASK} if name == "large" else {})
        self.names[self.add_worker(8, *NODES[name])] = name
        self.environment = unmasked

    def name_of_node(self, worker):
        return self.names[self.node_of(worker["pid"])]

    def calls(self, worker, name):
        lines = (self.records / str(worker["pid"])).read_text().splitlines()
        return [call for call in map(json.loads, lines) if call["call"] == name]

    def gpus(self, role):
        """Each worker's, once it is clear that all its threads use that one and see the others."""
        gpus = []
        for worker in self.workers(role):
            node, (load,) = self.name_of_node(worker), self.calls(worker, "load")
            assert load["device"] == "cuda"
            assert load["index"] in range(NODES[node][1])
            assert load["visible"] == (MASK if node == "large" else None)
            for name in ("measure", "allocate", "execute"):
                assert {call["index"] for call in self.calls(worker, name)} == {load["index"]}, name
            gpus.append(Gpu(node, load["index"]))
        return gpus


@pytest.fixture(scope="module")
def cluster():
    with GpuCluster(0, 0) as running:
        for name in NODES:
            running.add_gpu_node(name)
        yield running
        assert running.outbound.read_text() == ""


@pytest.fixture(scope="module")
def ask(cluster, tiny):
    """Asks until both drafters have had a step. Every answer must be that of plain decoding."""
    expected = [each.token_ids for each in LLM(tiny, proposers="none").generate("hi", SEEDED)]

    def both_drafted():
        with Client(cluster.grpc_address) as client:
            answers = client.generate("hi", SEEDED)
        assert [answer.token_ids for answer in answers] == expected
        stepped = all(cluster.calls(worker, "execute") for worker in cluster.workers("draft"))
        return stepped and any(answer.speculation.accepted_tokens for answer in answers)

    def ask_when_ready():
        cluster.wait_for_workers(5)
        wait_for(both_drafted, 60, "drafts from both drafters")

    return ask_when_ready


@pytest.fixture(scope="module")
def deploy(cluster, tiny, tiny_draft):
    """Two ranks and two drafters."""
    args = {"model": tiny, "speculative_model": tiny_draft, "device": "cuda"}
    args |= {"tensor_parallel_size": 2, "num_draft_workers": 2, "wait_for_nodes": False}
    args |= {"cpus_per_worker": None, "kv_cache_tokens": 512, "max_num_batched_tokens": 32}
    args |= {"max_num_seqs": 2, "proposers": "draft", "num_speculative_tokens": 2}

    def deploy_anew(**placement):
        if cluster.deployed:
            cluster.delete()
        cluster.deploy(**args, **placement)
        cluster.wait_until()

    return deploy_anew


def test_drafters_get_gpus_of_their_own_on_nodes_that_ranks_avoid(cluster, deploy, ask):
    deploy(draft_labels={"kind": "cheap"})
    ask()
    assert sorted(cluster.gpus("target")) == [Gpu("large", 0), Gpu("large", 1)]
    assert cluster.name_of_node(cluster.workers("router")[0]) == "large"
    first, second = cluster.gpus("draft")
    assert first.node == second.node == "cheap"
    assert first.index != second.index
    for rank, worker in enumerate(cluster.workers("target")):
        (load,), (connect,) = cluster.calls(worker, "load"), cluster.calls(worker, "connect")
        assert (load["rank"], connect["backend"], connect["index"]) == (rank, "nccl", load["index"])


def test_each_drafter_shares_its_ranks_gpu_also_after_a_restart(cluster, deploy, ask):
    deploy(draft_gpu="shared")
    ask()
    first, second = ranks = cluster.gpus("target")
    assert first.node == second.node == "cheap"  # here it is a node like any other
    assert first.index != second.index
    assert cluster.gpus("draft") == ranks
    lost = cluster.workers("draft")[1]["pid"]
    os.kill(lost, signal.SIGKILL)
    wait_for(lambda: cluster.workers("draft")[1]["pid"] != lost, 60, "the loss to be noticed")
    ask()
    assert cluster.gpus("draft") == ranks
