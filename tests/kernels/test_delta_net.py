"""The gated delta net against the reference, which tests/models checks against transformers."""

import pytest
import torch
from torch.testing import assert_close

from specray_kernels.reference import ReferenceOps
from tests.support.delta_net import make_inputs, make_net, make_ragged, make_states, run_pass

SHAPES = [(2, 4, 16, 16), (1, 3, 12, 20), (1, 2, 128, 128)]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pass_leaves_the_states_alone_and_a_commit_replays_the_kept_tokens(ops, shape):
    net, counts, num_kept = make_net(*shape), [1, 5, 9, 2, 0], [1, 2, 9, 0, 0]
    inputs, states = make_inputs(net, sum(counts) + 1), make_states(net, 6)
    ragged = make_ragged(counts, [4, 0, 3, 1, 0], padding=1)
    expected_states = states.clone()
    expected = run_pass(ReferenceOps(), net, inputs, expected_states, ragged, num_kept)
    result = run_pass(ops, net, inputs, states, ragged, num_kept)
    assert_close((result[:-1], states), (expected[:-1], expected_states), atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_rolled_back_drafts_give_the_bits_of_decoding_token_by_token(cpu_ops, shape):
    net = make_net(*shape)
    inputs, first = make_inputs(net, 24), make_states(net, 1)
    results = []
    for num_run, num_kept in [(1, 1), (5, 2), (24, 24)]:
        states, rows = first.clone(), []
        for start in range(0, 24, num_kept):
            part = [x[start : start + num_run] for x in inputs]
            ragged = make_ragged([len(part[0])], [0])
            rows.append(run_pass(cpu_ops, net, part, states, ragged, [num_kept])[:num_kept])
        results.append((torch.cat(rows), states))
    assert_close(results[1:], [results[0]] * 2, atol=0, rtol=0)
