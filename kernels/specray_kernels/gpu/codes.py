"""The layout of quantized weights on a GPU.

A row is cut into blocks of inputs, and `data` is [..., blocks, outputs, width]. A block is cut into
2 or 4 parts of equal width, and its word j holds the code of each part's input j, in 16 bits. So a
part is widened by operations on whole words, two to a register, and lands where the tensor cores
want it. For FP8 products nothing is widened, and a block is the plain codes of one group.

`headers` is [..., blocks, outputs, n], but blocks within one group share an entry. A group has:

    int8, int4     a scale and an offset in the activations' 16 bits; for float32, as for fp8
    fp8            the int32 of `Quantized.headers`
    nvfp4, mxfp4   the byte of its scale; byte p of each int32 belongs to part p
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels.operands import Matrix
from specray_kernels.quantized import BITS, Quantized
from specray_kernels.reference.unpacking import split_headers

_BLOCK_INPUTS = 128
_LEAST_FP8_BLOCK = 32  # the inputs of one instruction of the FP8 tensor cores
_MIDDLES = {"int4": 0, "int8": 128}  # the code whose level is 0


def pack(
    weight: Quantized, bias: Tensor | None, dtype: torch.dtype, fp8_products: bool = False
) -> Matrix:
    """For activations of `dtype`, on the device that `weight` is on."""
    grouping = weight.grouping
    rounds_inputs = fp8_products and grouping.format == "fp8" and grouping.size >= _LEAST_FP8_BLOCK
    block = min(grouping.size, _BLOCK_INPUTS) if rounds_inputs else _BLOCK_INPUTS
    bits = BITS[grouping.format]
    blocks = _cut(weight.codes, block * bits // 8)
    data = blocks.view(torch.float8_e4m3fn) if rounds_inputs else _to_words(blocks, bits)
    headers, factors = _make_headers(weight, max(1, block // grouping.size), dtype)
    sizes = weight.shape[-2], weight.num_inputs
    return Matrix(data, *sizes, bias, grouping, headers, factors, weight.input_order, rounds_inputs)


def count_block_inputs(matrix: Matrix) -> int:
    return matrix.data.shape[-1] if matrix.rounds_inputs else _BLOCK_INPUTS


def _cut(rows: Tensor, width: int) -> Tensor:
    """From [..., outputs, n] to [..., blocks, outputs, width], filled up with zeros."""
    rows = F.pad(rows, (0, -rows.shape[-1] % width))
    return torch.unflatten(rows, -1, (-1, width)).transpose(-3, -2).contiguous()


def _to_words(blocks: Tensor, bits: int) -> Tensor:
    if bits == 4:
        parts = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).unflatten(-1, (2, 2, -1))
        blocks = (parts[..., 0, :] | parts[..., 1, :] << 4).flatten(-2)
    return torch.stack(blocks.chunk(2, -1), -1).flatten(-2).view(torch.int16)


def _make_headers(
    weight: Quantized, num_groups: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """The headers of blocks of `num_groups` groups, and the factors."""
    format, scales, factors = weight.grouping.format, weight.scales, weight.factors
    if format == "mxfp4":  # relative to the row's largest, so that 16 bits hold them
        largest = scales.amax(-1, keepdim=True)
        scales = (scales.int() - largest + 127).clamp(min=0).byte()
        return _cut(scales, num_groups), (largest - 127.0).exp2()
    if format == "nvfp4":  # E4M3 is widened as in `Quantized.headers`
        assert factors is not None
        by_group = _cut(scales, num_groups).unflatten(-1, (4, 2)).mT.flatten(-2)
        return by_group, (256 * factors).contiguous()
    if format == "fp8" or dtype.itemsize == 4:
        return _cut(weight.headers(), num_groups), None
    assert weight.zeros is not None
    scales = scales.to(dtype)
    offsets = ((_MIDDLES[format] - weight.zeros) * scales).to(dtype)
    return _cut(torch.stack([scales, offsets], -1).flatten(-2), 2 * num_groups), None


def read_rows(matrix: Matrix, rows: Tensor) -> Tensor:
    """Undoes the packing of some rows: see `unpacking.ReadRows`."""
    if not (grouping := matrix.grouping):
        return matrix.data[rows].float()
    assert matrix.headers is not None
    format, bits = grouping.format, BITS[grouping.format]
    if matrix.rounds_inputs:
        codes = matrix.data.view(torch.uint8).transpose(0, 1)[rows].flatten(1)
    else:
        words = matrix.data.transpose(0, 1)[rows]
        parts = [words >> shift & (1 << bits) - 1 for shift in range(0, 16, bits)]
        codes = torch.stack(parts, 2).flatten(1).byte()
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4

    headers = matrix.headers.transpose(0, 1)[rows].flatten(1)
    scales, zeros, factors = headers, None, None
    if matrix.factors is not None:
        factors = matrix.factors[rows]
        if format == "nvfp4":
            scales, factors = headers.unflatten(1, (-1, 2, 4)).mT.flatten(1), factors / 256
    elif headers.is_floating_point():
        scales, offsets = headers[:, ::2].float(), headers[:, 1::2].float()
        zeros = _MIDDLES[format] - (offsets / scales).where(scales != 0, 0)
    else:
        scales, zeros = split_headers(headers, format)
    return Quantized(grouping, matrix.num_inputs, codes, scales, zeros, factors).dequantize()
