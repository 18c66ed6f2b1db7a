"""How a kernel turns a block of codes into floats. codes.py describes the block.

A weight is level * scale + offset, rounded once. In 16 bits that is written in PTX, for two weights
at a time. Triton would handle the halves of a register one by one, and the product would then wait
for arithmetic, not for memory.
"""

import triton
import triton.language as tl

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def widen_block(words, headers, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """All parts, side by side."""
    weights = _join(
        widen_part(words, headers, 0, DTYPE, FORMAT), widen_part(words, headers, 1, DTYPE, FORMAT)
    )
    if _count_bits(FORMAT) == 4:
        third = widen_part(words, headers, 2, DTYPE, FORMAT)
        weights = _join(weights, _join(third, widen_part(words, headers, 3, DTYPE, FORMAT)))
    return weights


@triton.jit
def widen_part(words, headers, PART: tl.constexpr, DTYPE: tl.constexpr, FORMAT: tl.constexpr):
    """Weights [outputs, width], from words [outputs, width] int16 and headers [outputs, n]."""
    scales, offsets = _read_headers(_pick_headers(headers, PART, FORMAT), DTYPE, FORMAT)
    scales, offsets = _spread(scales, words), _spread(offsets, words)
    if HAS_PTX and not DTYPE.is_fp32():
        PTX: tl.constexpr = write_ptx(FORMAT, PART, DTYPE.is_bf16())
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
            levels *= 2.0**-112 if DTYPE.is_bf16() else 1.0
        weights = (levels * scales + offsets).to(DTYPE)
    return weights


@triton.jit
def _pick_headers(headers, PART: tl.constexpr, FORMAT: tl.constexpr):
    """Those of one part's groups."""
    if FORMAT == "nvfp4" or FORMAT == "mxfp4":
        headers >>= 8 * PART
    elif _count_bits(FORMAT) == 4:
        headers = _pick_half(_pick_half(headers, PART // 2), PART % 2)
    else:
        headers = _pick_half(headers, PART)
    return headers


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
        elif FORMAT == "nvfp4":
            scales = _widen_e4m3(headers) * (GAIN * 2.0**14)
        else:
            scales = ((headers & 255) << 23).to(tl.float32, bitcast=True) * (GAIN * 2.0**14)
        scales = scales.to(DTYPE)
        offsets = tl.zeros_like(scales)
    return scales, offsets


@triton.jit
def _widen_e4m3(codes):
    """The lowest byte's value, divided by 256. An A100 has no fp8 type."""
    bits = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


# These three only rename registers, as long as all that they handle comes from loads and constants.
# If a `tl.arange` fed them, the weights would pass through shared memory.


@triton.jit
def _join(left, right):
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _pick_half(x, HALF: tl.constexpr):
    """A single column belongs to both halves."""
    if x.shape[1] > 1:
        x = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()[HALF]
    return x


@triton.jit
def _spread(x, like):
    repeated = x[:, :, None].broadcast_to(x.shape[0], x.shape[1], like.shape[1] // x.shape[1])
    return repeated.reshape(like.shape)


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
