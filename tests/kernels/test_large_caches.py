"""Caches and states beyond 2^31 values, where an offset in 32 bits would wrap around.

Each test moves a small cache to the far end of a large one, and expects the same bits.
"""

import math
import mmap
import tempfile
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from specray_kernels import IndexerParams
from tests.support.attention import Span, make_batch, make_heads, make_rope, stored_batch
from tests.support.backends import TRITON_DEVICES, move, triton_ops
from tests.support.delta_net import make_inputs, make_net, make_ragged, make_states

SPANS, BLOCK_SIZE = [Span(260, 3, (-1, -1))], 16
SAME = {"atol": 0, "rtol": 0, "equal_nan": True}


@pytest.fixture(params=["C", *TRITON_DEVICES])
def ops(request):
    if request.param != "C":
        return triton_ops(request.param, torch.bfloat16)
    from specray_kernels.cpu import CpuOps

    return CpuOps(1)


def enlarge(small, dim):
    """A tensor that has `small` past 2^31 values along `dim`, and the index where that starts.

    On a CPU it is a sparse file, which takes no memory, so there `small` lies past 2^32 values.
    Then unsigned offsets wrap too, and signed ones wrap to zeros and not out of the tensor.
    """
    start = 2 ** (32 if small.is_cpu else 31) // small.stride(dim) + 1
    shape = [*small.shape[:dim], start + small.shape[dim], *small.shape[dim + 1 :]]
    if small.is_cpu:
        with tempfile.TemporaryFile() as file:
            file.truncate(math.prod(shape) * small.itemsize)
            memory = mmap.mmap(file.fileno(), 0)
        large = torch.frombuffer(memory, dtype=small.dtype).view(shape)
    else:
        large = small.new_empty(shape)
    large.narrow(dim, start, small.shape[dim]).copy_(small)
    return large, start


def shift(ragged, num_blocks):
    slots = ragged.slots + num_blocks * BLOCK_SIZE
    return replace(ragged, slots=slots, block_ids=ragged.block_ids + num_blocks)


def test_keys_and_values_are_stored_and_read(ops):
    heads, dtype = make_heads(4, 2, 16), ops.activation_dtype
    qkv, small, ragged = move(make_batch(heads, SPANS, BLOCK_SIZE), ops.device)
    rope, small = move(make_rope(16), ops.device), small.to(dtype)
    large, start = enlarge(small, 1)
    results = []
    for cache, own in [(small, ragged), (large, shift(ragged, start))]:
        queries = qkv.to(dtype, copy=True)
        ops.rope_store(queries, heads, rope, cache, own)
        results.append(ops.attention(queries, heads, cache, own))
    assert torch.equal(*results)
    assert_close(large[:, start:], small, **SAME)


def test_latents_are_selected_and_read(ops):
    _, cache, ragged = move(stored_batch(make_heads(1, 1, 48), SPANS, BLOCK_SIZE), ops.device)
    heads, indexer = make_heads(2, 1, 32, latent_dim=16), IndexerParams(4, 16, 20, 300)
    queries, weights = move((torch.randn(3, 64), torch.randn(3, 4)), ops.device)
    queries, small = queries.to(ops.activation_dtype), cache[:1].to(ops.activation_dtype)
    large, start = enlarge(small, 1)
    results = []
    for cache, first in [(small, 0), (large, start)]:
        own = shift(ragged, first)
        slots = ops.select_keys(queries, weights, indexer, cache, own)
        outputs = [ops.attention(queries, heads, cache, own, each) for each in (slots, None)]
        results.append((slots - first * BLOCK_SIZE, *outputs))
    assert_close(*results, atol=0, rtol=0)


def test_recurrent_states_are_read_and_advanced(ops):
    """One request goes token by token, and the other in chunks."""
    net, counts = make_net(1, 1, 16, 16), [2, 65]
    qkvz, ba = (x.to(ops.device, ops.activation_dtype) for x in make_inputs(net, sum(counts)))
    net, small, ragged = move((net, make_states(net, 2), make_ragged(counts, [1, 0])), ops.device)
    inputs = qkvz.new_empty(len(qkvz), net.num_channels + ba.shape[1])
    large, start = enlarge(small, 0)
    results = []
    for states, own in [(small, ragged), (large, shift(ragged, start))]:
        results.append(ops.delta_net(qkvz, ba, net, states, inputs, own))
        ops.commit_delta_net(net, states, inputs, own, own.context_lens)
    assert torch.equal(*results)
    assert torch.equal(large[start:], small)
