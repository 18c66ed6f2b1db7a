"""Each back end against the PyTorch reference, which tests/models checks against transformers."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from specray_kernels.reference import ReferenceOps
from tests.support.attention import make_batch, make_heads

REFERENCE = ReferenceOps()
CLOSE = {"atol": 2e-5, "rtol": 2e-5}


@pytest.mark.parametrize("width", [5, 48, 577])
def test_add_rms_norm_updates_the_residual_and_normalises_it(ops, width):
    x, residual, weight = torch.randn(7, width), torch.randn(7, width), torch.randn(width)
    expected_residual = residual + x
    expected = REFERENCE.add_rms_norm(x, residual.clone(), weight, 1e-5)
    assert_close(ops.add_rms_norm(x, residual, weight, 1e-5), expected, **CLOSE)
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("width", [3, 100, 2500])
def test_silu_mul_holds_for_extreme_gates(ops, width):
    gate_up = torch.randn(9, 2 * width) * 5
    gate_up[0, :3] = torch.tensor([-1e4, 1e4, -88.0])
    assert_close(ops.silu_mul(gate_up), REFERENCE.silu_mul(gate_up), **CLOSE)


@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        ((4, 4, 64), 16),
        ((9, 3, 64, 20), 16),
        ((8, 1, 128, 0, True), 16),
        ((2, 2, 8, 3), 4),
        ((6, 2, 100), 5),
        ((3, 1, 6, 0, True), 1),
    ],
)
@pytest.mark.parametrize(
    "spans",
    [[(0, 1)], [(0, 37), (15, 1), (16, 1), (31, 5), (70, 17)], [(600, 5), (3, 2)]],
    ids=["first token", "ragged", "long context"],
)
def test_attention_over_a_ragged_padded_batch(ops, shape, block_size, spans):
    heads = make_heads(*shape)
    qkv, cache, ragged = make_batch(heads, spans, block_size, padding=3)
    expected_qkv, expected_cache = qkv.clone(), cache.clone()
    REFERENCE.rope_store(expected_qkv, heads, expected_cache, ragged)
    expected = REFERENCE.attention(expected_qkv, heads, expected_cache, ragged)

    ops.rope_store(qkv, heads, cache, ragged)
    assert_close(cache, expected_cache, equal_nan=True, **CLOSE)
    assert_close(ops.attention(qkv, heads, cache, ragged)[:-3], expected[:-3], **CLOSE)


@pytest.mark.parametrize("window", [0, 20])
def test_positions_before_the_first_are_not_seen(ops, window):
    heads = replace(make_heads(4, 2, 16, window), first_position=1)
    qkv, cache, ragged = make_batch(heads, [(1, 1), (300, 2)], 16)
    ops.rope_store(qkv, heads, cache, ragged)
    result = ops.attention(qkv, heads, cache, ragged)
    assert_close(result, REFERENCE.attention(qkv, heads, cache, ragged), **CLOSE)
    own_values = qkv[0, -32:].view(2, 1, 16).expand(2, 2, 16)
    assert_close(result[0], own_values.flatten(), **CLOSE)
