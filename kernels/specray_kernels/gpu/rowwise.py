"""The ops that handle each token alone. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.operands import AttentionParams, Ragged


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, (num_rows, width) = torch.empty_like(x), x.shape
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 512, 1), 16)
    _add_rms_norm[num_rows,](out, x, residual, weight, eps, width, block, num_warps=num_warps)
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    num_rows, width, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(num_rows, width)
    _silu_mul[num_rows, triton.cdiv(width, block)](out, gate_up, width, block)
    return out


def rope_store(qkv: Tensor, heads: AttentionParams, cache: Tensor, ragged: Ragged) -> None:
    _rope_store[len(qkv), heads.num_kv_heads](
        qkv,
        cache[0],
        cache[1],
        ragged.positions,
        ragged.slots,
        heads.cos_sin,
        heads.qk_norm,
        heads.eps,
        NUM_HEADS=heads.num_heads,
        NUM_KV_HEADS=heads.num_kv_heads,
        DIM=heads.head_dim,
        BLOCK_SIZE=cache.shape[3],
        PADDED_GROUP=triton.next_power_of_2(heads.num_heads // heads.num_kv_heads),
        PADDED_HALF=triton.next_power_of_2(heads.head_dim // 2),
    )


@triton.jit
def _add_rms_norm(out, x, residual, weight, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + cells, inside, 0).to(tl.float32)
    total += tl.load(residual + cells, inside, 0).to(tl.float32)
    total = total.to(residual.dtype.element_ty)
    tl.store(residual + cells, total, inside)
    total = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out + cells, total * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def _silu_mul(out, gate_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


# A batch's fields lie at any offset of one buffer, and each new alignment would compile again.
@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_store(
    qkv,
    keys,
    values,
    positions,
    slots,
    cos_sin,
    qk_norm,
    eps,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """One token's KV head, with the query heads that share it."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    row = qkv + token * (NUM_HEADS + 2 * NUM_KV_HEADS) * DIM
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * DIM
    lanes = tl.arange(0, PADDED_HALF)[None, :]
    inside = lanes < DIM // 2

    members = tl.arange(0, PADDED_GROUP)[:, None]
    queries = row + (kv_head * GROUP + members) * DIM
    _rotate(queries, queries, lanes, inside & (members < GROUP), angles, qk_norm, 0, eps, DIM)

    cell = ((slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM
    key = row + (NUM_HEADS + kv_head) * DIM
    _rotate(keys + cell, key, lanes, inside, angles, qk_norm, DIM, eps, DIM)
    dims = tl.arange(0, 2 * PADDED_HALF)
    tl.store(values + cell + dims, tl.load(key + NUM_KV_HEADS * DIM + dims, dims < DIM), dims < DIM)


@triton.jit
def _rotate(out, heads, lanes, mask, angles, norm, norm_start, eps, DIM: tl.constexpr):
    HALF: tl.constexpr = DIM // 2
    inside = lanes < HALF
    first = tl.load(heads + lanes, mask, 0).to(tl.float32)
    second = tl.load(heads + HALF + lanes, mask, 0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + eps)
        first *= scale * tl.load(norm + norm_start + lanes, inside, 0).to(tl.float32)
        second *= scale * tl.load(norm + norm_start + HALF + lanes, inside, 0).to(tl.float32)
    cos, sin = tl.load(angles + lanes, inside, 0), tl.load(angles + HALF + lanes, inside, 0)
    # Several threads may hold one element, and all must have read it before any overwrites it.
    tl.debug_barrier()
    tl.store(out + lanes, first * cos - second * sin, mask)
    tl.store(out + HALF + lanes, second * cos + first * sin, mask)
