"""The part of the delta net that needs no recurrence: the convolution, the decays and the betas."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.delta_net.common import (
    VARYING,
    Prepared,
    find_tokens,
    head_constants,
    sum_rows,
)
from specray_kernels.gpu.ragged import find_request
from specray_kernels.operands import DeltaNetParams, Ragged

_TILE_HEADS = 8
_LENGTH_EPS = tl.constexpr(1e-6)


def prepare(
    channels: Tensor,  # strided; a row starts with the convolution's C inputs
    ba: Tensor,  # strided
    net: DeltaNetParams,
    states: Tensor,
    ragged: Ragged,
    batch_invariant: bool,
    copy_to: Tensor | None = None,  # in a pass: where the commit will find `channels` and `ba`
    num_kept: Tensor | None = None,
) -> Prepared:
    constants, num_tokens = head_constants(net), len(channels)
    num_heads = 2 * net.num_key_heads + net.num_value_heads
    prepared = Prepared(
        channels.new_empty(num_tokens, num_heads, constants["DIM"]),
        channels.new_empty(num_tokens, net.num_value_heads, dtype=torch.float32),
        channels.new_empty(num_tokens, net.num_value_heads, dtype=torch.float32),
    )
    first_head = 0 if num_kept is None else net.num_key_heads  # a commit needs no queries
    _prepare[num_tokens, triton.cdiv(num_heads - first_head, _TILE_HEADS)](
        *prepared,
        copy_to,
        channels,
        ba,
        net.convolution,
        net.decay_rates,
        net.decay_biases,
        states,
        ragged.query_starts,
        ragged.block_starts,
        ragged.block_ids,
        num_kept,
        len(ragged.context_lens),
        CHANNELS_STRIDE=channels.stride(0),
        BA_STRIDE=ba.stride(0),
        STATE_STRIDE=states.stride(0),
        WIDTH=len(net.convolution),
        FIRST_HEAD=first_head,
        TILE_HEADS=_TILE_HEADS,
        INVARIANT=batch_invariant,
        **constants,
        enable_fp_fusion=not batch_invariant,
    )
    return prepared


@triton.jit(do_not_specialize=VARYING)
def _prepare(
    qkv,
    log_decays,
    betas,
    copy_to,
    channels,
    ba,
    convolution,
    decay_rates,
    decay_biases,
    states,
    query_starts,
    block_starts,
    block_ids,
    num_kept,
    num_requests,
    CHANNELS_STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    INVARIANT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
):
    """One token, and a tile of its query, key and value heads, which are counted together."""
    NUM_HEADS: tl.constexpr = 2 * KEY_HEADS + VALUE_HEADS
    NUM_CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    request = find_request(query_starts, num_requests, tl.program_id(0))
    first, count = find_tokens(query_starts, num_kept, request)
    token, offset = tl.program_id(0).to(tl.int64), tl.program_id(0) - first
    if offset >= count:
        return

    heads = FIRST_HEAD + tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    value_heads, dims = heads - 2 * KEY_HEADS, tl.arange(0, DIM)[None, :]
    columns = tl.minimum(heads, 2 * KEY_HEADS) * KEY_DIM + tl.maximum(value_heads, 0) * VALUE_DIM
    columns += dims
    inside = (heads < NUM_HEADS) & (dims < tl.where(value_heads < 0, KEY_DIM, VALUE_DIM))
    state_id = tl.load(block_ids + tl.load(block_starts + request)).to(tl.int64)
    history = states + state_id * STATE_STRIDE + VALUE_HEADS * KEY_DIM * VALUE_DIM
    own = tl.load(channels + token * CHANNELS_STRIDE + columns, inside, 0)
    x = own.to(tl.float32) * tl.load(convolution + (WIDTH - 1) * NUM_CHANNELS + columns, inside, 0)
    for back in tl.static_range(1, WIDTH):
        # The input `back` tokens earlier is in this pass, or else in the history.
        tap, sources = WIDTH - 1 - back, tl.full([1, 1], offset - back, tl.int32)
        earlier = channels + (token - back) * CHANNELS_STRIDE
        new = tl.load(earlier + columns, inside & (sources >= 0), 0)
        old = tl.load(history + (offset + tap) * NUM_CHANNELS + columns, inside & (sources < 0), 0)
        weights = tl.load(convolution + tap * NUM_CHANNELS + columns, inside, 0)
        x = tl.fma(new.to(tl.float32) + old, weights, x)
    x *= tl.sigmoid(x)
    scales = tl.rsqrt(sum_rows(tl.trans(x * x), INVARIANT)[:, None] + _LENGTH_EPS)
    x *= tl.where(value_heads < 0, scales * tl.where(heads < KEY_HEADS, KEY_DIM**-0.5, 1.0), 1.0)
    tl.store(qkv + (token * NUM_HEADS + heads) * DIM + dims, x, heads < NUM_HEADS)
    if copy_to is not None:
        copy_to += token * (NUM_CHANNELS + 2 * VALUE_HEADS)
        tl.store(copy_to + columns, own, inside)

    if tl.program_id(1) == 0:  # it also takes b and a, of all value heads
        lanes = tl.arange(0, triton.next_power_of_2(VALUE_HEADS))
        real = lanes < VALUE_HEADS
        b = tl.load(ba + token * BA_STRIDE + lanes, real, 0)
        a = tl.load(ba + token * BA_STRIDE + VALUE_HEADS + lanes, real, 0)
        biased = a.to(tl.float32) + tl.load(decay_biases + lanes, real, 0)
        softplus = tl.maximum(biased, 0.0) + tl.log(1 + tl.exp(-tl.abs(biased)))
        log_decay = -tl.load(decay_rates + lanes, real, 0) * softplus
        tl.store(log_decays + token * VALUE_HEADS + lanes, log_decay, real)
        tl.store(betas + token * VALUE_HEADS + lanes, tl.sigmoid(b.to(tl.float32)), real)
        if copy_to is not None:
            tl.store(copy_to + NUM_CHANNELS + lanes, b, real)
            tl.store(copy_to + NUM_CHANNELS + VALUE_HEADS + lanes, a, real)
