"""How a kernel turns a block of codes into floats. codes.py describes the block.

A weight is level * scale + offset, rounded once. In 16 bits that is written in PTX, for two weights
at a time. Triton would handle the halves of a register one by one, and the product would then wait
for arithmetic, not for memory.
"""

import triton
import triton.language as tl

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def widen(words, headers, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """Weights [outputs, block], from words [outputs, width] int16 and headers [outputs, n] int32.

    Spreading, splitting and joining only rename registers, as long as all that they handle comes
    from loads and constants. With a `tl.arange` in here, the weights would pass shared memory.
    """
    BLOCK: tl.constexpr = words.shape[1] * 16 // _count_bits(FORMAT)
    scales, offsets = _read_headers(headers, DTYPE, FORMAT)
    return _widen_parts(words, _spread(scales, BLOCK), _spread(offsets, BLOCK), 0, FORMAT)


@triton.jit
def _widen_parts(words, scales, offsets, FIRST: tl.constexpr, FORMAT: tl.constexpr):
    """The parts that `scales` covers. They are joined last, since PTX wants two of one part."""
    NUM_PARTS: tl.constexpr = scales.shape[1] // words.shape[1]
    if NUM_PARTS == 1:
        weights = _widen_part(words, scales, offsets, FIRST, FORMAT)
    else:
        left_scales, right_scales = _halve(scales)
        left_offsets, right_offsets = _halve(offsets)
        left = _widen_parts(words, left_scales, left_offsets, FIRST, FORMAT)
        right = _widen_parts(words, right_scales, right_offsets, FIRST + NUM_PARTS // 2, FORMAT)
        weights = tl.join(left, right).permute(0, 2, 1).reshape(scales.shape)
    return weights


@triton.jit
def _halve(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _spread(x, WIDTH: tl.constexpr):
    repeated = x[:, :, None].broadcast_to(x.shape[0], x.shape[1], WIDTH // x.shape[1])
    return repeated.reshape(x.shape[0], WIDTH)


@triton.jit
def _widen_part(words, scales, offsets, PART: tl.constexpr, FORMAT: tl.constexpr):
    if HAS_PTX and scales.dtype != tl.float32:
        PTX: tl.constexpr = write_ptx(FORMAT, PART, scales.dtype == tl.bfloat16)
        weights = tl.inline_asm_elementwise(
            PTX, "=r,r,r,r", [words, scales, offsets], scales.dtype, is_pure=True, pack=2
        )
    else:
        codes = words.to(tl.int32) >> _count_bits(FORMAT) * PART
        if FORMAT == "int4":
            levels = (codes & 15).to(tl.float32)
        elif FORMAT == "int8":
            levels = ((codes & 255) - 128).to(tl.float32)
        else:
            if FORMAT == "fp8":
                levels = _widen_e4m3(codes)
            else:
                bits = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16)
                levels = bits.to(tl.float16, bitcast=True).to(tl.float32)
            levels *= 2.0**-112 if scales.dtype == tl.bfloat16 else 1.0
        weights = (levels * scales + offsets).to(scales.dtype)
    return weights


@triton.jit
def _read_headers(headers, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """Each group's scale and offset, in `DTYPE`."""
    if FORMAT == "int4" or FORMAT == "int8":
        if DTYPE.is_fp32():
            scales, zeros = (headers & -256).to(tl.float32, bitcast=True), headers & 255
            offsets = -scales * (zeros / 16 if FORMAT == "int4" else zeros - 128)
        else:
            scales = headers.to(tl.int16).to(DTYPE, bitcast=True)
            offsets = (headers >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        # A code's bits are moved into a float whose exponent has a greater bias, which the scale
        # makes up for: 8 or 14 more in float16, and another 112 in bfloat16.
        GAIN: tl.constexpr = 2.0**112 if DTYPE.is_bf16() else 1.0
        if FORMAT == "fp8":
            scales = headers.to(tl.float32, bitcast=True) * GAIN
        else:
            codes = tl.interleave(headers, headers >> 16)
            codes = tl.interleave(codes, codes >> 8)
            if FORMAT == "nvfp4":
                scales = _widen_e4m3(codes)
            else:
                scales = ((codes & 255) << 23).to(tl.float32, bitcast=True)
            scales *= GAIN * 2.0**14
        scales = scales.to(DTYPE)
        offsets = tl.zeros_like(scales)
    return scales, offsets


@triton.jit
def _widen_e4m3(codes):
    """The lowest byte's value, divided by 256. An A100 has no fp8 type."""
    bits = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.constexpr_function
def _count_bits(format):
    return 8 if format.endswith("8") else 4


@triton.constexpr_function
def write_ptx(format, part, is_bf16):
    """The code that makes two weights $0 of two words $1, as level * $2 + $3.

    `lop3` with 0xea is a & b | c, and with 0xae, ~a & b | c.
    """
    bits, both = _count_bits(format), 0x10001  # `both` repeats a constant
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
