"""One cluster of a head and two workers.

Each test names the state that it needs by a fixture, which deploys only if the cluster is in
another state. So the tests pass in any order, and this order needs the fewest deployments.
"""

import contextlib
import itertools
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import chaos
from specray import LLM, Client, SamplingParams
from specray.serve.loopback import check_listeners
from tests.support.quick_cluster import QuickCluster
from tests.support.server import is_alive, wait_for
from tests.support.tiny import edit_json, save_model

pytestmark = pytest.mark.ray

SEEDED = SamplingParams(seed=3, max_tokens=200, ignore_eos=True)
TWO_REPLICAS = {"num_speculative_tokens": 2, "num_replicas": 2}
TWO_NODES = {
    # A rank takes more than half of a node, so none is left for the drafter either.
    "tensor_parallel_size": 2,
    "cpus_per_worker": 5,
    "num_speculative_tokens": 2,
    "proposers": "draft",
    "draft_labels": {"kind": "cheap"},  # which also keeps a replacement rank off that node
}


@pytest.fixture(scope="module")
def cluster():
    with QuickCluster(2, chaos.NODE_CPUS) as running:
        yield running
        assert running.outbound.read_text() == ""


@pytest.fixture(scope="module")
def plain(tiny):
    """The model in this process. It answers each request once, since the tests repeat them."""
    llm, answers = LLM(tiny, proposers="none"), {}

    def generate(*arguments, **options):
        if (key := repr((arguments, options))) not in answers:
            answers[key] = llm.generate(*arguments, **options)
        return answers[key]

    return SimpleNamespace(generate=generate)


@pytest.fixture(scope="module")
def pair(tiny, tiny_draft, tmp_path_factory):
    """Copies, since tests make their loading hang."""
    folder = tmp_path_factory.mktemp("pair")
    return {
        "model": shutil.copytree(tiny, f"{folder}/target"),
        "speculative_model": shutil.copytree(tiny_draft, f"{folder}/draft"),
        "hang_timeout_s": chaos.HANG_TIMEOUT_S,
    }


def clear(cluster):
    if cluster.deployed:
        cluster.delete()
    cluster.reset_nodes()


@pytest.fixture
def empty(cluster):
    clear(cluster)


@pytest.fixture
def two_nodes(cluster, pair):
    """One replica, with a rank on each worker and its drafter on a third."""
    if cluster.deployed != (None, pair | TWO_NODES):
        clear(cluster)
        cluster.deploy(**pair, **TWO_NODES)
        cluster.add_worker(5, {"kind": "cheap"})
        cluster.wait_until()
    return cluster.wait_for_workers(4)


@pytest.fixture
def two_replicas(cluster, pair):
    if cluster.deployed != (None, pair | TWO_REPLICAS):
        clear(cluster)
        cluster.deploy(**pair, **TWO_REPLICAS)
        cluster.wait_until()
    return cluster.wait_for_workers(6)


def health(cluster):
    return cluster.http.get("/health").status_code


def leftovers(cluster):
    ours = ("Worker", "Router", "Gateway")
    actors = [a for a in cluster.listing("actors") if a["class_name"].endswith(ours)]
    groups = cluster.listing("placement_groups")
    return [each for each in actors + groups if each["state"] not in ("DEAD", "REMOVED")]


@contextlib.contextmanager
def blocking(model):
    """Whoever begins to load the model meanwhile waits for ever, at a pipe without a writer."""
    index = Path(model, "model.safetensors.index.json")
    os.mkfifo(index)
    try:
        yield
    finally:
        index.unlink()


@contextlib.contextmanager
def load(cluster, plain, num_clients=3):
    """Streams without a break, each of which must be right."""
    sampling, done = SEEDED.model_copy(update={"max_tokens": 40}), threading.Event()
    expected = plain.generate("hi", sampling)[0].token_ids

    def keep_asking():
        with Client(cluster.grpc_address) as client:
            for count in itertools.count(1):
                pieces = client.stream("hi", sampling, timeout=240)
                assert [token for piece in pieces for token in piece.token_ids] == expected
                if done.wait(0.2) or count == 2000:
                    return

    with ThreadPoolExecutor(num_clients) as pool:
        clients = [pool.submit(keep_asking) for _ in range(num_clients)]
        try:
            yield
        finally:
            done.set()
        for client in clients:
            client.result()


def test_one_cpu_short_says_so(cluster, empty, pair):
    cluster.deploy(**pair, tensor_parallel_size=2, cpus_per_worker=6, wait_for_nodes=False)
    message = cluster.wait_until("DEPLOY_FAILED")["message"]
    assert "need 18.05 CPUs, but Ray has 18: 0.05 missing" in message


def test_a_failed_constructor_says_why_and_leaves_nothing(cluster, empty, tmp_path):
    folder = save_model(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=3)
    cluster.deploy(model=folder, speculative_model=None)
    assert "lacks the tensor" in str(cluster.wait_until("DEPLOY_FAILED"))
    cluster.delete()
    wait_for(lambda: not leftovers(cluster), 60, "an empty cluster", pause=0.3)


def test_two_ranks_on_two_nodes_serve_while_the_drafter_has_no_room(cluster, empty, pair, plain):
    cluster.deploy(**pair, **TWO_NODES)
    cluster.wait_until()
    assert len({rank["node"] for rank in cluster.workers("target")}) == 2
    with Client(cluster.grpc_address) as client:
        (answer,) = client.generate("hi", SEEDED)
        assert answer.token_ids == plain.generate("hi", SEEDED)[0].token_ids
        assert answer.speculation.drafted_tokens == 0
        node = cluster.add_worker(5, {"kind": "cheap"})
        cluster.wait_for_workers(4)
        assert cluster.node_of(cluster.workers("draft")[0]["pid"]) is node
        assert client.generate("hi", SEEDED)[0].speculation.accepted_tokens > 50
    check_listeners([process for each in cluster.nodes for process in each.processes()], set())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_fails_health_and_its_whole_group_is_replaced(cluster, two_nodes, number):
    workers = two_nodes
    if number == signal.SIGKILL:
        time.sleep(1.5 * chaos.HANG_TIMEOUT_S)  # idleness is no hang
        assert cluster.wait_for_workers(4) == workers
    group = [psutil.Process(worker["pid"]) for worker in workers]
    os.kill(cluster.workers("target")[1]["pid"], number)
    wait_for(lambda: health(cluster) == 503, 60, "failing health", pause=0.2)
    wait_for(lambda: not any(map(is_alive, group)), 60, "the group's end")
    cluster.wait_for_workers(4)
    assert health(cluster) == 200


def test_a_replacement_whose_ranks_hang_is_reported_and_replaced(cluster, two_nodes, pair):
    def message():
        text = cluster.application()["deployments"]["Router"]["message"]
        return "the start hangs while loading the weights" in text and text

    with blocking(pair["model"]):
        os.kill(cluster.workers("target")[1]["pid"], signal.SIGKILL)
        assert "rank 1 (pid" in wait_for(message, 240, "the report", pause=0.3)
    cluster.wait_for_workers(4)
    cluster.wait_until()


def test_a_replica_starts_without_a_drafter_that_hangs(cluster, two_nodes, pair, plain):
    old = {worker["pid"] for worker in two_nodes}

    def has_new_ranks():
        ranks = cluster.workers("target")
        return ranks and old.isdisjoint(rank["pid"] for rank in ranks)

    with blocking(pair["speculative_model"]), Client(cluster.grpc_address) as client:
        os.kill(cluster.workers("target")[1]["pid"], signal.SIGKILL)
        wait_for(has_new_ranks, 240, "the replacement", pause=0.3)
        assert (
            client.generate("hi", SEEDED)[0].token_ids == plain.generate("hi", SEEDED)[0].token_ids
        )
        pid = wait_for(
            lambda: cluster.workers("draft")[0]["pid"], 60, "the next drafter", pause=0.3
        )
        stopped = psutil.Process(pid)
        stopped.suspend()
    cluster.wait_for_workers(4)
    assert not is_alive(stopped)


def test_a_changed_config_rolls_out_under_load(cluster, two_nodes, pair, plain):
    old = {worker["pid"] for worker in two_nodes}
    with load(cluster, plain):
        cluster.deploy(**pair, **TWO_REPLICAS)
        cluster.wait_until()
        assert old.isdisjoint(worker["pid"] for worker in cluster.wait_for_workers(6))
    assert cluster.metrics()["requests_resumed_total"] == 0


def test_a_user_config_changes_k_in_the_running_processes(cluster, two_replicas, pair, plain):
    def deploy(user_config, **expected):
        cluster.deploy(user_config=user_config, **pair, **TWO_REPLICAS)
        wait_for(lambda: expected.items() <= cluster.status()["tuning"].items(), 60, expected)

    count = cluster.metrics()["e2e_request_latency_seconds_count"]
    with load(cluster, plain), Client(cluster.grpc_address) as client:
        deploy({"num_speculative_tokens": 0}, num_speculative_tokens=0)
        refusal = "num_speculative_tokens: must be 'auto' or 0 to 32, not '99'"
        deploy({"num_speculative_tokens": 99}, refusal=refusal)
        assert client.generate("hi", SEEDED)[0].speculation.drafted_tokens == 0
        deploy(None, num_speculative_tokens=2, refusal=None)
        assert client.generate("hi", SEEDED)[0].speculation.drafted_tokens > 0
    assert {w["pid"] for w in cluster.status()["workers"]} == {w["pid"] for w in two_replicas}
    assert cluster.metrics()["e2e_request_latency_seconds_count"] >= count + 5  # the same Gateway


def test_a_shared_prefix_finds_its_replica(cluster, two_replicas):
    with Client(cluster.grpc_address) as client:
        for first in range(8):
            prompts = [[first] * 64 + [last] for last in range(3)]
            answers = [client.generate(each, SamplingParams(max_tokens=1))[0] for each in prompts]
            assert [answer.usage.cached_tokens for answer in answers] == [0, 64, 64]


@pytest.mark.parametrize(
    ("victim", "how"), [("draft", "paused"), ("router", "paused"), ("node", "killed")]
)
def test_streams_survive(cluster, two_replicas, plain, victim, how):
    wave = chaos.run_wave(cluster, plain, list(map(chaos.make_ask, range(12))), victim, how)
    assert wave.num_different == 0
    assert bool(wave.num_resumed) == (victim != "draft")


def test_a_drained_node_hands_over_without_losing_a_request(cluster, two_replicas, plain):
    before, router = cluster.metrics()["requests_resumed_total"], cluster.workers("router")[0]
    process = psutil.Process(router["pid"])
    node = cluster.node_of(router["pid"])
    cluster.add_worker(chaos.NODE_CPUS)  # the other nodes may be full
    with load(cluster, plain):
        cluster.run("specray", "drain", "--node", router["node"])
        wait_for(lambda: not is_alive(process), 10, "the Router's end")
    assert cluster.metrics()["requests_resumed_total"] == before
    node.kill()  # it would take no more work


def test_replicas_follow_the_load_and_drain_when_they_go(cluster, two_replicas, pair, plain):
    def scale(target_ongoing_requests):
        policy = {"min_replicas": 1, "max_replicas": 2, "look_back_period_s": 2}
        policy |= {"upscale_delay_s": 0, "downscale_delay_s": 0, "metrics_interval_s": 0.5}
        policy["target_ongoing_requests"] = target_ongoing_requests
        router = {"autoscaling_config": policy, "num_replicas": None}
        cluster.deploy(router, **pair, **TWO_REPLICAS)

    before = cluster.metrics()["requests_resumed_total"]
    with load(cluster, plain):
        scale(100)
        cluster.wait_for_workers(3)
        scale(0.2)
        cluster.wait_for_workers(6)
    assert cluster.metrics()["requests_resumed_total"] in (0, before)  # a new Gateway counts anew


def test_a_delete_leaves_nothing_of_any_earlier_deployment(cluster, request):
    if not leftovers(cluster):
        request.getfixturevalue("two_replicas")
    assert leftovers(cluster)
    cluster.delete()
    wait_for(lambda: not leftovers(cluster), 60, "an empty cluster", pause=0.3)
