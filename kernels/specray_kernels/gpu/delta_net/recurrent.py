"""The delta rule token by token, for decoding and verifying.

A program holds one value head's whole state in registers, so it reads it once, and can also
normalize the head's outputs.
"""

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.delta_net.common import (
    MAX_RECURRENT_TOKENS,
    VARYING,
    Prepared,
    find_qkv,
    find_tokens,
    head_constants,
    norm_and_gate,
    sum_rows,
)
from specray_kernels.operands import DeltaNetParams, Ragged

# The registers of a multiprocessor then fit two programs, so one loads while the other computes.
_NUM_WARPS = 4
_TILE_CHANNELS = tl.constexpr(1024)


def recur(
    prepared: Prepared,
    net: DeltaNetParams,
    states: Tensor,
    ragged: Ragged,
    batch_invariant: bool,  # then it runs all requests
    out: Tensor | None = None,  # in a pass, with the strided `gates`
    gates: Tensor | None = None,
    inputs: Tensor | None = None,  # in a commit, with `num_kept`
    num_kept: Tensor | None = None,
) -> None:
    """Runs the requests with few tokens. A commit also moves on all convolutions' histories.

    Those have programs of their own in this launch, which comes after the one that reads them.
    """
    num_shifts = 0 if inputs is None else triton.cdiv(net.num_channels, _TILE_CHANNELS.value)
    _recur[net.num_value_heads + num_shifts, len(ragged.context_lens)](
        out,
        *prepared,
        gates,
        inputs,
        net.norm,
        net.eps,
        states,
        ragged.query_starts,
        ragged.block_starts,
        ragged.block_ids,
        num_kept,
        STATE_STRIDE=states.stride(0),
        GATES_STRIDE=0 if gates is None else gates.stride(0),
        NUM_CHANNELS=net.num_channels,
        HISTORY_LEN=len(net.convolution) - 1,
        INVARIANT=batch_invariant,
        **head_constants(net),
        num_warps=_NUM_WARPS,
        enable_fp_fusion=not batch_invariant,
    )


@triton.jit(do_not_specialize=VARYING)
def _recur(
    out,
    qkv,
    log_decays,
    betas,
    gates,
    inputs,
    norm,
    eps,
    states,
    query_starts,
    block_starts,
    block_ids,
    num_kept,
    STATE_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    HISTORY_LEN: tl.constexpr,
    INVARIANT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
):
    head, request = tl.program_id(0), tl.program_id(1)
    first, count = find_tokens(query_starts, num_kept, request)
    if count <= 0:
        return
    first = first.to(tl.int64)
    state_id = tl.load(block_ids + tl.load(block_starts + request)).to(tl.int64)
    state = states + state_id * STATE_STRIDE
    if inputs is not None:  # noqa: SIM102 (this test is made at compile time)
        if head >= VALUE_HEADS:
            STRIDE: tl.constexpr = NUM_CHANNELS + 2 * VALUE_HEADS
            history, kept = state + VALUE_HEADS * KEY_DIM * VALUE_DIM, inputs + first * STRIDE
            tile = head - VALUE_HEADS
            _shift_history(history, kept, count, tile, STRIDE, NUM_CHANNELS, HISTORY_LEN)
            return
    if not INVARIANT and count > MAX_RECURRENT_TOKENS:
        return

    dims = tl.arange(0, DIM)
    is_value = dims < VALUE_DIM
    cells = state + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + dims[None, :]
    stored = (dims < KEY_DIM)[:, None] & is_value[None, :]
    memory = tl.load(cells, stored, 0)
    for offset in range(count):
        token = first + offset
        queries, keys, values = find_qkv(qkv, token, head, KEY_HEADS, VALUE_HEADS, DIM)
        key, value = tl.load(keys + dims).to(tl.float32), tl.load(values + dims).to(tl.float32)
        beta = tl.load(betas + token * VALUE_HEADS + head)
        log_decay = tl.load(log_decays + token * VALUE_HEADS + head)
        if out is not None:  # all loads come first, so that they are waited for together
            gate = tl.load(gates + token * GATES_STRIDE + head * VALUE_DIM + dims, is_value, 0)
            query, weight = tl.load(queries + dims), tl.load(norm + dims, is_value, 0)

        memory *= tl.exp(log_decay)
        correction = beta * (value - sum_rows(key[:, None] * memory, INVARIANT))
        memory = tl.fma(key[:, None], correction[None, :], memory)
        if out is not None:
            read = tl.sum(query.to(tl.float32)[:, None] * memory, 0)
            result = norm_and_gate(read, weight, gate, eps, VALUE_DIM)
            tl.store(out + (token * VALUE_HEADS + head) * VALUE_DIM + dims, result, is_value)
    if out is None:
        tl.store(cells, memory, stored)


@triton.jit
def _shift_history(
    history,  # [HISTORY_LEN, NUM_CHANNELS]
    kept,  # [count, STRIDE]
    count,
    tile,
    STRIDE: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    HISTORY_LEN: tl.constexpr,
):
    """Makes a tile of `history` the last rows of itself followed by `kept`."""
    rows = tl.arange(0, triton.next_power_of_2(HISTORY_LEN))[:, None]
    columns = tile * _TILE_CHANNELS + tl.arange(0, _TILE_CHANNELS)[None, :]
    inside, offsets = (rows < HISTORY_LEN) & (columns < NUM_CHANNELS), count + rows - HISTORY_LEN
    new = tl.load(kept + offsets * STRIDE + columns, inside & (offsets >= 0), 0).to(tl.float32)
    old = tl.load(history + (count + rows) * NUM_CHANNELS + columns, inside & (offsets < 0), 0)
    tl.debug_barrier()  # every thread must have read its rows before any is overwritten
    tl.store(history + rows * NUM_CHANNELS + columns, new + old, inside)
