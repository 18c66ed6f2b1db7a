"""Steps through graphs, which tests/support/graphs.py captures and replays as CUDA would."""

import gc
import random

import pytest
import torch

from specray.config import EngineConfig
from specray.models.parallel import Group
from specray.models.specs.heads import MtpSpec
from specray.protocol.drafts import CONFIDENCE_EDGES, ChanceTable, DraftOrder
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, Chunk, DraftPlan, Plan
from specray.resolve import resolve
from specray.synthetic.models import TINY, make_runner, vary
from specray.synthetic.shapes import TINY_KINDS
from specray.worker import graphs
from specray.worker.checks.requests import Requests
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.loading import load_runner
from specray.worker.sampler import Sampler
from specray_kernels.cpu import CpuOps
from tests.support.backends import triton_ops
from tests.support.blocks import DSpark
from tests.support.graphs import CaptureError, capture, count_launches, emulate_graphs
from tests.support.heads import Eagle, Medusa, save_random_pair
from tests.support.ranks import on_ranks

SIZES = {"block_size": 4, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
WITH_MTP = vary(TINY, [5], mtp=True)
MTP = {"spec": WITH_MTP, "head": MtpSpec("", None, WITH_MTP, 0)}
SAMPLINGS = [
    Sampling(),
    Sampling(0.9, top_k=20, top_p=0.9, min_p=0.01, seed=1),
    Sampling(0.8, top_p=0.7, seed=2, frequency_penalty=0.5, logit_bias=((7, 1.0),)),
]
EVEN_CHANCES = ChanceTable(*[[0.5] * (len(CONFIDENCE_EDGES) + 1)] * 2)


@pytest.fixture(autouse=True)
def _emulated(monkeypatch):
    emulate_graphs(monkeypatch)


def make(spec=TINY, group=None, ops=None, **settings):
    return make_runner(spec, ops or CpuOps(1), group, **SIZES | settings)


def start(runner, has_graphs):
    runner.model.ops.capturable = runner.model.group.capturable = has_graphs
    runner.model.ops.record = lambda run: (run(), None)  # the CPU's own replays have other tests
    return Requests(runner, len(SAMPLINGS), 64)


def decode(requests, num_steps=8, answers=None):
    """Each step's verdicts and drafts, for requests that come in any company.

    If their `answers` are known, they also get drafts whose right path lies behind a wrong one.
    """
    chance, runner, results = random.Random(0), requests.runner, []
    for seq_id, sampling in enumerate(SAMPLINGS):
        requests.admit(seq_id, chance.choices(range(200), k=3 + seq_id), sampling)
        requests.read_prompt(seq_id)
    for step in range(num_steps):
        chunks, orders = [], []
        for seq_id in chance.sample(range(3), 1 + step % 3):
            chunks.append(Chunk(seq_id, 1, True, 4))
            if answers and chance.random() < 0.6:
                first, second = answers[seq_id][len(requests.token_ids(seq_id)) :][:2]
                tree = [first ^ 1, second, first, second], [-1, 0, -1, 2]
                chunks[-1] = requests.decode(
                    seq_id, *[tree[0][2:]] if runner.is_recurrent else tree
                )
            cutoff = chance.choice([0, 0.2]) * (not runner.is_recurrent)
            orders.append(DraftOrder(seq_id, chance.randint(1, 3), (), EVEN_CHANCES, (), cutoff))
        results.append(requests.execute(Plan(chunks=chunks, orders=orders))[:2])
    return results


def compare_with_eager_steps(load):
    eager = start(load(), False)
    decode(eager, 0)
    for _ in range(24):
        eager.step([eager.decode(seq_id) for seq_id in range(3)])
    answers = [list(eager.token_ids(seq_id)) for seq_id in range(3)]
    expected, graphed = decode(eager, answers=answers), start(load(), True)
    assert decode(graphed, answers=answers) == expected
    assert graphed.runner.graphs
    assert sum(len(each.token_ids) > 2 for verdicts, _ in expected for each in verdicts) > 3
    return graphed.runner


def test_a_replay_keeps_the_numbers_and_the_addresses_of_its_capture():
    x, out = torch.zeros(2), torch.zeros(2)
    state = {"factor": 2, "term": torch.ones(2)}
    replay = capture(lambda: out.copy_(state["factor"] * x + state["term"]))
    x.fill_(10)
    first_term, state["factor"], state["term"] = state["term"], 3, torch.zeros(2)
    replay()
    assert out.tolist() == [21, 21]
    del first_term
    with pytest.raises(CaptureError, match="freed"):
        replay()


@pytest.mark.parametrize(
    "launch",
    [torch.Tensor.tolist, torch.nonzero, lambda x: bool(x[0]), lambda x: x + torch.tensor([1, 2])],
)
def test_a_capture_cannot_use_the_host(launch):
    x = torch.ones(2)
    with pytest.raises(CaptureError):
        capture(lambda: launch(x))


@pytest.mark.parametrize("kind", [Eagle, Medusa, DSpark])
def test_a_heads_chains_and_trees_are_those_of_eager_steps(tmp_path, kind):
    config = EngineConfig(**save_random_pair(tmp_path, kind)[2], **SIZES)
    compare_with_eager_steps(lambda: load_runner(resolve(config, False)[0].target, Group(), 1))


def test_recurrent_states_are_committed_in_graphs():
    compare_with_eager_steps(lambda: make(TINY_KINDS["delta net"]))


def test_two_ranks_sample_and_draft_in_graphs():
    on_ranks(2, lambda group: compare_with_eager_steps(lambda: make(group=group, **MTP)))


def test_passes_that_outgrow_the_graphs_of_sampling_are_sampled_eagerly(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_EPILOGUE_TOKENS", 2)
    compare_with_eager_steps(lambda: make(**MTP))


def test_a_value_that_is_frozen_at_capture_changes_the_text(monkeypatch):
    """The sampler takes from the host whether any request has a temperature."""
    sample_batch = Sampler.sample_batch

    def sample_by_the_host(sampler, logits, batch, truncation):
        if not any(each.sampling.temperature for each in sampler._table.sequences.values()):
            batch.temperature.zero_()
        return sample_batch(sampler, logits, batch, truncation)

    monkeypatch.setattr(Sampler, "sample_batch", sample_by_the_host)
    expected = decode(start(make(), False))
    assert decode(start(make(), True)) != expected
    monkeypatch.setattr(graphs, "open_pool", lambda device: None)  # only pads, and runs the Python
    assert decode(start(make(), True)) == expected


@pytest.mark.parametrize("spec", [TINY, TINY_KINDS["delta net"]], ids=["plain", "recurrent"])
def test_a_draft_models_drafts_are_those_of_eager_passes(spec):
    def draft(use_graphs):
        runner = make(spec)
        runner.allocate(dict.fromkeys(runner.caches.groups, 32), use_graphs)
        model, chance = DraftModel(runner), random.Random(0)
        prompts = [chance.choices(range(200), k=length) for length in (3, 5, 14)]
        model.execute(
            DraftPlan(
                admitted=[Admission(i, x, len(x), SAMPLINGS[i], 64) for i, x in enumerate(prompts)]
            )
        )
        for _ in range(6):
            orders = [DraftOrder(seq_id, chance.randint(0, 4)) for seq_id in range(3)]
            committed = [(i, chance.choices(range(200), k=chance.randint(1, 2))) for i in range(3)]
            yield from model.execute(DraftPlan(committed=committed, orders=orders)).drafts

    expected = list(draft(False))
    assert list(draft(True)) == expected
    assert len(expected) > 10


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are compiled here")
def test_tritons_launches_replay_to_the_same_tokens():
    def run(requests):
        requests.admit(0, [5, 6], SAMPLINGS[1])
        chunks = [requests.prefill(0, 2), Chunk(0, 1, True, 1)]
        results = [requests.step([chunk], depth=2) for chunk in chunks]
        return [each.token_ids for result in results for each in (*result.verdicts, *result.drafts)]

    runner = make(ops=triton_ops("cpu"), max_num_seqs=1, max_num_batched_tokens=2, **MTP)
    assert run(start(runner, True)) == run(start(make(**MTP), False))


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("sampling", SAMPLINGS[:2], ids=["greedy", "truncated"])
def test_a_speculating_step_makes_four_launches_beside_its_graphs(sampling, depth):
    """The head's inputs, the reset of its depth, and the copies of verdicts and of drafts."""
    requests = start(make(**MTP), True)
    for seq_id in (0, 1):
        requests.admit(seq_id, [5, 6, 7], sampling)
        requests.read_prompt(seq_id)
    for _ in range(3):
        with count_launches() as counts:
            result = requests.step([Chunk(seq_id, 1, True, depth) for seq_id in (0, 1)], depth)
    assert [each.num_drafted for each in result.verdicts] == [depth, depth]
    assert counts == {"eager": 4, "replays": 2 + 2 * depth}


def test_the_collector_is_off_during_every_capture_and_on_afterwards(monkeypatch):
    states = []

    def note_and_capture(launch):
        states.append(gc.isenabled())
        return launch

    monkeypatch.setattr(graphs, "open_pool", lambda device: note_and_capture)
    start(make(**MTP), True)
    assert set(states) == {False}
    assert gc.isenabled()


def test_enforce_eager_leaves_neither_graphs_nor_replays():
    runner = make(enforce_eager=True)
    runner.model.ops.capturable = True
    runner.allocate({0: 4})
    assert not runner.graphs
    assert not runner.replays.enabled


def test_under_batch_invariance_a_requests_truncation_ignores_its_company():
    def widths(group, **settings):
        runner, seen = make(group=group, **settings), set()
        truncate = runner.model.ops.truncate
        runner.model.ops.truncate = lambda x, *rest: (seen.add(x.shape[1]), truncate(x, *rest))
        decode(start(runner, False))
        return seen

    assert on_ranks(2, widths)[0] == {2 * SAMPLINGS[1].top_k, TINY.vocab_size}
    assert on_ranks(2, lambda group: widths(group, batch_invariant=True))[0] == {TINY.vocab_size}


def test_padding_sets_no_node_of_the_first_rows_draft():
    requests = start(make(**MTP), True)
    for seq_id in range(3):
        requests.admit(seq_id, [5, 6, 7 + seq_id], Sampling(1.0, seed=seq_id))
    drafts = requests.step([requests.prefill(seq_id, 3) for seq_id in range(3)], depth=3).drafts
    in_table = requests.runner.table.tensors.draft_ids[:3, :3].tolist()
    assert in_table == [draft.token_ids for draft in drafts]
