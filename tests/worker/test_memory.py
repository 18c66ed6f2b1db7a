"""The reserve against the bytes of the worst steps, at published shapes, on meta tensors."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from specray.engine.sizing import count_logit_rows
from specray.inspection.footprint import Footprint
from specray.models.parallel import Group
from specray.models.specs.heads import DFlashSpec, EagleSpec, MedusaSpec, MtpSpec
from specray.protocol.drafts import ChanceTable, Distribution, Draft, DraftOrder, confidence_bin
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, Chunk, DraftPlan, Plan
from specray.synthetic.models import LLAMA_70B, TINY, llama, make_runner, vary
from specray.synthetic.shapes import PUBLISHED
from specray.worker import memory
from specray.worker.checks.requests import Requests
from specray.worker.drafters import vocabulary
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.grammar import Grammars, allow_all
from specray.worker.target import Target
from specray_kernels.reference import ReferenceOps, attention
from tests.support.attention import make_heads, stored_batch
from tests.support.backends import triton_ops
from tests.support.live_bytes import counting_bytes

QWEN = llama("Qwen3-8B", 2, 4096, 12288, 32, 8, 151_669)
SMALL_QWEN = llama("Qwen3-0.6B", 2, 1024, 3072, 16, 8, 151_669)
LLAMA, WITH_MTP = vary(LLAMA_70B, [0, 0]), vary(QWEN, experts=True, mtp=True)
EAGLE = EagleSpec("", None, vary(LLAMA, [0]), 0, 32_000, (0, 1, 1))
BLOCKS = DFlashSpec("", None, QWEN, 0, 151_669, (0, 1), 16, 9, False, (False,) * 2, 1, 1, 0)
EVERYTHING = Sampling(
    0.7, 0, 0.9, repetition_penalty=1.1, logit_bias=((1, 1.0),), logprobs=20, grammar="any"
)
FP8_INVARIANT = {"batch_invariant": True, "fp8_products": True}
NUM_TOKENS, CONTEXT = 2048, 8192

CASES = {
    "plain": (QWEN, {}),
    "rejection": (QWEN, {"rejection": True}),
    "eager": (QWEN, {"enforce_eager": True, "kv_cache_dtype": "fp8"}),
    "invariant fp8": (QWEN, {"quantization": "fp8", "options": FP8_INVARIANT}),
    "reference samplers": (QWEN, {"replaced": ("truncate", "sample")}),
    "draft model": (SMALL_QWEN, {"drafts": True}),
    "block drafter": (QWEN, {"head": BLOCKS, "max_num_seqs": 256}),
    "medusa": (QWEN, {"head": MedusaSpec("", None, QWEN, 0, 4, 1)}),
    "mtp": (WITH_MTP, {"head": MtpSpec("", None, WITH_MTP, 0), "num_ranks": 2}),
    "eagle": (LLAMA, {"head": EAGLE, "num_ranks": 4}),
} | {spec.name: (spec, {}) for spec in PUBLISHED if spec.name != "DeepSeek-V3"}


def load(spec, num_ranks=1, replaced=(), options=(), **settings):
    """Rank 0, whose collectives move nothing."""
    ops = triton_ops("meta", torch.bfloat16, **dict(options))
    ops.capturable = not replaced
    vars(ops).update({name: getattr(ops.reference(), name) for name in replaced})
    collectives = dict.fromkeys(["allreduce", "_allgather_base"], lambda *arguments: None)
    nccl = SimpleNamespace(name=lambda: "nccl", **collectives)
    group = Group(0, num_ranks, nccl) if num_ranks > 1 else Group()
    sizes = {"max_num_batched_tokens": NUM_TOKENS, "max_model_len": CONTEXT}
    ids = torch.empty(EAGLE.draft_vocab_size, dtype=torch.int64, device="meta")
    with mock.patch.object(vocabulary, "_read_target_ids", return_value=ids):
        return make_runner(spec, ops, group, **sizes, **settings)


def allow_anything(grammars, admission):
    size = grammars._spec.vocab_size
    return SimpleNamespace(
        masks=lambda draft: allow_all(1 + len(draft.token_ids if draft else ()), size),
        mask_after=lambda token_ids: allow_all(1, size)[0],
        commit=lambda token_ids: None,
        forced=(),
        error="",
    )


def run_target(runner):
    """Full batches that ask for everything: with a prompt's end, then in the largest graph."""
    execute, settings = Target(runner).execute, runner.settings
    count, sequences = settings.max_num_seqs, runner.table.sequences
    admitted = [Admission(i, [1], 1, EVERYTHING, CONTEXT) for i in range(1, count)]
    length = CONTEXT - 64

    def decode(seq_id, num_nodes):
        draft = Draft(seq_id, len(sequences[seq_id].token_ids), [1] * num_nodes)
        if settings.rejection:
            draft = draft._replace(distributions=[Distribution([1], [1.0])] * num_nodes)
        elif not runner.is_recurrent:
            draft = draft._replace(parents=[-1] * num_nodes)
        return Chunk(seq_id, 1, True, num_nodes, draft)

    each = count_logit_rows(count) // count
    num_read = NUM_TOKENS - each * (count - 1)
    prompt = Admission(0, [1] * length, length, EVERYTHING, CONTEXT, length - num_read)
    execute(Plan(admitted=[prompt, *admitted]))
    orders = [DraftOrder(i, 4) for i in range(count)]
    chunks = [*(decode(i, each - 1) for i in range(1, count)), Chunk(0, num_read, True)]
    execute(Plan(chunks=chunks, orders=orders))
    execute(Plan(chunks=[decode(i, min(each, 512 // count) - 1) for i in range(count)]))
    few = [Admission(i, [1], 1, Sampling(0.7, 0, 0.9), CONTEXT) for i in range(1, 5)]
    execute(Plan(range(1, 5), few))
    execute(Plan(chunks=[decode(i, 31) for i in range(1, 5)], orders=orders[1:5]))
    scored = prompt._replace(sampling=EVERYTHING._replace(prompt_logprobs=True), num_computed=0)
    execute(Plan([0], [scored], chunks=[Chunk(0, each * count, False)]))


def run_draft_model(runner):
    execute, count = DraftModel(runner).execute, runner.settings.max_num_seqs
    length, each = NUM_TOKENS // count, count_logit_rows(count) // count
    admitted = [Admission(i, [i] * length, length, EVERYTHING, CONTEXT) for i in range(count)]
    execute(DraftPlan(admitted=admitted, orders=[DraftOrder(i, 2) for i in range(count)]))
    committed = [(i, [2] * (512 // count)) for i in range(count)]  # these fill the largest graph
    execute(DraftPlan(committed=committed, orders=[DraftOrder(i, 2) for i in range(count)]))
    chances = ChanceTable(*[[0.5] * (confidence_bin(1.0) + 1)] * 2)
    ahead = [DraftOrder(i, 2, (), chances, assumed=[1] * (each - 1)) for i in range(count)]
    assert len(execute(DraftPlan(orders=ahead, num_branches=each)).drafts) == each * count


@functools.cache
def measure(name):
    spec, settings = CASES[name]
    settings = dict(settings)
    run = run_draft_model if settings.pop("drafts", False) else run_target
    with counting_bytes() as live, mock.patch.object(Grammars, "start", allow_anything):
        runner = load(spec, **settings)
        loaded, reserve = live.now, memory.profile_peak(runner)
        live.reset_peak()
        block_bytes = runner.caches.count_block_bytes()
        runner.allocate(dict.fromkeys(block_bytes, 1024))
        run(runner)
        used = live.peak + live.pooled - loaded - 1024 * sum(block_bytes.values())
    footprint = Footprint(runner.settings, 2, runner.model.group.size)
    return SimpleNamespace(
        used=used,
        reserve=reserve,
        estimate=footprint.count_peak(),
        block_bytes=block_bytes,
        estimated_block_bytes=footprint.count_blocks(),
    )


@pytest.mark.parametrize("name", CASES)
def test_the_reserve_covers_the_worst_steps_and_little_more(name):
    found = measure(name)
    assert found.used <= found.reserve <= 1.5 * found.used


@pytest.mark.parametrize("name", [name for name in CASES if name != "reference samplers"])
def test_inspect_estimates_what_a_worker_reports(name):
    found = measure(name)
    assert 0.9 <= found.estimate / found.reserve <= 1.5
    assert found.estimated_block_bytes == found.block_bytes


def test_the_profile_runs_on_real_data_and_leaves_no_trace_in_the_text():
    def generate(profiled):
        spec = vary(TINY, mtp=True)
        sizes = {"max_model_len": 24, "max_num_seqs": 3, "max_num_batched_tokens": 40}
        head = MtpSpec("", None, spec, 0)
        runner = make_runner(spec, ReferenceOps(), head=head, rejection=True, **sizes)
        if profiled:
            with counting_bytes():
                memory.profile_peak(runner)
        requests = Requests(runner, 1, 24)
        requests.admit(0, [1, 2, 3], Sampling())
        requests.read_prompt(0)
        for _ in range(4):
            requests.step([requests.decode(0)])
        return requests.token_ids(0)

    assert generate(profiled=True) == generate(profiled=False)


def test_the_reference_scores_a_long_prompt_in_slabs(monkeypatch):
    heads = make_heads(4, 2, 16, 0)
    qkv, cache, ragged = stored_batch(heads, [(0, 50), (3, 2)], 16)
    whole = attention.attend(qkv, heads, cache, ragged, None)
    pairs, contexts = [], attention._contexts

    def count_pairs(*arguments):
        for each in contexts(*arguments):
            pairs.append(each[-1].numel())
            yield each

    monkeypatch.setattr(attention, "_MAX_PAIRS", 400)
    monkeypatch.setattr(attention, "_contexts", count_pairs)
    torch.testing.assert_close(attention.attend(qkv, heads, cache, ragged, None), whole)
    assert max(pairs) <= 400 < sum(pairs)
