"""Products that round their inputs to bfloat16."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from specray_kernels import Experts, KernelOptions, select_ops
from tests.support.marks import need_bfloat16_products
from tests.support.weights import make_weight

CPU = torch.device("cpu")


@pytest.fixture
def ops():
    need_bfloat16_products()
    return select_ops(CPU, torch.bfloat16, 2, KernelOptions(bfloat16_products=True))


def rounded(x):
    return x.bfloat16().double()


@pytest.mark.parametrize("shape", [(1, 1), (17, 33), (250, 48), (1000, 700)])
def test_a_product_equals_a_float64_product_of_the_rounded_operands(ops, shape):
    """Inputs that were not rounded would be off by 1e-3 for each term."""
    weight, bias = torch.randn(shape).bfloat16(), torch.randn(shape[0])
    matrix = ops.pack(weight, bias)
    for num_rows in [*range(14), 400]:
        x = torch.randn(num_rows, shape[1])
        expected = (rounded(x) @ weight.double().T + bias).float()
        assert_close(ops.linear(x, matrix), expected, atol=2e-4, rtol=1e-5)


def test_inputs_are_rounded_to_the_nearest_and_ties_to_even(ops):
    x = torch.tensor([[1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -1 - 2**-9]])
    result = ops.linear(x, ops.pack(torch.eye(4).bfloat16()))
    assert result.tolist() == [[1, 1 + 2**-6, 1 + 2**-7, -1]]


def test_a_row_has_the_same_product_in_any_batch(ops):
    matrix, x = ops.pack(torch.randn(1000, 701).bfloat16()), torch.randn(40, 701)
    whole = ops.linear(x, matrix)
    for size in range(1, 14):
        assert torch.equal(torch.cat([ops.linear(p, matrix) for p in x.split(size)]), whole)


def test_each_head_rounds_its_inputs(ops):
    x, weights = torch.randn(9, 3, 30)[:, :, :21], torch.randn(3, 40, 21).bfloat16()
    expected = torch.einsum("thi,hoi->tho", rounded(x), weights.double()).float()
    assert_close(ops.linear_by_head(x, ops.pack(weights)), expected, atol=1e-4, rtol=0)


def test_experts_round_the_inputs_of_both_products(ops):
    gate_up, down = torch.randn(2, 2 * 21, 35).bfloat16(), torch.randn(2, 35, 21).bfloat16()
    x, ids = torch.randn(5, 35), torch.tensor([1, 0, 1, 1, 0]).int()
    gates, values = torch.einsum("ti,toi->to", rounded(x), gate_up[ids].double()).chunk(2, 1)
    expected = torch.einsum("ti,toi->to", rounded(F.silu(gates) * values), down[ids].double())
    experts = Experts(ops.pack(gate_up), ops.pack(down), "silu")
    result = ops.mix_experts(x, experts, torch.ones(5, 1), ids[:, None])
    assert_close(result, expected.float(), atol=1e-4, rtol=1e-5)


def test_other_weights_keep_their_arithmetic(ops):
    usual, x = select_ops(CPU, torch.bfloat16, 2), torch.randn(5, 70)
    for weight in (torch.randn(40, 70), torch.randn(40, 70).half(), make_weight("int8", 40, 70)):
        assert torch.equal(ops.linear(x, ops.pack(weight)), usual.linear(x, usual.pack(weight)))
