"""The GPU path as a whole: the engine on Triton kernels, graphs, and several ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from specray.assembly import build_engine
from specray.engine.sizing import CacheSize
from specray.models.parallel import Group
from specray.models.specs.heads import MtpSpec
from specray.protocol.caches import RECURRENT, MemoryReport
from specray.protocol.drafts import Draft
from specray.protocol.executor import InlineExecutor
from specray.protocol.jobs import Job, Sampling, Speculation
from specray.protocol.plans import Admission, BlockUpdate, Chunk, Plan
from specray.resolved import ResolvedConfig
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.synthetic.models import TINY, make_runner, vary
from specray.synthetic.shapes import TINY_KINDS
from specray.worker.batch import Segments
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.target import Target
from specray_kernels.reference import ReferenceOps
from tests.support.attention import make_batch, make_heads, make_rope
from tests.support.backends import OnDevice, triton_ops
from tests.support.costs import roofline

SMALL = {"block_size": 4, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 24}
SAMPLINGS = [
    Sampling(),
    Sampling(0.5, top_k=20, top_p=0.9, seed=1),
    Sampling(0.8, seed=2, frequency_penalty=0.5, logit_bias=((7, 1.0),), logprobs=2),
]


def add_request(runner, seq_id, token_ids, block_ids):
    sequence = runner.table.add(Admission(seq_id, token_ids, len(token_ids), Sampling(), 64))
    runner.table.write_blocks(BlockUpdate(seq_id, 0, 0, block_ids))
    return sequence


def generate(ops, group=None, num_drafted=3, use_graphs=None, max_tokens=7, spec=TINY, **settings):
    """The tokens of a batch of three, and how many draft tokens were accepted."""
    target = make_runner(spec, ops, group, **SMALL, **settings)
    draft = make_runner(spec, ops, drift=0.2, **SMALL, **settings)
    size = CacheSize(160, dict.fromkeys(target.caches.groups, 40))
    for runner in (target, draft):
        runner.allocate(size.num_blocks, use_graphs)
    client = DraftModelClient(64, 4)
    client.attach(0, InlineExecutor(DraftModel(draft).execute))
    config = ResolvedConfig(target.settings, draft.settings, Speculation(), None, 0)
    report = MemoryReport("", 0, 0, target.caches.count_block_bytes())
    executor = InlineExecutor(Target(target).execute)
    engine = build_engine(config, executor, report, size, roofline(), client)
    for i, sampling in enumerate(SAMPLINGS):
        prompt = list(range(i, 9 * i + 3))
        engine.add(Job(str(i), prompt, max_tokens, sampling, Speculation(("draft",), num_drafted)))
    tokens, num_accepted = {"0": [], "1": [], "2": []}, 0
    while engine.has_work:
        for output in engine.step():
            tokens[output.id] += output.token_ids
            num_accepted += output.num_accepted
    return tokens, num_accepted


def test_a_tiny_model_speculates_to_the_references_plain_tokens(device):
    spec = TINY if device == "cuda" else vary(TINY, [0])  # the interpreter is slow
    tokens, num_accepted = generate(triton_ops(device), spec=spec)
    assert tokens == generate(ReferenceOps(device), num_drafted=0, spec=spec)[0]
    assert num_accepted > 5


@pytest.mark.parametrize("kind", TINY_KINDS)
def test_each_kind_of_layer_verifies_a_draft_as_the_reference_does(device, kind):
    def verify(ops):
        runner = make_runner(TINY_KINDS[kind], ops, **SMALL)
        runner.allocate(dict.fromkeys(runner.caches.groups, 4))
        target, sampling = Target(runner), Sampling(logit_bias=((7, 50.0),), logprobs=1)
        admitted = [Admission(0, list(range(11)), 11, sampling, 20)]
        blocks = [
            BlockUpdate(0, x, 0, [0] if x == RECURRENT else [2, 0, 3, 1])
            for x in runner.caches.groups
        ]
        chunk = Chunk(0, 11, True, 3, Draft(0, 11, [7, 7, 2]))
        plans = Plan([], admitted, blocks, [], [chunk]), Plan(chunks=[Chunk(0, 1, True)])
        return [x.logprob for plan in plans for x in target.execute(plan).verdicts[0].logprobs]

    assert_close(verify(triton_ops(device)), verify(ReferenceOps(device)), atol=2e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", TINY_KINDS)
def test_each_kind_of_layer_speculates_through_graphs_to_the_references_plain_tokens(kind):
    settings = {"spec": TINY_KINDS[kind], "max_tokens": 20}
    tokens, num_accepted = generate(triton_ops("cuda"), **settings)
    assert tokens == generate(ReferenceOps("cuda"), num_drafted=0, **settings)[0]
    assert num_accepted > 5


def test_the_rejection_rule_decides_as_the_references_does(device):
    settings = {"rejection": True, "spec": vary(TINY, [5]), "max_tokens": 5}
    assert generate(triton_ops(device), **settings) == generate(ReferenceOps(device), **settings)


def test_a_head_on_a_quantized_target_with_experts_drafts_as_the_references_does(device):
    spec = vary(TINY, [0], experts=True, mtp=True)
    settings = {"head": MtpSpec("", None, spec, 0), "quantization": "int4", **SMALL}
    logits = []
    for ops, use_graphs in [(triton_ops(device), True), (ReferenceOps(device), False)]:
        runner = make_runner(spec, ops, **settings)
        runner.allocate({0: 3}, use_graphs)
        sequence = add_request(runner, 0, [5, 6, 7, 8, 9, 3, 3], [2, 0, 1])
        runner.forward(Segments.of((sequence.row, 0, 5, 1)))
        passes = [
            runner.draft(i, Segments.of((sequence.row, 5 + i, 1, 1)))[1].clone() for i in (0, 1)
        ]
        logits.append(passes)
    assert_close(*logits, atol=1e-4, rtol=0)


def test_a_tree_is_verified_as_the_reference_verifies_it(device):
    results = []
    for ops in (triton_ops(device), ReferenceOps(device)):
        runner = make_runner(vary(TINY, [3, 0]), ops, **SMALL)
        runner.allocate({0: 4, 3: 4})
        target, sampling = Target(runner), Sampling(logit_bias=((7, 50.0),), logprobs=1)
        admitted = [Admission(0, [5, 6], 2, sampling, 20)]
        blocks = [BlockUpdate(0, group, 0, [2, 0, 1]) for group in (0, 3)]
        tree = Draft(0, 2, [1, 7, 7, 2, 7], parents=[-1, -1, 0, 1, 1])
        first = target.execute(Plan([], admitted, blocks, [], [Chunk(0, 2, True, 5, tree)]))
        second = target.execute(Plan(chunks=[Chunk(0, 1, True)]))
        assert first.verdicts[0].token_ids == [7, 7, 7]
        results.append([each.logprob for r in (first, second) for each in r.verdicts[0].logprobs])
    assert_close(*results, atol=1e-4, rtol=0)


def test_the_engine_gives_the_same_tokens_through_graphs():
    from specray_kernels.cpu import CpuOps

    settings = {"ops": CpuOps(1), "max_tokens": 40}
    assert generate(use_graphs=True, **settings) == generate(use_graphs=False, **settings)


def test_one_padded_graph_serves_any_mix_of_lengths(device):
    eager, replayed = (make_runner(TINY, triton_ops(device), **SMALL) for _ in range(2))
    for runner, use_graphs in [(eager, False), (replayed, True)]:
        runner.allocate({0: 16}, use_graphs)
        for layer in runner.caches.buffers:
            layer.fill_(torch.nan)
        for i in range(3):
            add_request(runner, i, list(range(i, 200, 13)), list(range(i, 16, 3)))
    lengths = [0, 0, 0]
    for counts in [(2, 2, 3), (5, 0, 0), (1, 4, 1), (1, 1, 1), (0, 1, 7)]:
        segments = Segments.of(*[(i, lengths[i], n, min(n, 3)) for i, n in enumerate(counts) if n])
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
        assert_close(replayed.forward(segments)[1], eager.forward(segments)[1], atol=1e-4, rtol=0)
    assert_close(replayed.caches.buffers, eager.caches.buffers, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("num_multiprocessors", [0, 8], ids=["whole", "split"])
def test_attention_in_16_bits_at_an_8b_models_head_size(device, dtype, num_multiprocessors):
    heads, rope = make_heads(8, 2, 128), make_rope(128)
    qkv, cache, ragged = make_batch(heads, [(640, 5), (127, 1), (0, 40)], 16)
    qkv, cache = qkv.to(dtype), cache.to(dtype)
    ops = triton_ops(device, dtype)
    ops.chip = ops.chip._replace(num_multiprocessors=num_multiprocessors)
    results = []
    for each in (OnDevice(ops), ReferenceOps("cpu", dtype)):
        own_qkv, own_cache = qkv.clone(), cache.clone()
        each.rope_store(own_qkv, heads, rope, own_cache, ragged)
        results.append(each.attention(own_qkv, heads, own_cache, ragged))
    assert_close(*results, atol=4 * torch.finfo(dtype).eps, rtol=4 * torch.finfo(dtype).eps)


@pytest.mark.gpu
def test_nccl_collectives_replay_inside_a_graph():
    """With one rank, so that one GPU will do; a Group of one would skip its collectives."""
    group = Group.connect(dist.HashStore(), 0, 1, "127.0.0.1", "nccl")
    x, graph = torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()

    def run():
        doubled = 2 * x
        group._backend.allreduce([doubled]).wait()
        return group.gather(doubled)[0]

    run()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = run()
    x.fill_(3)
    graph.replay()
    assert group.capturable
    assert result.tolist() == [6] * 64


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_in_two_processes_give_one_ranks_tokens(device, tmp_path):
    """Over NCCL with two GPUs; otherwise over Gloo, since NCCL refuses two ranks on a GPU."""
    program = f"import {__name__} as m, sys; m.run_rank(int(sys.argv[1]), *sys.argv[2:])"
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    ranks = [
        subprocess.Popen(
            [*command, rank, device, tmp_path / "store"], cwd=root, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        printed = [rank.communicate(timeout=240)[0].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    expected, _ = generate(ReferenceOps(device), num_drafted=0)
    assert all(f"tokens: {expected}" in each for each in printed)


def run_rank(rank, device, store):
    backend = "gloo"
    if device == "cuda" and torch.cuda.device_count() > 1:
        torch.cuda.set_device(rank)
        backend = "nccl"
    group = Group.connect(dist.FileStore(store), rank, 2, "127.0.0.1", backend)
    ops = triton_ops(device) if device == "cuda" else ReferenceOps()
    print("tokens:", generate(ops, group)[0], flush=True)
