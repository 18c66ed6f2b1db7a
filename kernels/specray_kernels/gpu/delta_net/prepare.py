"""The part of the delta net that needs no recurrence: the convolution, the decays and the betas."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.delta_net.common import VARYING, Prepared, find_tokens, head_constants
from specray_kernels.gpu.requests import find_request
from specray_kernels.operands import DeltaNetParams, Ragged

_TILE_TOKENS = 8
_LENGTH_EPS = tl.constexpr(1e-6)


def prepare(
    channels: Tensor,  # strided; a row starts with the convolution's C inputs
    ba: Tensor,  # strided
    net: DeltaNetParams,
    states: Tensor,
    ragged: Ragged,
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
    _prepare[triton.cdiv(num_tokens, _TILE_TOKENS), num_heads - first_head](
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
        TILE_TOKENS=_TILE_TOKENS,
        **constants,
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
    TILE_TOKENS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
):
    """One query, key or value head of consecutive tokens, which may be of several requests."""
    NUM_CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    first_token, head = tl.program_id(0) * TILE_TOKENS, tl.program_id(1) + FIRST_HEAD
    if first_token >= tl.load(query_starts + num_requests):
        return
    tokens = first_token + tl.arange(0, TILE_TOKENS)[:, None]
    requests = find_request(query_starts, num_requests, tokens)
    firsts, counts = find_tokens(query_starts, num_kept, requests)
    offsets, tokens = tokens - firsts, tokens.to(tl.int64)
    real = offsets < counts
    state_ids = tl.load(block_ids + tl.load(block_starts + requests), real, 0).to(tl.int64)
    history = states + state_ids * STATE_STRIDE + VALUE_HEADS * KEY_DIM * VALUE_DIM

    value_head, dims = head - 2 * KEY_HEADS, tl.arange(0, DIM)[None, :]
    columns = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM + tl.maximum(value_head, 0) * VALUE_DIM
    columns += dims
    inside = dims < tl.where(value_head < 0, KEY_DIM, VALUE_DIM)
    copies = tokens * (NUM_CHANNELS + 2 * VALUE_HEADS)
    own = tl.load(channels + tokens * CHANNELS_STRIDE + columns, real & inside, 0)
    x = own.to(tl.float32) * tl.load(convolution + (WIDTH - 1) * NUM_CHANNELS + columns, inside, 0)
    for back in tl.static_range(1, WIDTH):
        tap = WIDTH - 1 - back
        new = channels + (tokens - back) * CHANNELS_STRIDE + columns
        old = history + (offsets + tap) * NUM_CHANNELS + columns
        earlier = tl.load(new, real & inside & (offsets >= back), 0).to(tl.float32)
        earlier += tl.load(old, real & inside & (offsets < back), 0)
        x = tl.fma(earlier, tl.load(convolution + tap * NUM_CHANNELS + columns, inside, 0), x)
    x *= tl.sigmoid(x)

    if value_head < 0:
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] + _LENGTH_EPS)
        x *= tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    else:
        b = tl.load(ba + tokens * BA_STRIDE + value_head, real, 0)
        a = tl.load(ba + tokens * BA_STRIDE + VALUE_HEADS + value_head, real, 0)
        if copy_to is not None:
            tl.store(copy_to + copies + NUM_CHANNELS + value_head, b, real)
            tl.store(copy_to + copies + NUM_CHANNELS + VALUE_HEADS + value_head, a, real)
        biased = a.to(tl.float32) + tl.load(decay_biases + value_head)
        softplus = tl.maximum(biased, 0.0) + tl.log(1 + tl.exp(-tl.abs(biased)))
        cells = tokens * VALUE_HEADS + value_head
        tl.store(log_decays + cells, -tl.load(decay_rates + value_head) * softplus, real)
        tl.store(betas + cells, tl.sigmoid(b.to(tl.float32)), real)
    tl.store(qkv + (tokens * (2 * KEY_HEADS + VALUE_HEADS) + head) * DIM + dims, x, real)
    if copy_to is not None:
        tl.store(copy_to + copies + columns, own, real & inside)
