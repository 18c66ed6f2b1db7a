"""What tests/worker/test_graphs.py can only emulate: CUDA's own capture, and pinned copies."""

import pytest
import torch

from specray.models.specs.heads import MtpSpec
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Chunk
from specray.synthetic.models import TINY, make_runner, vary
from specray.worker.checks.requests import Requests
from tests.support.backends import triton_ops

pytestmark = pytest.mark.gpu

SPEC = vary(TINY, [5, 0], mtp=True)
SIZES = {"block_size": 4, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 24}
SAMPLINGS = [Sampling(), Sampling(0.8, top_k=20, top_p=0.9, seed=1)]


def speculate(ops, **settings):
    """The runner, and each step's tokens and drafts."""
    runner = make_runner(SPEC, ops, head=MtpSpec("", None, SPEC, 0), **SIZES, **settings)
    requests, seen = Requests(runner, len(SAMPLINGS), 64), []
    for seq_id, sampling in enumerate(SAMPLINGS):
        requests.admit(seq_id, [5, 6, 7 + seq_id], sampling)
        requests.read_prompt(seq_id)
    for _ in range(10):
        result = requests.step([Chunk(seq_id, 1, True, 3) for seq_id in (0, 1)], depth=3)
        seen += [each.token_ids for each in (*result.verdicts, *result.drafts)]
    return runner, seen


def test_graphs_pass_their_check_and_give_the_tokens_and_drafts_of_eager_steps():
    runner, seen = speculate(triton_ops("cuda"), checks_at_start=True)
    assert [check.problem for check in runner.checks.results] == [None] * 5
    assert runner.graphs
    assert seen == speculate(triton_ops("cuda"), enforce_eager=True)[1]


def test_after_a_ruined_capture_eager_steps_run_and_other_graphs_can_be_captured():
    ops, stream = triton_ops("cuda"), torch.cuda.current_stream()
    accept = ops.accept

    def wait_and_accept(table, batch, sampled):
        sampled.tolist()
        return accept(table, batch, sampled)

    ops.accept = wait_and_accept
    runner, seen = speculate(ops, checks_at_start=True)
    (line,) = runner.checks.fallbacks
    assert line.startswith("the graph capture raised")
    assert torch.cuda.current_stream() == stream
    assert seen == speculate(triton_ops("cuda"))[1]
