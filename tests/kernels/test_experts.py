"""Routing and the experts' MLPs, against the reference."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from specray_kernels import Experts, Routing
from specray_kernels.quantized import BITS, join
from specray_kernels.reference import ReferenceOps
from tests.support.weights import make_weight

REFERENCE = ReferenceOps()
ROUTINGS = {
    "softmax": Routing(3, "softmax", False),
    "renormalized": Routing(10, "softmax", True),
    "sigmoid": Routing(2, "sigmoid", True, 2.5),
    "groups": Routing(5, "sigmoid", True, 2.5, num_groups=6, top_k_groups=2),
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_chooses_and_weighs_as_the_reference_does(ops, name):
    routing, logits = ROUTINGS[name], torch.randn(6, 72) * 2
    if routing.scoring == "sigmoid":
        routing = replace(routing, bias=torch.randn(72) - 1)
    assert_close(ops.route(logits, routing), REFERENCE.route(logits, routing))


@pytest.mark.parametrize("name", ROUTINGS)
def test_the_lowest_id_wins_a_tie_and_padding_gets_valid_ids(any_ops, name):
    logits = torch.tensor([[0.0], [torch.nan]]).repeat(1, 72)
    _, ids = any_ops.route(logits, ROUTINGS[name])
    assert ids[0].tolist() == list(range(ROUTINGS[name].top_k))
    assert set(ids[1].tolist()) <= set(range(72))


def make_experts(format, has_bias):
    """A function that packs the same five experts for any back end."""
    stacks = [
        join([make_weight(format, *shape) for _ in range(5)], torch.stack)
        for shape in [(2 * 38, 70), (70, 38, 3)]
    ]
    biases = [torch.randn(stack.shape[:2]) if has_bias else None for stack in stacks]
    activation = "gpt_oss" if has_bias else "silu"
    return lambda ops: Experts(*map(ops.pack, stacks, biases), activation)


def make_choices(num_tokens):
    """Expert 3 is never chosen."""
    ids = (torch.rand(num_tokens, 5) + torch.tensor([0.5, 0, 0, -1, 0])).topk(2).indices
    return torch.randn(num_tokens, 70) / 8, torch.rand(num_tokens, 2), ids.int()


@pytest.mark.parametrize("format", [None, *BITS])
@pytest.mark.parametrize(("num_tokens", "has_bias"), [(1, False), (7, True), (150, False)])
def test_each_token_gets_the_weighted_sum_of_its_experts(ops, format, num_tokens, has_bias):
    pack, (x, *choices) = make_experts(format, has_bias), make_choices(num_tokens)
    expected = REFERENCE.mix_experts(x, pack(REFERENCE), *choices)
    assert_close(ops.mix_experts(x, pack(ops), *choices), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("format", [None, "int4", "mxfp4"])
def test_a_token_gets_the_same_bits_in_any_batch(cpu_ops, format):
    experts, (x, *choices) = make_experts(format, True)(cpu_ops), make_choices(30)
    whole = cpu_ops.mix_experts(x, experts, *choices)
    for size in (1, 4, 11):
        parts = zip(*(each.split(size) for each in (x, *choices)), strict=True)
        results = [cpu_ops.mix_experts(rows, experts, *others) for rows, *others in parts]
        assert torch.equal(torch.cat(results), whole)
