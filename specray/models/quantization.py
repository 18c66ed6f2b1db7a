"""Quantizing at load: which format a weight gets, and how a shard of it is rounded.

Checkpoints that are published in a quantized form are the subject of `formats`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from specray.models.parallel import Group
from specray_kernels import Weight
from specray_kernels.quantized import choose_grouping, quantize, widen

_OUTLIER_RATIO = 6  # to the median gain; in ordinary layers, the largest ratio is below 5


def read_quantized(
    read: Callable[[range], Weight],  # some columns of the wanted rows
    num_columns: int,
    columns: range,
    format: str,
    device: torch.device,
) -> Weight:
    """A part of a weight that is stored as floats, rounded to `format`.

    It reads whole groups of columns, so that a weight is rounded alike on any number of ranks.
    """
    grouping = choose_grouping(format, num_columns)
    first = columns.start - columns.start % grouping.size
    end = min(columns.stop + -columns.stop % grouping.size, num_columns)
    weight = widen(read(range(first, end))).to(device)
    return quantize(weight, grouping).narrow(columns.start - first, len(columns))


def sensitive_format(format: str | None) -> str | None:
    """The format for a weight that four bits would harm too much."""
    return "int8" if format == "int4" else format


def has_outlier_neuron(
    gate: Tensor, up: Tensor, num_neurons: int, group: Group, device: torch.device
) -> bool:
    """Whether an MLP has a neuron whose output dwarfs the others', given this rank's neurons.

    Such a neuron magnifies the rounding errors of the down projection. In SmolLM2-1.7B, three
    layers cause two thirds of int4's error. All ranks must call this, and get the same answer.
    """
    gains = (gate.norm(dim=1) * up.norm(dim=1)).to(device, torch.float32)
    gains = group.gather_columns(gains[None], num_neurons)
    return bool((gains.max() / gains.median()).tolist() > _OUTLIER_RATIO)  # type: ignore[operator]
