"""NVFP4 and MXFP4, whose codes and scales every publisher stores as the kernels take them.

`quant_method: mxfp4` is gpt-oss's, which quantizes only its stacks of experts.
"""

import math
from typing import Any

import msgspec
import torch

from specray.models.formats import configs
from specray.models.formats.stored import FP4_TILES, Module, StoredMatrix, read_rows
from specray.models.specs.model import Scheme, Storage
from specray.models.tensor_files import FLOATS

_SCALE_DTYPES = {"nvfp4": ("F8_E4M3",), "mxfp4": ("U8", "F8_E8M0")}


class _Config(msgspec.Struct):
    modules_to_not_convert: tuple[str, ...] = ()


def read_scheme(raw: dict[str, Any]) -> Scheme:
    floats = Storage(configs.match_names(configs.parse(raw, _Config).modules_to_not_convert))
    experts = configs.store(configs.match_names(["experts"]), "mxfp4", FP4_TILES["mxfp4"])
    return configs.make_scheme("MXFP4", [floats, experts])


def find_matrix(module: Module, suffix: str, factor: float | None) -> StoredMatrix:
    """NVFP4 if there is a `factor`, and else MXFP4. `suffix` names the codes."""
    format, (num_outputs, num_inputs) = "mxfp4" if factor is None else "nvfp4", module.shape
    tile = FP4_TILES[format]
    codes = module.find(suffix, "U8", shape=(num_outputs, -(-num_inputs // 2)))
    scales = module.find(".weight_scale", *_SCALE_DTYPES[format], shape=module.count_tiles(tile))
    groups = module.find_groups(".weight_g_idx", tile)
    read = read_rows(codes, 4)
    return StoredMatrix(
        format, num_inputs, read, tile, scales.view(torch.uint8), None, factor, groups
    )


def find_expert(stack: Module, index: int, num_experts: int) -> StoredMatrix:
    tile = FP4_TILES["mxfp4"]
    shape = num_experts, *stack.count_tiles(tile)
    codes = stack.find("_blocks", "U8", shape=(*shape, tile[1] // 2))[index].flatten(1)
    scales = stack.find("_scales", *_SCALE_DTYPES["mxfp4"], shape=shape)[index].view(torch.uint8)
    return StoredMatrix("mxfp4", stack.shape[1], read_rows(codes, 4), tile, scales)


def find_global_scale(module: Module, suffix: str) -> float:
    scale = module.find(suffix, *FLOATS)
    if scale.numel() != 1 or not math.isfinite(value := scale.item()):
        raise module.error(suffix, "must be one finite number")
    return value
