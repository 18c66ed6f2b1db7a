"""Random weights in each format that the kernels read."""

import torch

from specray_kernels.quantized import Grouping, Quantized, choose_grouping, quantize


def make_weight(format, num_outputs, num_inputs, num_unused=0):
    """Of values around 1. A `format` of None gives floats."""
    if format in ("nvfp4", "mxfp4"):
        whole = _make_fp4(format, num_outputs, num_unused + num_inputs)
        return whole.narrow(num_unused, num_inputs)
    weight = torch.randn(num_outputs, num_unused + num_inputs)
    if not format:
        return weight[:, num_unused:]
    return quantize(weight, choose_grouping(format, num_inputs)).narrow(num_unused, num_inputs)


def _make_fp4(format, num_outputs, num_inputs):
    size = 16 if format == "nvfp4" else 32
    shape = num_outputs, -(-num_inputs // size)
    codes = torch.randint(256, (num_outputs, shape[1] * size // 2)).byte()
    grouping = Grouping(format, size)
    if format == "mxfp4":
        return Quantized(grouping, num_inputs, codes, torch.randint(120, 127, shape).byte())
    scales = (torch.rand(shape) ** 4 * 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantized(grouping, num_inputs, codes, scales, factors=torch.rand(num_outputs, 1) / 448)
