"""The check of graphs at start-up, and the eager steps that take over."""

import threading

import pytest
import torch

from specray.errors import ConfigError
from specray.synthetic.shapes import TINY_KINDS
from specray.worker import graphs
from specray.worker.checks.requests import Requests
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.graphs import Epilogue
from tests.support.graphs import capture, emulate_graphs
from tests.support.planted import plant_graph
from tests.support.ranks import on_ranks
from tests.worker.test_graphs import MTP, decode, make, start

NAMES = ["of the model", "of sampling", "of a tree's moves", "of the head", "of drafting"]


@pytest.fixture(autouse=True)
def _emulated(monkeypatch):
    emulate_graphs(monkeypatch)


@pytest.fixture(scope="module")
def right():
    return decode(start(make(**MTP), False))


def plant(monkeypatch, fault):
    """`fault(name, launch)` stands for the capture of each graph of eight tokens, or of a head's
    two. It returns the replay."""

    def capture_some(launch):
        buckets, (part, inputs) = launch.func.__self__, launch.args
        of_head = len(buckets.inputs) == 3
        if inputs.shape.num_tokens != (2 if of_head else 8):
            return launch
        name = part.name if isinstance(part, Epilogue) else "the head" if of_head else "the model"
        return fault(f"of {name}", launch)

    monkeypatch.setattr(graphs, "open_pool", lambda device: capture_some)


def fail():
    raise RuntimeError("operation not permitted when stream is capturing\nand a trace")


def failures(runner):
    return [check.name for check in runner.checks.results if check.problem]


@pytest.mark.parametrize(
    "settings", [MTP, {"spec": TINY_KINDS["delta net"]}], ids=["head", "state"]
)
def test_sound_graphs_are_kept_and_the_check_leaves_nothing_behind(settings):
    runner = make(checks_at_start=True, **settings)
    untouched = runner.table._buffer.clone()
    allocate = runner.caches.allocate

    def list_caches():
        return [x if torch.is_tensor(x) else x.states for x in runner.caches.buffers]

    runner.caches.allocate = lambda blocks: (allocate(blocks), [x.zero_() for x in list_caches()])
    start(runner, True)
    names = NAMES if runner.head else NAMES[:2]
    assert [check[1:] for check in runner.checks.results] == [(x, None, 0) for x in names]
    assert runner.graphs
    assert not runner.table.sequences
    assert runner.table._buffer.equal(untouched)
    # The last block is the padding's.
    assert not any((x[:, :-1] if x.dim() > 2 else x).any() for x in list_caches())


@pytest.mark.parametrize("wrong", NAMES)
def test_one_graph_that_does_nothing_is_found_and_the_text_is_right(monkeypatch, right, wrong):
    plant(monkeypatch, lambda name, launch: (lambda: None) if name == wrong else launch)
    requests = start(make(checks_at_start=True, **MTP), True)
    assert failures(requests.runner) == [wrong]
    assert not requests.runner.graphs
    assert decode(requests) == right


def test_a_graph_with_a_stale_address_spoils_the_text_unless_it_is_checked(monkeypatch, right):
    def start_with_stale_caches(**settings):
        runner = make(**MTP, **settings)

        def capture_on_other_caches(name, launch):
            own, runner.caches.buffers = runner.caches.buffers, others
            replay, runner.caches.buffers = capture(launch), own
            return replay

        runner.caches.allocate(dict.fromkeys(runner.caches.groups, 96))
        others = [each.zero_() for each in runner.caches.buffers]
        plant(monkeypatch, capture_on_other_caches)
        return start(runner, True)

    assert decode(start_with_stale_caches()) != right
    assert decode(start_with_stale_caches(checks_at_start=True)) == right


@pytest.mark.parametrize("when", ["capture", "replay"])
def test_a_graph_that_raises_on_one_rank_is_given_up_on_all(monkeypatch, when):
    rank = threading.local()

    def fault(name, launch):
        if rank.number and name == "of sampling":
            return fail() if when == "capture" else fail
        return launch

    def run(group):
        rank.number = group.rank
        requests = start(make(group=group, checks_at_start=True, **MTP), True)
        assert decode(requests) == decode(start(make(group=group, **MTP), False))
        return requests.runner.graphs, requests.runner.checks.fallbacks

    plant(monkeypatch, fault)
    name = "capture" if when == "capture" else "of sampling"
    cause = "raised RuntimeError: operation not permitted when stream is capturing"
    assert on_ranks(2, run) == [(None, [f"the graph {name} {cause}; using eager steps"])] * 2


def test_batch_invariance_refuses_to_start_without_its_graphs(monkeypatch):
    plant(monkeypatch, lambda name, launch: fail())
    with pytest.raises(ConfigError, match=r"the graph capture raised .* allows no fallback"):
        start(make(checks_at_start=True, batch_invariant=True), True)


def test_a_draft_models_graphs_are_checked(monkeypatch):
    plant(monkeypatch, lambda name, launch: (lambda: None) if name == "of drafting" else launch)
    runner = make(checks_at_start=True)
    runner.allocate({0: 16}, use_graphs=True)
    DraftModel(runner)
    assert [check.name for check in runner.checks.results] == ["of the model", "of drafting"]
    assert failures(runner) == ["of drafting"]


def test_a_cpus_replays_are_checked_as_graphs(monkeypatch, right):
    monkeypatch.undo()
    sound = Requests(make(checks_at_start=True, **MTP), 3, 64).runner
    assert [x[1:3] for x in sound.checks.results] == [("of the model", None), ("of the head", None)]
    assert sound.replays.enabled
    plant_graph(monkeypatch)
    requests = Requests(make(checks_at_start=True, **MTP), 3, 64)
    assert failures(requests.runner) == ["of the model", "of the head"]
    assert decode(requests) == right
