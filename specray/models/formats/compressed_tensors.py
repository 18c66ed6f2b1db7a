"""compressed-tensors, which llm-compressor writes.

`weight_packed` holds floats of 4 bits in bytes, or integers plus half their range in int32. NVFP4
is divided by its `weight_global_scale`. Weights that take a byte each are laid out as in fp8.py.
"""

from typing import Any

import msgspec
import torch
from torch import Tensor

from specray.models.formats import configs, fp4, fp8
from specray.models.formats.stored import (
    FP4_TILES,
    Module,
    StoredMatrix,
    Tile,
    as_bytes,
    count_words,
    read_rows,
    unpack,
)
from specray.models.specs.model import Scheme, Storage
from specray.models.tensor_files import FLOATS

_BYTE_LAYOUTS = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_LAYOUTS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", *_BYTE_LAYOUTS)


class _Weights(configs.Numbers):
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    actorder: bool | str | None = None


class _Group(msgspec.Struct):
    targets: tuple[str, ...] = ("Linear",)
    format: str | None = None
    weights: _Weights | None = None
    input_activations: configs.Numbers | None = None
    output_activations: configs.Numbers | None = None


class _Config(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    ignore: tuple[str, ...] = ()
    kv_cache_scheme: configs.Numbers | None = None
    transform_config: dict[str, Any] = {}
    sparsity_config: dict[str, Any] = {}


def read_scheme(raw: dict[str, Any]) -> Scheme:
    config = configs.parse(raw, _Config)
    if config.transform_config:
        raise ValueError("a transform_config is not supported")
    configs.require(
        "sparsity_config format", config.sparsity_config.get("format", "dense"), "dense"
    )
    if not config.config_groups and config.format != "dense" and not config.kv_cache_scheme:
        raise ValueError("config_groups is missing")
    # A group that names its modules goes before one that takes every `Linear`.
    groups = sorted(config.config_groups.values(), key=lambda group: "Linear" in group.targets)
    storages, tiles = [Storage(_match(config.ignore))], []
    for group in groups:
        if weights := group.weights:
            tiles.append(tile := _read_tile(weights))
            format = _read_format(weights, tile, group.format or config.format)
            is_scattered = str(weights.actorder).lower() in ("group", "dynamic", "true")
            storages.append(configs.store(_match(group.targets), format, tile, is_scattered))
    activations = (x for each in groups for x in (each.input_activations, each.output_activations))
    return configs.make_scheme(
        configs.name_formats(storages, "compressed-tensors"),
        storages,
        tiles,
        (str(each) for each in activations if each and each.num_bits < 16),
        str(config.kv_cache_scheme or ""),
    )


def _match(targets: tuple[str, ...]) -> tuple[str, ...]:
    if "Linear" in targets:
        return configs.ALL_MODULES
    expressions = (each.removeprefix("re:") for each in targets if each.startswith("re:"))
    return *expressions, *configs.match_names(x for x in targets if not x.startswith("re:"))


def _read_tile(weights: _Weights) -> Tile:
    strategy = (weights.strategy or ("group" if weights.group_size else "tensor")).lower()
    configs.require("strategy", strategy, "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "block":
        return configs.check_tile(*weights.block_structure or (0, 0))
    if strategy.endswith("group"):
        return configs.group_tile(weights.group_size or 0)
    return (0, 0) if strategy == "tensor" else (1, 0)


def _read_format(weights: _Weights, tile: Tile, layout: str) -> str:
    """The one that the kernels get."""
    kind = f"{weights.type.lower()}{weights.num_bits}"
    configs.require("the weights' type", kind, "int4", "int8", "float4", "float8")
    if layout != "mixed-precision":
        configs.require("format", layout, *_LAYOUTS)
    if kind.startswith("int"):
        return "int8" if layout in _BYTE_LAYOUTS else kind
    configs.require(f"{kind} with symmetric", weights.symmetric, True)
    if kind == "float8":
        return "fp8"
    configs.require("float4 with the group_size", tile[1], *(x[1] for x in FP4_TILES.values()))
    return "nvfp4" if tile == FP4_TILES["nvfp4"] else "mxfp4"


def find_matrix(module: Module) -> StoredMatrix:
    words = module.find(".weight_packed", "I32", "U8")
    if words.dtype == torch.uint8:
        return fp4.find_matrix(module, ".weight_packed", _find_factor(module))
    num_outputs, num_inputs = module.shape
    bits = 8 if words.shape[1:] == (count_words(num_inputs, 8),) else 4
    words = module.find(".weight_packed", "I32", shape=(num_outputs, count_words(num_inputs, bits)))
    scales = fp8.widen_scales(module.find(".weight_scale", *FLOATS))
    tile = module.find_tile(".weight_scale", scales)
    zeros, groups = _find_zeros(module, bits, tile), module.find_groups(".weight_g_idx", tile)
    read = read_rows(words, bits)
    return StoredMatrix(f"int{bits}", num_inputs, read, tile, scales, zeros, groups=groups)


def _find_factor(module: Module) -> float | None:
    if ".weight_global_scale" not in module:
        return None
    if not (divisor := fp4.find_global_scale(module, ".weight_global_scale")):
        raise module.error(".weight_global_scale", "must not be 0")
    return 1 / divisor


def _find_zeros(module: Module, bits: int, tile: Tile) -> Tensor | None:
    """Those in int32 are packed like the weights, but along the outputs."""
    suffix = ".weight_zero_point"
    if suffix not in module or module.find(suffix, "I32", "I8").dtype == torch.int8:
        return fp8.find_signed_zeros(module, bits, tile)
    num_down, num_across = module.count_tiles(tile)
    words = module.find(suffix, "I32", shape=(count_words(num_down, bits), num_across))
    return unpack(as_bytes(words.T), bits).T
