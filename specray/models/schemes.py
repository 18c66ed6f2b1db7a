"""Quantized checkpoints: which are accepted, and how their tensors become codes and scales."""

import math
from typing import Any

import torch
from torch import Tensor

from specray.errors import ConfigError
from specray.models.specs.model import Scheme
from specray_kernels.quantized import (
    BITS,
    GROUP_UNIT,
    MAX_GROUP_SIZE,
    Grouping,
    Quantized,
    choose_grouping,
)

_FORMATS = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}
_LAYOUTS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")


def find_quantization(
    config: dict[str, Any], hf_quant_config: dict[str, Any] | None
) -> dict[str, Any] | None:
    """What `read_scheme` reads, from config.json or from the file beside it."""
    return config.get("quantization_config")


def read_scheme(config: dict[str, Any]) -> Scheme:
    """From `quantization_config`. Activations are never quantized, which can only be more exact."""
    method = config.get("quant_method")
    if method == "fp8":
        _require(config, fmt=("e4m3", None), scale_fmt=("float", "ue8m0", None))
        rows, columns = config.get("weight_block_size") or (0, 0)
        return Scheme("fp8", (_check_tile(rows, columns),))
    if method != "compressed-tensors":
        raise ConfigError(
            f"quant_method {method!r} is not supported, only compressed-tensors and fp8"
        )
    for name in ("kv_cache_scheme", "transform_config", "sparsity_config"):
        if config.get(name) and config[name].get("format") != "dense":
            raise ConfigError(f"compressed-tensors with a {name} is not supported")
    _require(config, format=(*_LAYOUTS, "mixed-precision"))
    formats, tiles = zip(*map(_read_group, config["config_groups"].values()), strict=True)
    return Scheme(max(formats, key=BITS.__getitem__), tiles)


def _read_group(group: dict[str, Any]) -> tuple[str, tuple[int, int]]:
    weights, activations = group["weights"], group.get("input_activations")
    kind = weights.get("type", "int"), weights["num_bits"]
    if kind not in _FORMATS:
        raise ConfigError(
            f"weights of {kind[0]}{kind[1]} are not supported, only {', '.join(BITS)}"
        )
    if activations and activations.get("type", "int") == "int":
        raise ConfigError("integer input_activations (W8A8, W4A8) are not supported")
    tiles = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "group": (1, weights.get("group_size")),
        "block": weights.get("block_structure"),
    }
    _require(weights, strategy=tuple(tiles), actorder=(None, False, "weight", "static"))
    return _FORMATS[kind], _check_tile(*tiles[weights["strategy"]])


def _require(config: dict[str, Any], **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if config.get(key) not in values:
            raise ConfigError(f"quantization with the {key} {config.get(key)!r} is not supported")


def _check_tile(rows: int, columns: int) -> tuple[int, int]:
    if columns % GROUP_UNIT:
        raise ConfigError(f"a quantization group of {columns} is no multiple of {GROUP_UNIT}")
    return rows, columns


def find_tile(scheme: Scheme, shape: tuple[int, int], scales: Tensor) -> tuple[int, int] | None:
    """The outputs and inputs that share one of this weight's scales."""
    for tile in scheme.tiles:
        counts = [-(-size // (side or size)) for size, side in zip(shape, tile, strict=True)]
        if list(scales.shape) == counts or scales.numel() == math.prod(counts) == 1:
            return tile
    return None


def unpack_zeros(packed: Tensor, bits: int) -> Tensor:
    """compressed-tensors packs zero points along the outputs, and as unsigned numbers."""
    fields: Tensor = packed[:, None] >> torch.arange(0, 32, bits)[:, None] & (2**bits - 1)
    return fields.flatten(0, 1).byte()


def choose_stored_grouping(format: str, tile: tuple[int, int], num_inputs: int) -> Grouping:
    """A tile that is wider than a group can be is cut up, and its scale repeated."""
    if not tile[1]:
        return choose_grouping(format, num_inputs)
    return Grouping(format, math.gcd(tile[1], MAX_GROUP_SIZE))


def assemble(
    codes: Tensor,  # of `rows` and `groups`; the last group may be short
    scales: Tensor,  # as stored, of the whole weight
    zeros: Tensor,
    grouping: Grouping,
    tile: tuple[int, int],
    rows: range,
    groups: range,
) -> Quantized:
    def spread(values: Tensor) -> Tensor:
        by_row = torch.tensor(rows) // (tile[0] or rows.stop)
        by_group = torch.tensor(groups) // (tile[1] // grouping.size or groups.stop)
        return values.reshape(-1, values.shape[-1] if values.ndim else 1)[by_row[:, None], by_group]

    num_inputs = len(groups) * grouping.size
    missing = num_inputs * BITS[grouping.format] // 8 - codes.shape[1]
    codes = torch.nn.functional.pad(codes, (0, missing))
    return Quantized(grouping, num_inputs, codes, spread(scales).float(), spread(zeros).float())
