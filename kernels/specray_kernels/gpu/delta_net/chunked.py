"""The delta rule chunk by chunk on tensor cores, for prompts.

Let S be the state before a chunk, d[i] the decay from there to token i, and D[i, j] the decay
from token j to token i. Token i adds outer(k[i], u[i]) to the state, where

    u[i] = beta[i] * (v[i] - d[i] * k[i] S - sum over j < i of D[i, j] * (k[i] . k[j]) * u[j])

and reads d[i] * q[i] S + sum over j <= i of D[i, j] * (q[i] . k[j]) * u[j]. The first is a
triangular system whose matrix does not depend on S, so one kernel inverts it for all chunks at
once. A second carries S from chunk to chunk, with five products for each.

Chunks count from a request's first token. The grids instead count *windows*, the batch's aligned
runs of CHUNK tokens, and so need no programs for its many short or empty requests. A prompt is
longer than a window, so any that overlaps one holds its first token or its last.
"""

import torch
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
)
from specray_kernels.gpu.ragged import find_request
from specray_kernels.operands import DeltaNetParams, Ragged

_CHUNK = 32  # at most MAX_RECURRENT_TOKENS
_SOLVE_WARPS = 2
_SCAN_WARPS = 8
# This forgets as well as any stronger decay, which would swamp the others in a running sum.
_MIN_LOG_DECAY = tl.constexpr(-20.0)


def scan_chunks(
    prepared: Prepared,
    net: DeltaNetParams,
    states: Tensor,
    ragged: Ragged,
    out: Tensor | None = None,  # in a pass, with the strided `gates`
    gates: Tensor | None = None,
    num_kept: Tensor | None = None,  # in a commit
) -> None:
    """Runs the requests with many tokens."""
    qkv, constants, num_requests = prepared.qkv, head_constants(net), len(ragged.context_lens)
    in_float32 = qkv.dtype == torch.float32
    chunk = 16 if in_float32 else _CHUNK
    num_windows = triton.cdiv(len(qkv), chunk)
    inverses = qkv.new_empty(len(qkv), net.num_value_heads, chunk)
    scores = None if out is None else torch.empty_like(inverses)
    log_totals = torch.empty_like(prepared.log_decays)
    _solve_chunks[net.num_value_heads, num_windows, 2](
        inverses,
        scores,
        log_totals,
        *prepared,
        ragged.query_starts,
        num_kept,
        num_requests,
        KEY_HEADS=net.num_key_heads,
        VALUE_HEADS=net.num_value_heads,
        DIM=constants["DIM"],
        CHUNK=chunk,
        NUM_LEVELS=chunk.bit_length() - 1,
        PRECISION="ieee" if in_float32 else "tf32",
        num_warps=_SOLVE_WARPS,
    )
    _scan_chunks[net.num_value_heads, num_windows](
        out,
        qkv,
        inverses,
        scores,
        log_totals,
        gates,
        net.norm,
        net.eps,
        states,
        ragged.query_starts,
        ragged.block_starts,
        ragged.block_ids,
        num_kept,
        num_requests,
        STATE_STRIDE=states.stride(0),
        GATES_STRIDE=0 if gates is None else gates.stride(0),
        CHUNK=chunk,
        **constants,
        num_warps=_SCAN_WARPS,
    )


@triton.jit(do_not_specialize=VARYING)
def _solve_chunks(
    inverses,  # [T, VALUE_HEADS, CHUNK]: u = inverses @ (v - d * kS)
    scores,  # [T, VALUE_HEADS, CHUNK]: D[i, j] * (q[i] . k[j]), or None in a commit
    log_totals,  # [T, VALUE_HEADS]: log d
    qkv,
    log_decays,
    betas,
    query_starts,
    num_kept,
    num_requests,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    NUM_LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The chunk that starts in a window, of the request at the window's first or last token."""
    head, window, at_last = tl.program_id(0), tl.program_id(1) * CHUNK, tl.program_id(2)
    request = find_request(query_starts, num_requests, window + at_last * (CHUNK - 1))
    first, count = find_tokens(query_starts, num_kept, request)
    start = window + first % CHUNK
    at_both = (at_last == 1) & (first <= window)
    if (count <= MAX_RECURRENT_TOKENS) | (start >= first + count) | at_both:
        return

    members, dims = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    rows, columns = members[:, None], members[None, :]
    tokens = (start + members).to(tl.int64)
    real, cells = tokens < first + count, tokens * VALUE_HEADS + head
    totals = tl.cumsum(tl.maximum(tl.load(log_decays + cells, real, 0), _MIN_LOG_DECAY), 0)
    tl.store(log_totals + cells, totals, real)
    decays = tl.exp(tl.where(rows >= columns, totals[:, None] - totals[None, :], -float("inf")))

    queries, keys, _ = find_qkv(qkv, tokens[:, None], head, KEY_HEADS, VALUE_HEADS, DIM)
    key_tile = tl.load(keys + dims, real[:, None], 0)
    places = cells[:, None] * CHUNK + columns
    if scores is not None:
        products = _dot(tl.load(queries + dims, real[:, None], 0), tl.trans(key_tile))
        tl.store(scores + places, products * decays, real[:, None])

    # The system is I + `lower`, below the diagonal. Each level doubles the diagonal blocks that
    # are inverted, by inv([[A, 0], [C, B]]) = [[inv(A), 0], [-inv(B) C inv(A), inv(B)]]. A power
    # series would be as short, but its terms grow huge where keys repeat.
    beta = tl.load(betas + cells, real, 0)
    lower = _dot(key_tile, tl.trans(key_tile)) * decays * beta[:, None]
    levels = tl.where(rows > columns, rows ^ columns, 0)  # the highest bit is a cell's level
    inverse = tl.where(rows == columns, 1.0, tl.where(levels == 1, -lower, 0.0))
    for level in tl.static_range(1, NUM_LEVELS):
        corners = tl.dot(
            inverse, tl.where(levels >> level == 1, lower, 0.0), input_precision=PRECISION
        )
        inverse -= tl.dot(corners, inverse, input_precision=PRECISION)
    tl.store(inverses + places, inverse * beta[None, :], real[:, None])


@triton.jit(do_not_specialize=VARYING)
def _scan_chunks(
    out,
    qkv,
    inverses,
    scores,
    log_totals,
    gates,
    norm,
    eps,
    states,
    query_starts,
    block_starts,
    block_ids,
    num_kept,
    num_requests,
    STATE_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
):
    """One value head of the prompt that starts in a window.

    All products are transposed, so that values run down the rows. Then whatever depends on the
    state is a left operand, which tensor cores take from registers.
    """
    head, window = tl.program_id(0), tl.program_id(1) * CHUNK
    request = find_request(query_starts, num_requests, window + CHUNK - 1)
    first, count = find_tokens(query_starts, num_kept, request)
    if (count <= MAX_RECURRENT_TOKENS) | (first < window):
        return

    members, dims = tl.arange(0, CHUNK), tl.arange(0, DIM)
    is_value = dims < VALUE_DIM
    state_id = tl.load(block_ids + tl.load(block_starts + request)).to(tl.int64)
    state = states + state_id * STATE_STRIDE + head * KEY_DIM * VALUE_DIM
    state += dims[None, :] * VALUE_DIM + dims[:, None]
    stored = (dims < KEY_DIM)[None, :] & is_value[:, None]
    memory = tl.load(state, stored, 0)
    weight = tl.load(norm + dims, is_value, 0)[:, None]
    rows, columns = members[:, None], members[None, :]
    for offset in tl.range(0, count, CHUNK, num_stages=3):
        token, real = (first + offset).to(tl.int64), members < count - offset
        cell = token * VALUE_HEADS + head
        queries, keys, values = find_qkv(qkv, token, head, KEY_HEADS, VALUE_HEADS, DIM)
        in_qkv = rows * ((2 * KEY_HEADS + VALUE_HEADS) * DIM) + dims[None, :]
        in_square = rows * (VALUE_HEADS * CHUNK) + columns
        totals = tl.load(log_totals + cell + members * VALUE_HEADS, real, 0)
        last_total, decays = tl.min(totals), tl.exp(totals)[None, :]

        key_tile = tl.load(keys + in_qkv, real[:, None], 0)
        recalled = _dot(memory, tl.trans(key_tile))
        if out is not None:
            reads = _dot(memory, tl.trans(tl.load(queries + in_qkv, real[:, None], 0)))
        value_tile = tl.trans(tl.load(values + in_qkv, real[:, None], 0)).to(tl.float32)
        inverse = tl.load(inverses + cell * CHUNK + in_square, real[:, None], 0)
        corrections = _dot(value_tile - decays * recalled, tl.trans(inverse))
        if out is not None:
            score_tile = tl.load(scores + cell * CHUNK + in_square, real[:, None], 0)
            reads = _dot(corrections, tl.trans(score_tile), reads * decays)
            written = real[None, :] & is_value[:, None]
            in_gates = columns * GATES_STRIDE + head * VALUE_DIM + dims[:, None]
            gate = tl.load(gates + token * GATES_STRIDE + in_gates, written, 0)
            in_out = columns * (VALUE_HEADS * VALUE_DIM) + dims[:, None]
            result = norm_and_gate(reads, weight, gate, eps, VALUE_DIM)
            tl.store(out + cell * VALUE_DIM + in_out, result, written)
        corrections *= tl.exp(last_total - totals)[None, :]
        memory = _dot(corrections, key_tile, memory * tl.exp(last_total))
    if out is None:
        tl.store(state, memory, stored)


@triton.jit
def _dot(left, right, sums=None):
    """In the dtype of `right`, with float32 sums."""
    return tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
