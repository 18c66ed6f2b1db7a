"""The corrected interpreter rounds as torch does. With a GPU, these tests show that it does too."""

import pytest
import torch
from torch.testing import assert_close

from specray.protocol.caches import RECURRENT
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, BlockUpdate
from specray.synthetic.models import TINY, make_runner
from specray.synthetic.shapes import TINY_KINDS
from specray.worker.batch import Segments
from specray_kernels.reference import ReferenceOps
from tests.support.backends import triton_ops

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def ops(device):
    return triton_ops(device, torch.bfloat16)


@triton.jit
def _copy(out, x, SIZE: tl.constexpr):
    cells = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + cells, tl.load(x + cells))


def cast(x, dtype, ops):
    if E4M3 in (x.dtype, dtype) and ops.chip.capability < 89:
        pytest.skip("this GPU has no e4m3")
    out, size = torch.empty(x.shape, dtype=dtype, device=ops.device), min(len(x), 4096)
    _copy[len(x) // size,](out, x.to(ops.device), size)
    return out.cpu()


def assert_equal(actual, expected):
    assert_close(actual.float().cpu(), expected.float().cpu(), atol=0, rtol=0, equal_nan=True)


def every_bfloat16():
    return torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)


def test_casts_to_bfloat16_round_to_the_nearest_and_ties_to_even(ops):
    exact = every_bfloat16()
    assert_equal(cast(exact, torch.float32, ops), exact)
    for low_bits in (0x7FFF, 0x8000, 0x8001):
        x = (exact.float().view(torch.int32) | low_bits).view(torch.float32)
        assert_equal(cast(x, torch.bfloat16, ops), x.bfloat16())
    integers = torch.arange(-2048, 2048).int()
    assert_equal(cast(integers, torch.bfloat16, ops), integers.bfloat16())


@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16, torch.float16])
def test_casts_to_e4m3_round_to_the_nearest_and_saturate(ops, wide):
    codes, x = torch.arange(256).byte().view(E4M3), every_bfloat16().to(wide)
    assert_equal(cast(codes, wide, ops), codes)
    assert_equal(cast(x, E4M3, ops), x.float().clamp(-448, 448).to(E4M3))


@triton.jit
def _calculate(out, xs, ys, scale):
    cells = tl.arange(0, 256)
    x, y = tl.load(xs + cells), tl.load(ys + cells)
    tl.store(out + cells, x - y)
    tl.store(out + 256 + cells, -x * 1.5)
    tl.store(out + 512 + cells, tl.where((x < y) & (x < 0), x, y))
    tl.store(out + 768 + cells, x * scale)
    tl.store(out + 1024 + tl.arange(0, 128), tl.sum(tl.reshape(x, 128, 2), 1))


def test_arithmetic_rounds_each_result_to_bfloat16(ops):
    x, y = torch.randn(2, 256, device=ops.device).bfloat16()
    out = torch.empty(1152, device=ops.device)
    _calculate[1,](out, x, y, 0.3)
    chosen = torch.where((x < y) & (x < 0), x, y)
    assert_equal(out, torch.cat([x - y, -x * 1.5, chosen, x.float() * 0.3, x[::2] + x[1::2]]))


@triton.jit
def _multiply(out, left, right, ROWS: tl.constexpr, INNER: tl.constexpr):
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, 32)[None, :]
    sums = tl.zeros([ROWS, 32], tl.float32)
    for start in range(0, 256, INNER):
        inner = start + tl.arange(0, INNER)
        tiles = tl.load(left + rows * 256 + inner), tl.load(right + inner[:, None] * 32 + columns)
        sums = tl.dot(tiles[0], tiles[1], sums)
    tl.store(out + rows * 32 + columns, sums)


def test_a_dot_sums_in_float32_and_gives_a_row_the_same_bits_anywhere_in_a_tile(ops):
    left, right = (torch.randn(x, device=ops.device).bfloat16() for x in [(32, 256), (256, 32)])

    def multiply(rows, inner):
        out = torch.empty(len(rows), 32, device=ops.device)
        _multiply[1,](out, rows, right, len(rows), inner)
        return out

    whole = multiply(left, 64)
    assert_close(whole, (left.double() @ right.double()).float(), atol=1e-4, rtol=0)
    assert_equal(multiply(left.roll(7, 0), 64), whole.roll(7, 0))
    if ops.device.type == "cpu":  # a GPU may choose other instructions for other tiles, or the same
        assert_equal(multiply(left[5:21], 64), whole[5:21])
        assert not torch.equal(multiply(left, 32), whole)


def find_logits(spec, ops):
    """Of a prompt of 11 tokens."""
    sizes = {"block_size": 4, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 24}
    runner = make_runner(spec, ops, **sizes)
    runner.allocate(dict.fromkeys(runner.caches.groups, 4), False)
    sequence = runner.table.add(Admission(0, list(range(11)), 11, Sampling(), 20))
    for group in runner.caches.groups:
        runner.table.write_blocks(
            BlockUpdate(0, group, 0, [0] if group == RECURRENT else [2, 0, 3])
        )
    return runner.forward(Segments.of((sequence.row, 0, 11, 11)))[1].float()


@pytest.mark.parametrize("kind", ["llama", *TINY_KINDS])
def test_a_model_in_bfloat16_is_as_near_to_float32_as_the_reference_is(ops, kind):
    """By the median token, since rounding may send one to another expert, or another key."""
    spec = TINY_KINDS.get(kind, TINY)
    exact = find_logits(spec, ReferenceOps(ops.device))
    own, reference = (
        (find_logits(spec, each) - exact).norm(dim=1).median()
        for each in (ops, ReferenceOps(ops.device, torch.bfloat16))
    )
    assert own < 1.5 * reference
