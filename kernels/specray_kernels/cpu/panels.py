"""Lays weights out as csrc/linear.h reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels.cpu.arena import Arena
from specray_kernels.operands import Matrix
from specray_kernels.quantized import Quantized
from specray_kernels.reference.unpacking import split_headers

PANEL = 32  # outputs that are stored, and computed, side by side


def pack_floats(weight: Tensor, arena: Arena) -> Tensor:
    """[..., panels, lines, PANEL, inputs of a line]. A line has two bfloat16 inputs, else one."""
    panels = _to_panels(_to_pairs(weight) if weight.dtype == torch.bfloat16 else weight)
    return arena.empty((*panels.shape, 1), panels.dtype).copy_(panels[..., None]).view(weight.dtype)


def pack_codes(weight: Quantized, arena: Arena) -> Tensor:
    """[..., panels, groups, words]: PANEL headers, then lines with a few codes of each output.

    The header of an fp4 group is its scale's byte.
    """
    is_fp8, is_fp4 = weight.grouping.format == "fp8", weight.grouping.format.endswith("fp4")
    headers = _to_words(_to_panels(weight.scales if is_fp4 else weight.headers()))
    lines = _to_panels(weight.codes.contiguous().view(torch.int16 if is_fp8 else torch.int32))
    codes = _to_words(lines).view(*headers.shape[:-1], -1)
    data = arena.empty((*codes.shape[:-1], headers.shape[-1] + codes.shape[-1]), torch.int32)
    return torch.cat([headers, codes], dim=-1, out=data)


def read_rows(matrix: Matrix, rows: Tensor) -> Tensor:
    """Undoes the packing of some rows: see `unpacking.ReadRows`."""
    data, grouping, panels, lanes = matrix.data, matrix.grouping, rows // PANEL, rows % PANEL
    if not grouping:
        return data[panels, :, lanes].flatten(1)[:, : matrix.num_inputs].float()
    if grouping.format.endswith("fp4"):
        data, zeros = data.view(torch.uint8), None
        scales = data[panels, :, lanes]
    else:
        scales, zeros = split_headers(data[panels, :, lanes], grouping.format)
    lines = data[..., PANEL:].view(torch.int16 if grouping.format == "fp8" else torch.int32)
    codes = torch.unflatten(lines, 2, (-1, PANEL))[panels, :, :, lanes].flatten(1)
    factors = None if matrix.factors is None else matrix.factors[rows]
    fields = codes.contiguous().view(torch.uint8), scales, zeros, factors
    return Quantized(grouping, matrix.num_inputs, *fields).dequantize()


def _to_pairs(weight: Tensor) -> Tensor:
    """Each two inputs as one int32, which torch transposes much faster than two halves."""
    if weight.shape[-1] % 2:
        weight = F.pad(weight, (0, 1))
    flat = weight.contiguous().view(-1)
    aligned = flat.clone() if flat.storage_offset() % 2 else flat
    return aligned.view(torch.int32).view(*weight.shape[:-1], weight.shape[-1] // 2)


def _to_words(panels: Tensor) -> Tensor:
    return panels.reshape(-1).view(torch.int32).view(*panels.shape[:-1], -1)


def _to_panels(rows: Tensor) -> Tensor:
    if missing := -rows.shape[-2] % PANEL:
        rows = F.pad(rows, (0, 0, 0, missing))
    return torch.unflatten(rows, -2, (-1, PANEL)).transpose(-1, -2)
