"""A back end's `reference()`, on weights that the back end packed."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from specray_kernels import Experts
from specray_kernels.quantized import BITS, join, widen
from specray_kernels.reference import ReferenceOps, unpacking
from tests.support.backends import TRITON_DEVICES, OnDevice, triton_ops
from tests.support.weights import make_weight


@pytest.fixture(params=["c", *TRITON_DEVICES])
def reference(request, monkeypatch):
    monkeypatch.setattr(unpacking, "PIECE_WEIGHTS", 5000)
    if request.param != "c":
        return OnDevice(triton_ops(request.param).reference())
    from specray_kernels.cpu import CpuOps

    return CpuOps(1).reference()


@pytest.mark.parametrize("format", [None, *BITS])
@pytest.mark.parametrize("shape", [(1, 1), (17, 33, 5), (150, 256), (70, 200, 31)])
def test_it_reads_the_weights_that_were_packed(reference, format, shape):
    weight, bias = make_weight(format, *shape), torch.randn(shape[0])
    result = reference.logits(torch.eye(shape[1]), reference.pack(weight, bias))
    assert_close(result, widen(weight).T + bias)


@pytest.mark.parametrize("format", [None, *BITS])
def test_it_mixes_packed_experts(reference, format):
    stacks = [
        join([make_weight(format, *shape) for _ in range(3)], torch.stack)
        for shape in [(2 * 38, 70), (70, 38, 3)]
    ]
    biases = [torch.randn(stack.shape[:2]) for stack in stacks]
    x, choices = torch.randn(4, 70) / 8, (torch.rand(4, 2), torch.rand(4, 3).topk(2).indices.int())
    result, expected = (
        ops.mix_experts(x, Experts(*map(ops.pack, stacks, biases), "silu"), *choices)
        for ops in (reference, ReferenceOps())
    )
    assert_close(result, expected, atol=1e-4, rtol=0)


def test_it_follows_the_order_of_the_columns(reference):
    order = torch.cat([torch.randperm(50), torch.zeros(14)]).int()
    weight = replace(make_weight("int4", 20, 64), input_order=order)
    assert_close(reference.linear(torch.eye(50), reference.pack(weight)), widen(weight).T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_it_embeds_and_multiplies_by_head(reference, dtype):
    stack, x = torch.randn(3, 40, 21).to(dtype), torch.randn(5, 3, 30)[:, :, :21]
    rows = reference.embed(torch.tensor([-1, 0, 39, 40]).int(), reference.pack(stack[0]))
    assert torch.equal(rows[1:3], stack[0, [0, 39]].float())
    assert not rows[[0, 3]].any()
    expected = torch.einsum("thi,hoi->tho", x, stack.float())
    assert_close(reference.linear_by_head(x, reference.pack(stack)), expected)


def test_it_rounds_inputs_to_bfloat16_if_the_matrix_says_so(cpu_ops):
    matrix, x = replace(cpu_ops.pack(torch.eye(8)), rounds_inputs=True), torch.randn(3, 8)
    assert torch.equal(cpu_ops.reference().linear(x, matrix), x.bfloat16().float())


def test_it_unpacks_a_bounded_piece_at_a_time():
    sizes = []

    def read_rows(matrix, rows):
        sizes.append(len(rows) * matrix.num_inputs)
        return matrix.data[rows]

    ops = unpacking.UnpackingOps(ReferenceOps("meta"), read_rows)
    with torch.device("meta"):
        ops.linear(torch.empty(1, 4096), ops.pack(torch.empty(10_000, 4096)))
    assert sum(sizes) == 10_000 * 4096
    assert max(sizes) <= 2**22
