"""Lays weights out as csrc/linear.h reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels.cpu.arena import Arena
from specray_kernels.quantized import Quantized

PANEL = 16  # outputs that are stored, and computed, side by side


def pack_floats(weight: Tensor, arena: Arena) -> Tensor:
    """[..., panels, inputs, PANEL]"""
    panels = _to_panels(weight)
    return arena.empty(panels.shape, weight.dtype).copy_(panels)


def pack_codes(weight: Quantized, arena: Arena) -> Tensor:
    """[..., panels, groups, words]: PANEL headers, then lines with a few codes of each output."""
    headers, is_fp8 = _to_panels(weight.headers()), weight.grouping.format == "fp8"
    lines = _to_panels(weight.codes.contiguous().view(torch.int16 if is_fp8 else torch.int32))
    codes = lines.contiguous().view(torch.int32).view(*headers.shape[:-1], -1)
    data = arena.empty((*codes.shape[:-1], PANEL + codes.shape[-1]), torch.int32)
    return torch.cat([headers, codes], dim=-1, out=data)


def _to_panels(rows: Tensor) -> Tensor:
    if missing := -rows.shape[-2] % (2 * PANEL):  # linear.h reads panels in pairs
        rows = F.pad(rows, (0, 0, 0, missing))
    return torch.unflatten(rows, -2, (-1, PANEL)).transpose(-1, -2)
