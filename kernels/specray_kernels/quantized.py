"""Weights as small codes, with a scale for each group of consecutive inputs."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BITS = {"int8": 8, "int4": 4, "fp8": 8, "nvfp4": 4, "mxfp4": 4}
GROUP_UNIT, MAX_GROUP_SIZE = 16, 256  # a group's size is a multiple of the first

_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)  # E2M1
FP8_MAX = 448.0
_NUM_FITS = 2
_CHUNK_WEIGHTS = 1 << 18  # quantized at once on a CPU, so that their copies stay in the cache
_MANY_WEIGHTS = 1 << 21  # widening fewer is not worth a warning


@dataclass(frozen=True, slots=True)
class Grouping:
    """How inputs share scales. A shard keeps the whole matrix's groups, so it may start in one."""

    format: str  # a key of BITS
    size: int
    num_unused: int = 0  # codes before a row's first input


@dataclass(frozen=True, slots=True)
class Quantized:
    """By format, a weight is:

    int8, int4   scale * (code - zero)
    fp8          scale * code, with the code an E4M3 float
    nvfp4        factor * scale * code, with the code an E2M1 float and the scale an E4M3 float
    mxfp4        2^(scale - 127) * code, with the code an E2M1 float
    """

    grouping: Grouping
    num_inputs: int
    codes: Tensor  # [..., outputs, whole groups] uint8; two of 4 bits share a byte, low one first
    scales: Tensor  # [..., outputs, groups] float32, or uint8 for nvfp4 and mxfp4
    zeros: Tensor | None = None  # shaped like `scales`; whole numbers, or for int4, sixteenths
    factors: Tensor | None = None  # [..., outputs, 1] float32
    # [num_inputs] int32, if the codes' columns are not in the order of the inputs: the input that
    # each column multiplies. Columns that only fill up a group have weights of 0.
    input_order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.num_inputs

    @property
    def by_output(self) -> dict[str, Tensor]:
        """The fields that have a row for each output."""
        fields = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "factors")}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def __getitem__(self, rows: Tensor) -> "Quantized":
        return self.with_rows({name: tensor[rows] for name, tensor in self.by_output.items()})

    def with_rows(self, fields: dict[str, Any]) -> "Quantized":
        return replace(self, **fields)

    def to(self, device: torch.device) -> "Quantized":
        order = None if self.input_order is None else self.input_order.to(device)
        moved = {name: tensor.to(device) for name, tensor in self.by_output.items()}
        return replace(self.with_rows(moved), input_order=order)

    def narrow(self, num_unused: int, num_inputs: int) -> "Quantized":
        grouping = replace(self.grouping, num_unused=num_unused)
        return replace(self, grouping=grouping, num_inputs=num_inputs)

    def dequantize(self) -> Tensor:
        """In float32, and in the order of the inputs."""
        format, codes, scales = self.grouping.format, self.codes, self.scales
        if BITS[format] == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
        if format in ("nvfp4", "mxfp4"):
            values = torch.tensor(_FP4_VALUES, device=codes.device)[codes.int()]
            is_e4m3 = format == "nvfp4"
            scales = scales.view(torch.float8_e4m3fn if is_e4m3 else torch.float8_e8m0fnu).float()
        else:
            values = (codes.view(torch.float8_e4m3fn) if format == "fp8" else codes).float()
        groups = values.unflatten(-1, (-1, self.grouping.size))
        if self.zeros is not None:
            groups = groups - self.zeros[..., None]
        weight: Tensor = (groups * scales[..., None]).flatten(-2)
        weight = weight.narrow(-1, self.grouping.num_unused, self.num_inputs)
        if self.factors is not None:
            weight = weight * self.factors
        if (order := self.input_order) is None:
            return weight
        in_order = weight.new_zeros(*weight.shape[:-1], int(order.max()) + 1)
        return in_order.index_add_(-1, order, weight)

    def headers(self) -> Tensor:
        """[..., outputs, groups] int32, as kernels read them: the scale, with the zero in its
        lowest byte. That leaves 16 bits of precision, and published integer scales have 11.

        Kernels widen fp8 by moving its bits into a float16, which divides it by 256.
        """
        if self.grouping.format == "fp8" or self.zeros is None:
            return (256 * self.scales).view(torch.int32)
        zeros = self.zeros * (16 if self.grouping.format == "int4" else 1)
        return (self.scales.view(torch.int32) + 128) & -256 | zeros.int()


Weight = Tensor | Quantized


def widen(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def join(weights: Sequence[Weight], how: Callable[[list[Tensor]], Tensor]) -> Weight:
    """`how` is torch.cat or torch.stack. Weights that are stored differently are widened."""
    coded = [weight for weight in weights if isinstance(weight, Quantized)]
    if len(coded) < len(weights) or not all(_are_alike(coded[0], each) for each in coded):
        if sum(math.prod(each.shape) for each in coded) >= _MANY_WEIGHTS:
            warnings.warn(
                "quantized matrices that are merged, or the experts of a layer, differ in format, "
                "group size or activation order (desc_act). They are held as floats, which takes "
                "several times the memory and is slower",
                stacklevel=1,
            )
        return how(list(map(widen, weights)))
    fields = {name: how([x.by_output[name] for x in coded]) for name in coded[0].by_output}
    return coded[0].with_rows(fields)


def _are_alike(first: Quantized, second: Quantized) -> bool:
    orders = first.input_order, second.input_order
    if orders[0] is None or orders[1] is None:
        return first.grouping == second.grouping and orders[0] is orders[1]
    return first.grouping == second.grouping and orders[0].equal(orders[1])


def choose_grouping(format: str, num_inputs: int) -> Grouping:
    return Grouping(format, 32 if format == "int4" else 64 if num_inputs % 128 else 128)


def quantize(weight: Tensor, grouping: Grouping) -> Quantized:
    """Rounds each weight of [outputs, inputs] to its group's nearest level."""
    num_inputs = weight.shape[1]
    num_rows = max(1, _CHUNK_WEIGHTS // num_inputs * (1 if weight.is_cpu else 64))
    pieces = []
    for rows in weight.split(num_rows):
        groups = F.pad(rows.float(), (0, -num_inputs % grouping.size))
        groups = groups.unflatten(1, (-1, grouping.size))
        codes, scales, zeros = _ROUNDINGS[grouping.format](groups)
        codes = codes.flatten(1)
        if grouping.format == "int4":
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        pieces.append((codes, scales[..., 0], zeros[..., 0]))
    return Quantized(grouping, num_inputs, *map(torch.cat, zip(*pieces, strict=True)))


def _to_fp8(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = _round_scales(groups.abs().amax(2, keepdim=True) / FP8_MAX)
    codes = (groups / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales, torch.zeros_like(scales)


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales, zeros = _min_max_scales(groups, 255)
    zeros = zeros.round()
    return _round(groups, scales, zeros, 255).byte(), scales, zeros


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Refines scales and zeros by least squares, since 16 levels leave a large rounding error."""
    scales, zeros = _min_max_scales(groups, 15)
    mean = groups.mean(2, keepdim=True)
    for _ in range(_NUM_FITS):
        codes = _round(groups, scales, zeros, 15)
        middle = codes.mean(2, keepdim=True)
        codes -= middle
        variance = codes.square().sum(2, keepdim=True)
        slope = (codes * groups).sum(2, keepdim=True) / variance
        scales = _round_scales(slope.where(variance > 0, scales))
        zeros = ((middle - mean / scales).clamp(0, 15) * 16).round() / 16
    return _round(groups, scales, zeros, 15).byte(), scales, zeros


def _min_max_scales(groups: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Scales and zeros whose levels just reach each group's extremes."""
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = _round_scales((high - low) / top)
    return scales, (-low / scales).clamp(0, top)


def _round(groups: Tensor, scales: Tensor, zeros: Tensor, top: int) -> Tensor:
    return torch.addcdiv(zeros, groups, scales).round_().clamp_(0, top)


def _round_scales(scales: Tensor) -> Tensor:
    """Rounds to bfloat16, which a header holds exactly. The minimum avoids a division by zero."""
    return scales.clamp(min=1e-20).bfloat16().float()


_ROUNDINGS = {"int8": _to_int8, "int4": _to_int4, "fp8": _to_fp8}
