"""`quant_method: fp8`, and the layout with one byte for each weight, which other tools share.

`weight` is [outputs, inputs]. It is multiplied by its scale, even if that is named `_inv`.
"""

import re
from typing import Any

import msgspec
import torch
from torch import Tensor

from specray.models.formats import configs
from specray.models.formats.stored import Module, StoredMatrix, Tile, read_rows
from specray.models.specs.model import Scheme, Storage
from specray.models.tensor_files import FLOATS

_WHOLE_TILES = ((0, 0), (1, 0))  # a scale for the matrix, or one for each output

_E4M3 = re.compile(r"(torch\.)?(float8_|fp8_|f8_)?e4m3(fn)?", re.IGNORECASE)
_SCALE_DTYPES = (*FLOATS, "F8_E8M0", "U8")  # the last holds the bits of E8M0


class _Config(msgspec.Struct):
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    weight_block_size: tuple[int, int] = (128, 128)
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()


def read_scheme(raw: dict[str, Any]) -> Scheme:
    config = configs.parse({key: x for key, x in raw.items() if x != []}, _Config)
    configs.require("fmt", "e4m3" if _E4M3.fullmatch(config.fmt) else config.fmt, "e4m3")
    configs.require("expert_dtype", config.expert_dtype, "fp8")
    block = configs.check_tile(*config.weight_block_size)
    floats = configs.match_names(
        ("lm_head", *config.modules_to_not_convert, *config.ignored_layers)
    )
    storages = [Storage(floats), configs.store(configs.ALL_MODULES, "fp8", block)]
    kv_cache = "FP8" if raw.get("kv_cache_scheme") else None
    return configs.make_scheme("FP8", storages, (block, *_WHOLE_TILES), ["FP8"], kv_cache)


def find_matrix(module: Module) -> StoredMatrix:
    weight = module.find(".weight", "F8_E4M3", "I8", shape=module.shape)
    suffix = ".weight_scale" if ".weight_scale" in module else ".weight_scale_inv"
    scales = widen_scales(module.find(suffix, *_SCALE_DTYPES))
    tile = module.find_tile(suffix, scales)
    groups = module.find_groups(".weight_g_idx", tile)
    read = read_rows(weight, 8)
    if weight.is_floating_point():
        module.files.unread.discard(f"{module.name}.weight_zero_point")  # it can only be 0
        return StoredMatrix("fp8", module.shape[1], read, tile, scales, groups=groups)

    def read_unsigned(rows: range, inputs: range) -> Tensor:
        return read(rows, inputs) ^ 128

    zeros = find_signed_zeros(module, 8, tile)
    return StoredMatrix("int8", module.shape[1], read_unsigned, tile, scales, zeros, groups=groups)


def find_expert(stack: Module, index: int, num_experts: int, transposed: bool) -> StoredMatrix:
    """A stack's scales are laid out like its weights."""
    shape = stack.shape[::-1] if transposed else stack.shape
    weight = stack.find("", "F8_E4M3", shape=(num_experts, *shape))[index]
    all_scales = stack.find("_scale_inv", *_SCALE_DTYPES)
    if all_scales.shape[:1] != (num_experts,):
        raise stack.error("_scale_inv", f"lacks scales for each of {num_experts} experts")
    scales = widen_scales(all_scales[index])
    if transposed:
        weight, scales = weight.T, scales.T
    # The gates and the values of `gate_up_proj` may have one scale each.
    tile = stack.find_tile("_scale_inv", scales, (stack.shape[0] // 2, 0))
    return StoredMatrix("fp8", stack.shape[1], read_rows(weight, 8), tile, scales)


def widen_scales(stored: Tensor) -> Tensor:
    """To a matrix of floats."""
    if stored.itemsize == 1:
        stored = stored.view(torch.float8_e8m0fnu).float()
    if stored.ndim == 4:  # ModelOpt's [tiles down, 1, tiles across, 1]
        return stored.squeeze((1, 3))
    return stored.reshape(-1, 1) if stored.ndim < 2 else stored


def find_signed_zeros(module: Module, bits: int, tile: Tile) -> Tensor | None:
    """Checkpoints store signed integers, and the kernels take them plus half their range."""
    if ".weight_zero_point" not in module:
        return None
    zeros = module.find(".weight_zero_point", "I8")
    zeros = zeros.reshape(-1, 1) if zeros.ndim < 2 else zeros
    module.files.check_shape(f"{module.name}.weight_zero_point", zeros, module.count_tiles(tile))
    return (zeros.int() + (1 << bits - 1)).byte()
