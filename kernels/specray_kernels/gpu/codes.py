"""Quantized weights on a GPU: their layout, and how a kernel widens them.

A row is cut into blocks, and a block into 2 or 4 parts of equal width, each within one group. Word
j of a block holds the code of each part's input j, in 16 bits. So a part is widened by operations
on whole words, two to a register, and lands where the tensor cores want it.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.operands import Matrix
from specray_kernels.quantized import BITS, Quantized
from specray_kernels.reference.unpacking import split_headers

_BLOCK_INPUTS = 128  # at most


def pack(weight: Quantized, bias: Tensor | None, device: torch.device) -> Matrix:
    """`data` is [..., blocks, outputs, words] int16, and `headers` [..., n, outputs] int32.

    A header is that of `Quantized.headers`, or for fp4, the scales of a block's four parts.
    """
    on_device = weight.with_rows({name: x.to(device) for name, x in weight.by_output.items()})
    grouping, codes, factors = weight.grouping, on_device.codes, on_device.factors
    bits = BITS[grouping.format]
    width = min(grouping.size, _BLOCK_INPUTS * bits // 16)
    codes = F.pad(codes, (0, -codes.shape[-1] % (2 * width)))
    if bits == 4:
        parts = (
            torch.stack([codes & 15, codes >> 4], -1).flatten(-2).unflatten(-1, (-1, 2, 2, width))
        )
        codes = parts[..., 0, :] | parts[..., 1, :] << 4
    low_and_high = codes.reshape(*weight.shape[:-1], -1, 2, width).mT
    words = low_and_high.transpose(-4, -3).contiguous().view(torch.int16)[..., 0]

    num_groups = -(-words.shape[-3] * width * 16 // bits // grouping.size)
    scales, missing = on_device.scales, (0, num_groups - weight.scales.shape[-1])
    if grouping.format == "mxfp4":  # relative to the row's largest, so that 16 bits hold them
        largest = scales.amax(-1, keepdim=True)
        scales, factors = (
            (scales.int() - largest + 127).clamp(min=0).byte(),
            (largest - 127.0).exp2(),
        )
    elif factors is not None:
        factors = factors * 256  # E4M3 is widened as in `Quantized.headers`
    if factors is None:
        headers = F.pad(on_device.headers(), missing)
    else:
        headers, factors = F.pad(scales, missing).view(torch.int32), factors.contiguous()
    order = None if weight.input_order is None else weight.input_order.to(device)
    sizes = weight.shape[-2], weight.num_inputs
    return Matrix(words, *sizes, bias, grouping, headers.mT.contiguous(), factors, order)


def read_rows(matrix: Matrix, rows: Tensor) -> Tensor:
    """Undoes the packing of some rows: see `unpacking.ReadRows`."""
    if not (grouping := matrix.grouping):
        return matrix.data[rows].float()
    assert matrix.headers is not None
    bits, headers = BITS[grouping.format], matrix.headers.T[rows].contiguous()
    words = matrix.data.transpose(0, 1)[rows]
    parts = [words >> shift & (1 << bits) - 1 for shift in range(0, 16, bits)]
    codes = torch.stack(parts, 2).flatten(1).byte()
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    factors, zeros = None if matrix.factors is None else matrix.factors[rows], None
    if factors is None:
        scales, zeros = split_headers(headers, grouping.format)
    else:
        scales = headers.view(torch.uint8)
        factors = factors / 256 if grouping.format == "nvfp4" else factors
    codes = F.pad(codes, (0, scales.shape[1] * grouping.size * bits // 8 - codes.shape[1]))
    return Quantized(grouping, matrix.num_inputs, codes, scales, zeros, factors).dequantize()


@triton.constexpr_function
def write_ptx(format, part, is_bf16):
    """The code that makes two weights $0 of two words $1, as level * $2 + $3.

    Triton would handle the two halves of a register one by one, and the product would then wait
    for arithmetic, not for memory. `lop3` with 0xea is a & b | c, and with 0xae, ~a & b | c.
    """
    bits, both = 8 if format.endswith("8") else 4, 0x10001  # `both` repeats a constant
    fma = "fma.rn.bf16x2" if is_bf16 else "fma.rn.f16x2"
    if format.startswith("int"):
        # A code in the fraction of the float `base` adds to it exactly. u takes it away again.
        base, one = (0x4300, 0x3F80) if is_bf16 else (0x6400, 0x3C00)
        mask, negated = (1 << bits) - 1, 0x8000 | base
        make_u = f"mov.b32 u, {both * (negated | mask & 128)};"
        if bits == 8 and is_bf16:  # its fraction has 7 bits, so the 8th picks -128 or -256
            mask, make_u = 127, f"lop3.b32 u, t, {both * 128}, {both * negated}, 0xae;"
        steps = (
            f"shr.b32 t, $1, {bits * part}; {make_u} mov.b32 v, {both * one};"
            f"lop3.b32 t, t, {both * mask}, {both * base}, 0xea; {fma} t, t, v, u;"
        )
    else:  # the sign goes to the top, and the exponent to the end of the wider exponent
        distance = (8 if is_bf16 else 5) - bits // 2
        mask = ((1 << bits - 1) - 1) << 16 - bits - distance
        steps = (
            f"shl.b32 t, $1, {16 - bits - bits * part}; shr.b32 u, t, {distance};"
            f"and.b32 u, u, {both * mask}; lop3.b32 t, t, {both * 0x8000}, u, 0xea;"
        )
    return f"{{ .reg .b32 t, u, v; {steps} {fma} $0, t, $2, $3; }}"


@triton.jit
def widen(words, header, like, PART: tl.constexpr, FORMAT: tl.constexpr, USE_PTX: tl.constexpr):
    """A part's weights in the type of `like`, from words [outputs, width] and its header."""
    scales, zeros = _read_header(header[:, None], PART, FORMAT)
    if USE_PTX:
        # Moving a float's bits changes its exponent's bias, which the scale makes up for.
        IS_BF16: tl.constexpr = like.dtype == tl.bfloat16
        offsets = zeros
        if FORMAT == "fp8":
            scales *= 2.0**112 if IS_BF16 else 1.0
        elif FORMAT == "nvfp4" or FORMAT == "mxfp4":
            scales *= 2.0**126 if IS_BF16 else 2.0**14
        else:
            offsets = -zeros * scales.to(like.dtype)
        weights = tl.inline_asm_elementwise(
            write_ptx(FORMAT, PART, IS_BF16),
            "=r,r,r,r",
            [words, scales.to(like.dtype), offsets.to(like.dtype)],
            like.dtype,
            is_pure=True,
            pack=2,
        )
    else:
        weights = ((_read_levels(words, PART, FORMAT) - zeros) * scales).to(like.dtype)
    return weights


@triton.jit
def _read_header(header, PART: tl.constexpr, FORMAT: tl.constexpr):
    """The scales and the zeros, in float32."""
    zeros = tl.zeros(header.shape, tl.float32)
    if FORMAT == "fp8":
        scales = header.to(tl.float32, bitcast=True)
    elif FORMAT == "nvfp4":
        scales = _widen_e4m3(header >> 8 * PART)
    elif FORMAT == "mxfp4":
        scales = ((header >> 8 * PART & 255) << 23).to(tl.float32, bitcast=True)
    else:
        scales = (header & -256).to(tl.float32, bitcast=True)
        zeros = (header & 255).to(tl.float32)
        zeros = zeros / 16 if FORMAT == "int4" else zeros - 128
    return scales, zeros


@triton.jit
def _read_levels(words, PART: tl.constexpr, FORMAT: tl.constexpr):
    codes = words.to(tl.int32) >> (8 if FORMAT == "int8" or FORMAT == "fp8" else 4) * PART
    if FORMAT == "int4":
        levels = (codes & 15).to(tl.float32)
    elif FORMAT == "int8":
        levels = ((codes & 255) - 128).to(tl.float32)
    elif FORMAT == "fp8":
        levels = _widen_e4m3(codes)
    else:
        bits = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16)
        levels = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    return levels


@triton.jit
def _widen_e4m3(codes):
    """The lowest byte's value, divided by 256. An A100 has no fp8 type."""
    bits = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32)
