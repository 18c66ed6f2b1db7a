"""Lays weights out as csrc/linear.h reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels.cpu.arena import Arena
from specray_kernels.quantized import Quantized

PANEL = 16  # outputs that are stored, and computed, side by side

_EVEN_THEN_ODD = [*range(0, PANEL, 2), *range(1, PANEL, 2)]


def pack_floats(weight: Tensor, arena: Arena) -> Tensor:
    """[..., panels, inputs, PANEL]"""
    panels = _side_by_side(weight)
    return arena.empty(panels.shape, weight.dtype).copy_(panels)


def pack_codes(weight: Quantized, arena: Arena) -> Tensor:
    """[..., panels, groups, lines, PANEL] int16. A group's headers fill its first two lines."""
    headers = _side_by_side(weight.headers())
    if weight.grouping.format != "fp8":
        headers = headers[..., _EVEN_THEN_ODD]  # as the kernel widens integers
    lines = _side_by_side(weight.codes.contiguous().view(torch.int16))
    lines = lines.unflatten(-2, (headers.shape[-2], -1))
    data = arena.empty((*lines.shape[:-2], 2 + lines.shape[-2], PANEL), torch.int16)
    data[..., :2, :] = headers.contiguous().view(torch.int16).unflatten(-1, (2, PANEL))
    data[..., 2:, :] = lines
    return data


def _side_by_side(rows: Tensor) -> Tensor:
    if missing := -rows.shape[-2] % PANEL:
        rows = F.pad(rows, (0, 0, 0, missing))
    return rows.unflatten(-2, (-1, PANEL)).transpose(-1, -2)
