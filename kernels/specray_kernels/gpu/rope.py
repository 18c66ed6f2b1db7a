"""Rope, alone or with the norms of the heads and the KV store. It computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.fp8_cache import narrow
from specray_kernels.operands import AttentionParams, Ragged, RopeParams, fp8_as_bytes

_TILE_HEADS = 8


def rotate(x: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
    num_tokens, num_heads, dim = x.shape
    _rotate_heads[num_tokens, triton.cdiv(num_heads, _TILE_HEADS)](
        x,
        positions,
        cos_sin,
        x.stride(0),
        x.stride(1),
        NUM_HEADS=num_heads,
        DIM=dim,
        TILE_HEADS=_TILE_HEADS,
        PADDED_HALF=triton.next_power_of_2(dim // 2),
    )


def rope_store(
    qkv: Tensor, heads: AttentionParams, rope: RopeParams, cache: Tensor, ragged: Ragged
) -> None:
    _rope_store[len(qkv), heads.num_kv_heads](
        qkv,
        *fp8_as_bytes(cache),
        ragged.positions,
        ragged.slots,
        rope.cos_sin,
        rope.qk_norm,
        rope.eps,
        ROW_LEN=qkv.shape[1],
        NUM_HEADS=heads.num_heads,
        NUM_KV_HEADS=heads.num_kv_heads,
        DIM=heads.head_dim,
        VALUE_NORM=rope.value_norm,
        BLOCK_SIZE=cache.shape[3],
        PADDED_MEMBERS=triton.next_power_of_2(heads.num_heads // heads.num_kv_heads + 1),
        PADDED_HALF=triton.next_power_of_2(heads.head_dim // 2),
    )


# A batch's fields lie at any offset of one buffer, and each new alignment would compile again.
@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rotate_heads(
    x,
    positions,
    cos_sin,
    token_stride,
    head_stride,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    x += token * token_stride + heads * head_stride
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * DIM
    halves = _rotate(x, heads < NUM_HEADS, angles, None, 0.0, DIM, PADDED_HALF)
    _store_halves(x, halves, heads < NUM_HEADS, DIM)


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
    ROW_LEN: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """One token's KV head. The query heads that share it and then the key are rotated at once."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, position = tl.load(slots + token).to(tl.int64), tl.load(positions + token).to(tl.int64)
    if slot < 0:
        return
    row, dims = qkv + token * ROW_LEN, tl.arange(0, 2 * PADDED_HALF)
    value = tl.load(row + (NUM_HEADS + NUM_KV_HEADS + kv_head) * DIM + dims, dims < DIM, 0)
    cell = ((slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM

    members = tl.arange(0, PADDED_MEMBERS)[:, None]
    is_key = members == GROUP
    heads = row + tl.where(is_key, NUM_HEADS + kv_head, kv_head * GROUP + members) * DIM
    if qk_norm is not None:
        qk_norm += is_key * DIM
    angles = cos_sin + position * DIM
    halves = _rotate(heads, members <= GROUP, angles, qk_norm, eps, DIM, PADDED_HALF)
    _store_halves(heads, halves, members < GROUP, DIM)
    _store_halves(keys + cell + 0 * members, halves, is_key, DIM)
    if VALUE_NORM:
        value = value.to(tl.float32)
        value *= tl.rsqrt(tl.sum(value * value) / DIM + eps)
    tl.store(values + cell + dims, narrow(value, values.dtype.element_ty), dims < DIM)


@triton.jit
def _rotate(heads, real, angles, norms, eps, DIM: tl.constexpr, PADDED_HALF: tl.constexpr):
    """The two halves of the rotated heads. `heads`, `real` and `norms` are [heads, 1]."""
    HALF: tl.constexpr = DIM // 2
    lanes = tl.arange(0, PADDED_HALF)[None, :]
    inside = lanes < HALF
    first = tl.load(heads + lanes, real & inside, 0).to(tl.float32)
    second = tl.load(heads + HALF + lanes, real & inside, 0).to(tl.float32)
    cos, sin = tl.load(angles + lanes, inside, 0), tl.load(angles + HALF + lanes, inside, 0)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + eps)
        first *= scale * tl.load(norms + lanes, inside, 0)
        second *= scale * tl.load(norms + HALF + lanes, inside, 0)
    # Several threads may hold one element, and all must have read it before any overwrites it.
    tl.debug_barrier()
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _store_halves(heads, halves, real, DIM: tl.constexpr):
    lanes = tl.arange(0, halves[0].shape[1])[None, :]
    for half in tl.static_range(2):
        values = narrow(halves[half], heads.dtype.element_ty)
        tl.store(heads + half * (DIM // 2) + lanes, values, real & (lanes < DIM // 2))
