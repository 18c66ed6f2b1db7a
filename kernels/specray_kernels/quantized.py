"""Weights as small codes, with a scale for each group of consecutive inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

BITS = {"int8": 8, "int4": 4, "fp8": 8}
GROUP_UNIT, MAX_GROUP_SIZE = 16, 256  # a group's size is a multiple of the first

_FP8_MAX = 448.0
_NUM_FITS = 2
_CHUNK_WEIGHTS = 1 << 18  # quantized at once on a CPU, so that their copies stay in the cache


@dataclass(frozen=True, slots=True)
class Grouping:
    """How inputs share scales. A shard keeps the whole matrix's groups, so it may start in one."""

    format: str  # a key of BITS
    size: int
    num_unused: int = 0  # codes before a row's first input


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight is scale * (code - zero), or for fp8, scale * code as an E4M3 float."""

    grouping: Grouping
    num_inputs: int
    codes: Tensor  # [..., outputs, whole groups] uint8; int4 has two in a byte, the low one first
    scales: Tensor  # [..., outputs, groups] float32
    zeros: Tensor  # shaped like `scales`; whole numbers, or for int4, multiples of 1/16

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.num_inputs

    def __getitem__(self, rows: Tensor) -> "Quantized":
        return replace(
            self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows]
        )

    def narrow(self, num_unused: int, num_inputs: int) -> "Quantized":
        grouping = replace(self.grouping, num_unused=num_unused)
        return replace(self, grouping=grouping, num_inputs=num_inputs)

    def dequantize(self) -> Tensor:
        grouping, codes = self.grouping, self.codes
        if grouping.format == "int4":
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
        values = (codes.view(torch.float8_e4m3fn) if grouping.format == "fp8" else codes).float()
        groups = values.unflatten(-1, (-1, grouping.size)) - self.zeros[..., None]
        weight: Tensor = (groups * self.scales[..., None]).flatten(-2)
        return weight.narrow(-1, grouping.num_unused, self.num_inputs)

    def headers(self) -> Tensor:
        """[..., outputs, groups] int32, as kernels read them: the scale, with the zero in its
        lowest byte. That leaves 16 bits of precision, and published integer scales have 11.

        Kernels widen fp8 by moving its bits into a float16, which divides it by 256.
        """
        if self.grouping.format == "fp8":
            return (256 * self.scales).view(torch.int32)
        zeros = self.zeros * (16 if self.grouping.format == "int4" else 1)
        return (self.scales.view(torch.int32) + 128) & -256 | zeros.int()


Weight = Tensor | Quantized


def widen(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def join(weights: Sequence[Weight], how: Callable[[list[Tensor]], Tensor]) -> Weight:
    """`how` is torch.cat or torch.stack. Weights that are stored differently are widened."""
    coded = [weight for weight in weights if isinstance(weight, Quantized)]
    if len(coded) < len(weights) or any(each.grouping != coded[0].grouping for each in coded):
        return how(list(map(widen, weights)))
    parts = zip(*((each.codes, each.scales, each.zeros) for each in coded), strict=True)
    return Quantized(coded[0].grouping, coded[0].num_inputs, *(how(list(each)) for each in parts))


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
    scales = _round_scales(groups.abs().amax(2, keepdim=True) / _FP8_MAX)
    codes = (groups / scales).clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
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
