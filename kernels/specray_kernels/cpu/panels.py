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
    """[..., panels, groups, words]: PANEL headers, then lines with a few codes of each output.

    The header of an fp4 group is its scale's byte.
    """
    is_fp8, is_fp4 = weight.grouping.format == "fp8", weight.grouping.format.endswith("fp4")
    headers = _to_words(_to_panels(weight.scales if is_fp4 else weight.headers()))
    lines = _to_panels(weight.codes.contiguous().view(torch.int16 if is_fp8 else torch.int32))
    codes = _to_words(lines).view(*headers.shape[:-1], -1)
    data = arena.empty((*codes.shape[:-1], headers.shape[-1] + codes.shape[-1]), torch.int32)
    return torch.cat([headers, codes], dim=-1, out=data)


def _to_words(panels: Tensor) -> Tensor:
    return panels.reshape(-1).view(torch.int32).view(*panels.shape[:-1], -1)


def _to_panels(rows: Tensor) -> Tensor:
    if missing := -rows.shape[-2] % (2 * PANEL):  # linear.h reads panels in pairs
        rows = F.pad(rows, (0, 0, 0, missing))
    return torch.unflatten(rows, -2, (-1, PANEL)).transpose(-1, -2)
