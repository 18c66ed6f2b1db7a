"""Norms and activations, which handle each token alone. They compute in float32."""

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.operands import Activation

_BLOCK = 1024


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    out, (num_rows, width) = x.new_empty(x.shape), x.shape
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 512, 1), 16)
    _rms_norm[num_rows,](
        out, x, residual, weight, eps, x.stride(0), width, block, num_warps=num_warps
    )
    return out


def gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    out, (num_rows, width) = gates.new_empty(gates.shape), gates.shape
    _gate[num_rows, triton.cdiv(width, _BLOCK)](
        out, gates, values, gates.stride(0), values.stride(0), activation, width, _BLOCK
    )
    return out


def soft_cap(logits: Tensor, cap: float) -> None:
    num_rows, width = logits.shape
    _soft_cap[num_rows, triton.cdiv(width, _BLOCK)](logits, cap, width, _BLOCK)


@triton.jit
def _rms_norm(out, x, residual, weight, eps, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, row * WIDTH + columns
    weights = tl.load(weight + columns, inside)
    total = tl.load(x + row * stride + columns, inside, 0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + cells, inside, 0).to(tl.float32)
        total = total.to(residual.dtype.element_ty)
        # Several threads may hold one element, and all must have read it before any overwrites it.
        tl.debug_barrier()
        tl.store(residual + cells, total, inside)
        total = total.to(tl.float32)
    tl.store(out + cells, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * weights, inside)


@triton.jit
def _gate(
    out,
    gates,
    values,
    gate_stride,
    value_stride,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    g = tl.load(gates + row * gate_stride + columns, inside, 0).to(tl.float32)
    v = tl.load(values + row * value_stride + columns, inside, 0).to(tl.float32)
    if ACTIVATION == "silu":
        v *= g * tl.sigmoid(g)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x)
        v *= g * tl.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
    elif ACTIVATION == "sigmoid":
        v *= tl.sigmoid(g)
    else:
        g = tl.minimum(g, 7.0)
        v = (tl.clamp(v, -7.0, 7.0) + 1) * g * tl.sigmoid(1.702 * g)
    tl.store(out + row * WIDTH + columns, v, inside)


@triton.jit
def _soft_cap(logits, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = logits + tl.program_id(0).to(tl.int64) * WIDTH + columns
    tl.store(cells, cap * tanh(tl.load(cells, columns < WIDTH, 0) / cap), columns < WIDTH)


@triton.jit
def tanh(x):
    """Triton's interpreter lacks libdevice's."""
    return 2 * tl.sigmoid(2 * x) - 1
