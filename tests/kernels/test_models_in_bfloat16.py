"""Whole models on the Triton kernels, in the precision that a GPU serves in."""

import pytest
import torch

from specray.protocol.jobs import Sampling
from specray.synthetic.models import TINY, make_runner
from specray.synthetic.shapes import TINY_KINDS
from specray.worker.checks.requests import Requests
from specray_kernels.reference import ReferenceOps
from tests.support.backends import triton_ops

KINDS = {"llama": TINY, **TINY_KINDS}
SETTINGS = {"dtype": "bfloat16", "max_model_len": 80, "max_num_seqs": 2, "enforce_eager": True}
CHOOSING = "sparse latent attention", "gpt-oss"  # rounding may change their experts or keys


def read_prompt(spec, ops):
    """The log-probabilities of all tokens at each position, from a chunk and then one token."""
    runner = make_runner(spec, ops, **SETTINGS)
    size = 66 if runner.is_recurrent else 10  # enough for a chunked scan, or to leave keys out
    requests = Requests(runner, 1, size + 2)
    sampling = Sampling(logprobs=spec.vocab_size, prompt_logprobs=True)
    requests.admit(0, range(0, 3 * (size + 1), 3), sampling)
    requests.step([requests.prefill(0, size)])
    (verdict,) = requests.step([requests.prefill(0, 1)]).verdicts
    positions = [*verdict.prompt_logprobs, *verdict.logprobs]
    return torch.tensor([[value for _, value in sorted(each.top)] for each in positions])


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_in_bfloat16_is_as_near_to_float32_as_the_reference_in_bfloat16(device, kind):
    exact = read_prompt(KINDS[kind], ReferenceOps(device))
    errors, allowed = (
        (read_prompt(KINDS[kind], ops) - exact).norm(dim=1)
        for ops in (triton_ops(device, torch.bfloat16), ReferenceOps(device, torch.bfloat16))
    )
    ratios = errors / allowed.clamp(min=allowed.median())
    assert 0.5 < ratios.median() < 1.5
    assert kind in CHOOSING or ratios.max() < 4
