"""Sums and gathers, and what takes over when one is wrong. The ranks are threads, over Gloo."""

import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

from specray import LLM, SamplingParams
from specray.errors import ConfigError
from specray.models import one_shot, parallel
from specray.models.collectives import c10d
from specray.models.parallel import Group
from specray.synthetic.models import TINY, make_runner
from specray.worker.checks.collectives import check_collectives, prepare_collectives
from specray_kernels.reference import ReferenceOps
from tests.support.ranks import on_ranks, sharded_llm

CPU = torch.device("cpu")


class Backend:
    """Gloo under NCCL's name or its own. On rank 1, each fault follows the call that it names."""

    def __init__(self, group, name, **faults):
        self._gloo, self._name = group._backend, name
        self._faults = faults if group.rank == 1 else {}
        self.calls = []

    def name(self):
        return self._name

    def allreduce(self, tensors, options):
        assert not options.asyncOp
        self._gloo.allreduce(tensors).wait()
        self._end("reduce" if tensors[0].is_floating_point() else "reduce_bytes", tensors[0])

    def _allgather_base(self, stacked, x, options):
        assert not options.asyncOp
        self._gloo._allgather_base(stacked, x).wait()
        self._end("gather", stacked)

    def allgather(self, outputs, inputs):
        self._gloo.allgather(outputs, inputs).wait()
        self._end("gather", outputs[0][0])
        return SimpleNamespace(wait=lambda: None)

    def _end(self, call, result):
        self.calls.append(call)
        self._faults.get(call, lambda result: None)(result)


def wrap(group, name="gloo", **faults):
    return Group(group.rank, group.size, Backend(group, name, **faults), group._store)


def spoil(result):
    result.view(-1)[-1] += 1


def spoil_if_large(result):
    if result.numel() > 100 * TINY.hidden_size:
        spoil(result)


def nudge(result):
    result.copy_(result.nextafter(result + 1))


def fail(result):
    raise RuntimeError("no link\nmore detail")


def start(group, **settings):
    runner = make_runner(TINY, ReferenceOps(), group, max_model_len=16, **settings)
    prepare_collectives(runner)
    check_collectives(runner)
    return runner


@pytest.fixture
def node(monkeypatch):
    """Two GPUs with symmetric memory, simulated. Each thread has the GPU of its rank."""
    node = SimpleNamespace(links=[[0, 4], [4, 0]], gpus=[0, 1], fault=None, rendezvous=None)
    here, buffers, barrier = threading.local(), {}, threading.Barrier(2)

    def join(group, **faults):
        here.rank = group.rank
        return wrap(group, "nccl", **faults)

    def describe(device):
        return SimpleNamespace(uuid=device if isinstance(device, int) else node.gpus[here.rank])

    def rendezvous(buffer, name):
        if node.rendezvous and here.rank == 1:
            node.rendezvous(buffer)
        buffers[here.rank] = buffer

    def add(shared, operation, name, out):
        assert shared.data_ptr() == buffers[here.rank].data_ptr()
        barrier.wait(60)
        first, second = (buffers[rank].view(out.dtype)[: out.numel()] for rank in range(2))
        torch.add(first, second, out=out.view(-1))
        barrier.wait(60)
        if node.fault and here.rank == 1:
            node.fault(out)
        return out

    def detect(device_type, kind):
        return SimpleNamespace(matrix=node.links)

    monkeypatch.setattr(torch.cuda, "get_device_properties", describe)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda first, second: True)
    monkeypatch.setattr(c10d, "_detect_dma_connectivity", detect)
    monkeypatch.setattr(symmetric, "empty", torch.empty)
    monkeypatch.setattr(symmetric, "rendezvous", rendezvous)
    monkeypatch.setattr(one_shot, "register_group", lambda *arguments: None)
    node.join = join
    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("one_shot_all_reduce_out", add, "CPU")
        yield node


def names(ways):
    return [way.name for way in ways]


def test_sound_collectives_pass():
    for runner in on_ranks(3, start):
        assert runner.checks.results == [
            ("collective", "all-gather", None, 0.0),
            ("collective", "gather and add", None, 0.0),
        ]


@pytest.mark.parametrize("fault", [spoil, spoil_if_large, nudge, fail])
def test_a_gather_that_fails_on_one_rank_is_dropped_on_all(fault):
    for runner in on_ranks(2, lambda group: start(wrap(group, gather=fault))):
        (line,) = runner.checks.fallbacks
        assert line.startswith("the collective all-gather ")
        assert line.endswith("; using gather by all-reduce")
        assert ("raised RuntimeError: no link;" in line) == (fault is fail)
        assert names(runner.model.group.gather_ways) == ["gather by all-reduce"]


@pytest.mark.parametrize("checked", [True, False])
def test_the_text_is_right_despite_a_wrong_gather_only_after_the_check(tiny, checked):
    def join(group):
        wrong = wrap(group)
        wrong._backend._faults = {"gather": torch.Tensor.zero_}  # on both, or they would disagree
        return wrong

    prompt = list(b"abcabcabcabcab")
    samplings = [SamplingParams(temperature=t, top_p=0.8, seed=3, max_tokens=12) for t in (0, 1)]

    def generate(llm):
        return [answer.token_ids for answer in llm.generate([prompt] * 2, samplings)]

    with sharded_llm(2, tiny, join=join, checks_at_start=checked) as sharded:
        assert (generate(sharded) == generate(LLM(tiny, kv_cache_tokens=1024))) == checked


def test_start_up_fails_if_no_way_is_left():
    def work(group):
        with pytest.raises(ConfigError, match="last way, gather by all-reduce, is wrong by"):
            start(wrap(group, gather=spoil, reduce_bytes=torch.Tensor.zero_))

    on_ranks(2, work)


def test_start_up_fails_soon_if_a_rank_never_returns(monkeypatch):
    monkeypatch.setattr(parallel, "_IN_STEP_TIMEOUT", timedelta(seconds=0.2))
    gave_up = threading.Event()

    def work(group):
        group = wrap(group, gather=lambda result: gave_up.wait(60) and pytest.skip())
        if group.rank:
            with pytest.raises(pytest.skip.Exception):  # which no check would catch
                start(group)
            return
        with pytest.raises(ConfigError, match="did not return on another rank"):
            start(group)
        gave_up.set()

    on_ranks(2, work)


def test_small_sums_are_one_shot_and_others_go_to_nccl(node):
    def work(group):
        group = node.join(group)
        assert not start(group).checks.fallbacks
        calls = {}
        for size, dtype in [(2**18, "float32"), (2**19, "bfloat16"), (2**18 + 4, "float32")]:
            x = torch.full((size,), group.rank + 1.0, dtype=getattr(torch, dtype))
            group._backend.calls.clear()
            assert group.sum(x).eq(3).all()
            calls[size] = list(group._backend.calls)
        assert calls == {2**18: [], 2**19: [], 2**18 + 4: ["reduce"]}
        group.sum(torch.ones(64, dtype=torch.float16))  # which torch's kernel does not take
        assert group._backend.calls == ["reduce"] * 2

    on_ranks(2, work)


@pytest.mark.parametrize(
    "obstacle",
    [{"links": [[0, 0], [0, 0]]}, {"gpus": [0, 0]}, {"gpus": [0, 7]}, {"rendezvous": fail}],
    ids=["no NVLink", "one GPU", "another node", "an error on one rank"],
)
def test_without_symmetric_memory_all_ranks_use_nccl_and_report_no_failure(node, obstacle):
    vars(node).update(obstacle)
    for runner in on_ranks(2, lambda group: start(node.join(group))):
        assert names(runner.model.group.sum_ways) == ["all-reduce", "gather and add"]
        assert not runner.checks.fallbacks


def test_sums_give_way_in_turn_and_must_give_all_ranks_the_same_bits(node):
    node.fault = spoil
    for runner in on_ranks(2, lambda group: start(node.join(group, reduce=nudge))):
        first, second = runner.checks.fallbacks
        assert first.startswith("the collective one-shot sum is wrong by")
        assert first.endswith("using all-reduce")
        assert second == (
            "the collective all-reduce gives the ranks different results; using gather and add"
        )
        assert names(runner.model.group.sum_ways) == ["gather and add"]


def test_batch_invariance_never_uses_the_all_reduce_and_allows_no_fallback(node):
    for runner in on_ranks(2, lambda group: start(node.join(group), batch_invariant=True)):
        assert names(runner.model.group.sum_ways) == ["one-shot sum", "gather and add"]
    node.fault = nudge
    with pytest.raises(ConfigError, match=r"one-shot sum is wrong .* allows no fallback"):
        on_ranks(2, lambda group: start(node.join(group), batch_invariant=True))


def test_ranks_are_added_in_their_order_at_any_size():
    def work(group):
        term = [2.0**24, 1.0, -(2.0**24)][group.rank]  # in this order, the 1 is rounded away
        return [group.sum(torch.full((size,), term)).unique().tolist() for size in (1, 7, 9999)]

    assert on_ranks(3, work) == [[[0.0]] * 3] * 3


def test_torch_finds_the_registered_group_with_its_store_and_back_end():
    store = dist.HashStore()
    backend = Group.connect(store, 0, 1, "127.0.0.1", "gloo")._backend
    registered = one_shot.register_group("a name", backend, store, CPU)
    try:
        found = c10d._resolve_process_group("a name")
        found.get_group_store().set("key", "value")
        assert (found, found.rank(), found.size()) == (registered, 0, 1)
        assert store.get("a name/key") == b"value"
        assert not getattr(found, "use_pg_for_symm_mem_rendezvous", False)
    finally:
        c10d._unregister_process_group("a name")
