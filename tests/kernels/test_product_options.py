"""The Triton products in 16 bits: plain, under `batch_invariant`, and with FP8 activations."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from specray_kernels import Experts, KernelOptions, select_ops
from specray_kernels.quantized import Grouping, join, quantize, widen
from specray_kernels.reference.unpacking import round_to_fp8
from tests.support.backends import OnDevice, triton_ops
from tests.support.weights import make_weight

EPS = torch.finfo(torch.bfloat16).eps


def make_ops(device, **options):
    """With two multiprocessors, the splits of up to two tiles run in parallel."""
    lacks_fp8 = device == "cuda" and torch.cuda.get_device_capability() < (8, 9)
    if lacks_fp8 and options.get("fp8_products"):
        pytest.skip("needs FP8 tensor cores")
    ops = triton_ops(device, torch.bfloat16, **options)
    if device == "cpu":
        ops.chip = ops.chip._replace(num_multiprocessors=2)
    return ops


def make_experts(ops, format, width):
    stacks = [
        join([make_weight(format, *shape) for _ in range(3)], torch.stack)
        for shape in [(2 * 32, width), (width, 32)]
    ]
    return Experts(*(ops.pack(x, torch.randn(x.shape[:2])) for x in stacks), "silu")


def make_choices(num_tokens):
    return torch.rand(num_tokens, 2), torch.rand(num_tokens, 3).topk(2).indices.int()


def distance(actual, expected):
    """That of the worst row, relative to its length."""
    return ((actual - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)).max()


@pytest.mark.parametrize(
    ("format", "size"),
    [("int4", 16), ("int4", 128), ("int4", 256), ("int8", 32), ("fp8", 16), ("fp8", 256)],
)
@pytest.mark.parametrize("capability", [80, 90])
def test_groups_may_be_smaller_or_larger_than_a_block(device, format, size, capability):
    ops = make_ops(device)
    if device == "cpu":  # one multiplies a part at a time, and the other a block
        ops.chip = ops.chip._replace(capability=capability)
    whole = torch.randn(20, 512) * torch.rand(20, 512 // size).repeat_interleave(size, 1)
    weight = quantize(whole, Grouping(format, size)).narrow(7, 500)
    x = torch.randn(2, 500).bfloat16()
    for each in map(OnDevice, (ops, ops.reference())):
        assert distance(each.logits(x, each.pack(weight)), x.float() @ widen(weight).T) < EPS


def multiply_in_batches(device, format, **options):
    """The last row's logits alone, in a draft, and in a prompt."""
    ops, weight = OnDevice(make_ops(device, **options)), make_weight(format, 24, 1100)
    matrix = ops.pack(weight, torch.ones(24))
    x = torch.randn(135 if device == "cpu" else 20_000, 1100).bfloat16()
    results = [ops.logits(x[-num_rows:], matrix)[-1] for num_rows in (1, 5, len(x))]
    assert distance(results[0], widen(weight) @ x[-1].float() + 1) < 0.06
    return results


@pytest.mark.parametrize(
    ("format", "fp8_products"), [(None, False), ("int4", False), ("nvfp4", False), ("fp8", True)]
)
def test_a_row_has_the_same_bits_in_any_batch(device, format, fp8_products):
    options = {"batch_invariant": True, "fp8_products": fp8_products}
    alone, in_draft, in_prompt = multiply_in_batches(device, format, **options)
    assert torch.equal(alone, in_draft)
    assert torch.equal(alone, in_prompt)


def test_without_the_option_the_order_of_the_sums_depends_on_the_batch(device):
    alone, _, in_prompt = multiply_in_batches(device, "int4")
    assert not torch.equal(alone, in_prompt)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_token_gets_the_same_bits_from_its_experts_in_any_batch(device, format):
    ops = make_ops(device, batch_invariant=True)
    experts, x = make_experts(ops, format, 96), torch.randn(50, 96).bfloat16().to(device)
    choices = [each.to(device) for each in make_choices(50)]
    whole = ops.mix_experts(x, experts, *choices)
    assert distance(whole, ops.reference().mix_experts(x, experts, *choices)) < 4 * EPS
    alone = ops.mix_experts(x[-1:], experts, *(each[-1:] for each in choices))
    assert torch.equal(alone, whole[-1:])


def test_a_token_gets_the_same_bits_from_each_heads_weight_in_any_batch(device):
    ops, weights = make_ops(device, batch_invariant=True), torch.randn(3, 40, 80).bfloat16()
    x, stack = torch.randn(70, 3, 96).bfloat16().to(device)[:, :, :80], ops.pack(weights)
    whole = ops.linear_by_head(x, stack)
    expected = torch.einsum("thi,hoi->tho", x.cpu().double(), weights.double())
    assert distance(whole.cpu(), expected) < EPS
    assert torch.equal(ops.linear_by_head(x[-1:], stack), whole[-1:])


@pytest.mark.parametrize("shape", [(0, 16), (8, 0)])
def test_a_rank_whose_share_of_a_weight_is_empty_gets_the_bias(device, shape):
    ops, bias = OnDevice(make_ops(device, batch_invariant=True)), torch.randn(shape[0]).bfloat16()
    result = ops.linear(torch.ones(2, shape[1]).bfloat16(), ops.pack(torch.ones(shape), bias))
    assert torch.equal(result, bias.expand(2, -1))


def test_rows_of_heads_and_of_experts_find_their_places_when_splits_run_in_parallel(device):
    """More rows than the kernel adds up at once."""
    ops = make_ops(device, batch_invariant=True)
    ops.chip = ops.chip._replace(num_multiprocessors=8)
    x, reference = torch.randn(20, 2, 1024).bfloat16().to(device), ops.reference()
    stack = ops.pack(torch.randn(2, 8, 1024))
    assert distance(ops.linear_by_head(x, stack), reference.linear_by_head(x, stack)) < EPS
    experts = Experts(stack, ops.pack(torch.randn(2, 1024, 4)), "sigmoid")
    choices = torch.ones(20, 1).to(device), (torch.arange(20) % 7 > 0).int()[:, None].to(device)
    results = (each.mix_experts(x[:, 0] / 32, experts, *choices) for each in (ops, reference))
    assert distance(*results) < 4 * EPS


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_batch_invariance_leaves_no_product_to_torch(device, batch_invariant):
    ops = make_ops(device, batch_invariant=batch_invariant)
    x, weights = torch.randn(2, 1, 16).bfloat16().to(device), torch.randn(1, 8, 16)
    for multiply, index in [(ops.linear, 0), (ops.logits, 0), (ops.linear_by_head, slice(1))]:
        with FlopCounterMode(display=False) as counter:
            multiply(x[:, index], ops.pack(weights[index]))
        assert any(counter.get_flop_counts().values()) != batch_invariant


@pytest.mark.parametrize("size", [32, 128, 256])
def test_fp8_products_round_each_row_by_its_own_scale(device, size):
    ops = make_ops(device, fp8_products=True)
    weight = quantize(torch.randn(20, 256), Grouping("fp8", size)).narrow(16, 230)
    # Each row's scale is a power of two. Four bits of precision round 17 down and 19 up, to even.
    levels = torch.tensor([17.0, -19.0, 1.0, 0.0])[torch.randint(4, (4, 230))]
    levels[:, 0] = 448
    rounded = levels.where(levels != 17, 16).where(levels != -19, -20)
    scales, bias = torch.tensor([[2.0**-30], [1], [2.0**20], [0]]), torch.zeros(20)
    expected = (rounded * scales) @ widen(weight).T
    for each in map(OnDevice, (ops, ops.reference())):
        result = each.logits((levels * scales).bfloat16(), each.pack(weight, bias))
        assert distance(result[:3], expected[:3]) < 2e-3  # FP8 tensor cores sum in 14 bits
        assert not result[3].any()


def test_rows_are_rounded_to_the_very_bits_of_the_reference(device):
    make_ops(device, fp8_products=True)
    from specray_kernels.gpu.fp8_rows import round_rows

    x = torch.randn(4, 3000).bfloat16().to(device)
    values, scales = round_rows(x)
    assert torch.equal(values.float() * scales[:, None], round_to_fp8(x))


def test_fp8_experts_do_the_arithmetic_of_the_reference(device):
    ops = make_ops(device, fp8_products=True)
    experts, x = make_experts(ops, "fp8", 96), torch.randn(5, 96).bfloat16().to(device)
    choices = [each.to(device) for each in make_choices(5)]
    results = (each.mix_experts(x, experts, *choices) for each in (ops, ops.reference()))
    assert distance(*results) < (EPS if device == "cpu" else 0.05)


@pytest.mark.parametrize(("format", "size"), [("int8", 128), ("fp8", 16)])
def test_fp8_products_leave_other_weights_alone(device, format, size):
    weight, x = quantize(torch.randn(8, 128), Grouping(format, size)), torch.randn(2, 128)
    both = (OnDevice(make_ops(device, fp8_products=each)) for each in (False, True))
    assert_close(*(ops.linear(x.bfloat16(), ops.pack(weight)) for ops in both), atol=0, rtol=0)


def test_a_chip_without_fp8_refuses_fp8_products(monkeypatch):
    chip = pytest.importorskip("specray_kernels.gpu.chip")
    monkeypatch.setattr(chip.Chip, "of", lambda _: chip.Chip(86, 72, 99 * 1024))
    with pytest.raises(NotImplementedError, match=r"sm_86.* no FP8"):
        select_ops(torch.device("cuda"), torch.bfloat16, 1, KernelOptions(fp8_products=True))
