"""Each back end against the PyTorch reference, which tests/models checks against transformers."""

from dataclasses import replace
from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from specray_kernels import Activation
from specray_kernels.reference import ReferenceOps
from tests.support.attention import make_batch, make_heads, make_rope

REFERENCE = ReferenceOps()
CLOSE = {"atol": 2e-5, "rtol": 2e-5}


@pytest.mark.parametrize("width", [5, 48, 577])
def test_add_rms_norm_updates_the_residual_and_normalises_it(ops, width):
    x, residual, weight = torch.randn(7, width), torch.randn(7, width), torch.randn(width)
    expected_residual = residual + x
    expected = REFERENCE.add_rms_norm(x, residual.clone(), weight, 1e-5)
    assert_close(ops.add_rms_norm(x, residual, weight, 1e-5), expected, **CLOSE)
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("width", [5, 512])
def test_rms_norm_reads_some_columns_of_wider_rows(ops, width):
    x, weight = torch.randn(7, width + 9)[:, 3:-6], torch.randn(width)
    assert_close(ops.rms_norm(x, weight, 1e-5), REFERENCE.rms_norm(x, weight, 1e-5), **CLOSE)


@pytest.mark.parametrize("activation", get_args(Activation))
@pytest.mark.parametrize("width", [3, 2500])
def test_activations_hold_for_extreme_gates(ops, activation, width):
    gates, values = (
        torch.randn(9, 2 * width)[:, :width] * 5,
        torch.randn(9, width + 1)[:, 1:].mul_(5),
    )
    gates[0, :3] = torch.tensor([-1e4, 1e4, -88.0])
    expected = REFERENCE.gate(gates, values, activation)
    assert_close(ops.gate(gates, values, activation), expected, **CLOSE)


def test_soft_cap_bounds_the_logits(ops):
    logits = torch.randn(3, 1501) * torch.tensor([[1e-3], [30], [1e6]])
    expected = 30 * (logits.double() / 30).tanh()
    ops.soft_cap(logits, 30.0)
    assert_close(logits, expected.float(), **CLOSE)


def test_rotate_changes_only_its_part_of_each_head(ops):
    x, cos_sin, positions = torch.randn(5, 3, 30), make_rope(12).cos_sin, torch.arange(5).int() * 9
    expected = x.clone()
    REFERENCE.rotate(expected[:, :, 18:], cos_sin, positions)
    ops.rotate(x[:, :, 18:], cos_sin, positions)
    assert_close(x, expected, **CLOSE)


@pytest.mark.parametrize(
    ("shape", "block_size", "has_norms"),
    [
        ((4, 4, 64), 16, False),
        ((9, 3, 64, 20), 16, False),
        ((8, 1, 128), 16, True),
        ((2, 2, 8, 3), 4, False),
        ((6, 2, 100), 5, False),
        ((3, 1, 6), 1, True),
    ],
)
@pytest.mark.parametrize(
    "spans",
    [[(0, 1)], [(0, 37), (15, 1), (16, 1), (31, 5), (70, 17)], [(600, 5), (3, 2)]],
    ids=["first token", "ragged", "long context"],
)
def test_attention_over_a_ragged_padded_batch(ops, shape, block_size, has_norms, spans):
    heads, rope = make_heads(*shape), make_rope(shape[2], has_norms, has_norms)
    qkv, cache, ragged = make_batch(heads, spans, block_size, padding=3)
    qkv = torch.cat([qkv, qkv[:, :2]], 1) if has_norms else qkv  # as if it had gates too
    expected_qkv, expected_cache = qkv.clone(), cache.clone()
    REFERENCE.rope_store(expected_qkv, heads, rope, expected_cache, ragged)
    expected = REFERENCE.attention(expected_qkv, heads, expected_cache, ragged)

    ops.rope_store(qkv, heads, rope, cache, ragged)
    assert_close(cache, expected_cache, equal_nan=True, **CLOSE)
    assert_close(ops.attention(qkv, heads, cache, ragged)[:-3], expected[:-3], **CLOSE)


@pytest.mark.parametrize("window", [0, 20])
def test_positions_before_the_first_are_not_seen(ops, window):
    heads = replace(make_heads(4, 2, 16, window), first_position=1)
    qkv, cache, ragged = make_batch(heads, [(1, 1), (300, 2)], 16)
    ops.rope_store(qkv, heads, make_rope(16), cache, ragged)
    result = ops.attention(qkv, heads, cache, ragged)
    assert_close(result, REFERENCE.attention(qkv, heads, cache, ragged), **CLOSE)
    own_values = qkv[0, -32:].view(2, 1, 16).expand(2, 2, 16)
    assert_close(result[0], own_values.flatten(), **CLOSE)
