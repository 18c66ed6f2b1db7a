"""Prompts, which the Triton back end runs chunk by chunk, beside requests with few tokens."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from specray_kernels.reference import ReferenceOps
from tests.support.backends import OnDevice, triton_ops
from tests.support.delta_net import make_inputs, make_net, make_ragged, make_states, run_pass

TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2}


def check(device, net, inputs, counts, num_kept):
    """One padding token, which holds NaN, must follow those of the requests."""
    for tensor in inputs:
        tensor[-1] = torch.nan
    ragged = make_ragged(counts, torch.randperm(len(counts)).tolist(), padding=1)
    states, dtype = make_states(net, len(counts)), inputs[0].dtype
    expected_states, tolerance = states.clone(), TOLERANCES[dtype]
    expected = run_pass(ReferenceOps(), net, inputs, expected_states, ragged, num_kept)
    result = run_pass(OnDevice(triton_ops(device, dtype)), net, inputs, states, ragged, num_kept)
    assert_close(result[:-1], expected[:-1], atol=tolerance, rtol=tolerance)
    assert_close(states, expected_states, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("shape", "dtype", "counts", "num_kept"),
    [
        # Two prompts start their chunks in one window, and a third starts with a window.
        ((1, 2, 12, 20), torch.float32, [1, 66, 0, 75, 2, 65, 0], [1, 66, 0, 70, 1, 2, 0]),
        ((2, 2, 128, 128), torch.float16, [3, 70], [2, 67]),
    ],
)
def test_prompts_share_a_batch_with_drafts(device, shape, dtype, counts, num_kept):
    net = make_net(*shape)
    check(device, net, [x.to(dtype) for x in make_inputs(net, sum(counts) + 1)], counts, num_kept)


def test_a_decay_that_wipes_the_state_leaves_the_weak_ones_beside_it_exact(device):
    net = dataclasses.replace(make_net(1, 1, 16, 16), decay_rates=torch.tensor([30.0]))
    qkvz, ba = make_inputs(net, 71)
    ba[:, 1] -= 6
    ba[2::9, 1] = 1e4
    check(device, net, [qkvz, ba], [70], [70])


def test_a_prompt_that_repeats_one_token_without_decay_stays_accurate(device):
    net = dataclasses.replace(make_net(1, 1, 16, 16), decay_rates=torch.zeros(1))
    qkvz, ba = (x.half().repeat(71, 1) for x in make_inputs(net, 1))
    ba[:, 0] = 8
    check(device, net, [qkvz, ba], [70], [70])
