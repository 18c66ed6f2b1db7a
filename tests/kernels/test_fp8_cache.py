"""Keys and values in FP8, on chips that can widen it and on those that cannot."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from specray_kernels.reference import ReferenceOps
from tests.support.attention import (
    Span,
    make_batch,
    make_heads,
    make_rope,
    read_entries,
    slow_attention,
    stored_batch,
)
from tests.support.backends import OnDevice, triton_ops

FP8 = torch.float8_e4m3fn
POSITIVE = torch.arange(127, dtype=torch.uint8).view(FP8).float()  # the next code is NaN


def make_ops(device, dtype, capability=80):
    ops = triton_ops(device, dtype)
    ops.chip = ops.chip._replace(capability=min(capability, ops.chip.capability))
    return OnDevice(ops)


def test_a_store_rounds_to_the_nearest_even_code_and_saturates(device):
    middles, codes = (POSITIVE[1:] + POSITIVE[:-1]) / 2, torch.arange(127)
    cases = [
        (POSITIVE, codes),
        (middles, codes[:-1] + codes[:-1] % 2),
        (middles * (1 - 2**-22), codes[:-1]),
        (middles * (1 + 2**-22), codes[1:]),
        (torch.tensor([1e-30, 449, 464, 465, 480, 1e4, 1e30]), torch.tensor([0] + [126] * 6)),
    ]
    values, expected = map(torch.cat, zip(*cases, strict=True))
    heads, rope = make_heads(1, 1, 512), make_rope(512, max_positions=2)
    rope = replace(rope, cos_sin=torch.tensor([1.0, 0]).repeat_interleave(256).repeat(2, 1))
    _, cache, ragged = make_batch(heads, [(0, 2)], 2)
    for ops in (make_ops(device, torch.float32), ReferenceOps()):
        qkv, stored = torch.stack([values, -values]).repeat(1, 3), cache.to(FP8)
        ops.rope_store(qkv, heads, rope, stored, ragged)
        entries = read_entries(stored.view(torch.uint8), ragged, 0, [0, 1])[:, :, 0]
        assert entries[0].tolist() == [expected.tolist()] * 2
        assert entries[1, :, 1:].tolist() == [(expected[1:] + 128).tolist()] * 2  # all but -0


@pytest.mark.parametrize("capability", [80, 90])
def test_every_code_is_read_exactly(device, capability):
    """A token that sees one entry gets its value."""
    heads, values = make_heads(1, 1, 254), torch.cat([POSITIVE, -POSITIVE])
    qkv, cache, ragged = make_batch(heads, [(0, 1)], 1)
    cache = values.expand_as(cache).to(FP8)
    ops = make_ops(device, torch.bfloat16, capability)
    assert ops.attention(qkv.bfloat16(), heads, cache, ragged)[0].tolist() == values.tolist()


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.bfloat16), (90, torch.float16)])
def test_attention_is_that_over_the_rounded_keys_and_values(device, capability, dtype):
    heads, spans = make_heads(8, 2, 128), [Span(270, 5, (-1, -1, 0, 1)), Span(9, 1)]
    qkv, cache, ragged = stored_batch(heads, spans, 16)
    qkv, cache = qkv.to(dtype), cache.to(FP8)
    expected = slow_attention(qkv, heads, cache.float(), ragged, spans)
    for ops in (make_ops(device, dtype, capability), ReferenceOps("cpu", dtype)):
        result = ops.attention(qkv, heads, cache, ragged).float()
        assert_close(result, expected, atol=2e-3, rtol=torch.finfo(dtype).eps)
