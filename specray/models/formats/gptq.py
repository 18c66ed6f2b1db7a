"""GPTQ: `qweight` is int32, packed along the inputs, and `qzeros` along the outputs.

Both are stored with the outputs last, as `scales` is. `g_idx` gives each input's group.
"""

from typing import Any

import msgspec

from specray.models.formats import configs
from specray.models.formats.stored import (
    Module,
    StoredMatrix,
    as_bytes,
    count_words,
    read_rows,
    unpack,
)
from specray.models.specs.model import Scheme, Storage
from specray.models.tensor_files import FLOATS

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero less one


class _Settings(msgspec.Struct):
    """Those that `dynamic` may change for some modules."""

    bits: int
    group_size: int
    desc_act: bool = False
    static_groups: bool = False


class _Config(msgspec.Struct):
    checkpoint_format: str | None = None
    format: str = "gptq"  # the newer name of `checkpoint_format`
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    modules_in_block_to_quantize: tuple[str | tuple[str, ...], ...] = ()
    dynamic: dict[str, dict[str, Any]] = {}  # by pattern; one that starts with `-:` leaves floats


def read_scheme(raw: dict[str, Any]) -> Scheme:
    config = configs.parse(raw, _Config)
    layout = "marlin" if config.is_marlin_format else config.checkpoint_format or config.format
    configs.require("checkpoint_format", layout.lower(), *_ZERO_OFFSETS)
    configs.require("pack_dtype", config.pack_dtype.removeprefix("torch."), "int32")
    storages, tiles = [Storage(configs.match_names([] if config.lm_head else ["lm_head"]))], []

    def add(patterns: tuple[str, ...], changes: dict[str, Any]) -> None:
        settings = configs.parse(raw | changes, _Settings)
        configs.require("bits", settings.bits, 4, 8)
        tiles.append(tile := configs.group_tile(settings.group_size))
        is_scattered = settings.desc_act and not settings.static_groups and tile[1] > 0
        storages.append(configs.store(patterns, f"int{settings.bits}", tile, is_scattered))

    for pattern, changes in config.dynamic.items():
        if pattern.startswith("-:"):
            storages.append(Storage((pattern.removeprefix("-:"),)))
        else:
            add((pattern.removeprefix("+:"),), changes)
    blocks = ((x,) if isinstance(x, str) else x for x in config.modules_in_block_to_quantize)
    add(configs.match_names(name for names in blocks for name in names) or configs.ALL_MODULES, {})
    name = configs.name_formats(storages, "GPTQ")
    return configs.make_scheme(name, storages, tiles, zero_offset=_ZERO_OFFSETS[layout.lower()])


def find_matrix(module: Module) -> StoredMatrix:
    num_outputs, num_inputs = module.shape
    bits = 8 if module.find(".qweight", "I32").shape[:1] == (count_words(num_inputs, 8),) else 4
    words = module.find(".qweight", "I32", shape=(count_words(num_inputs, bits), num_outputs))
    scales = module.find(".scales", *FLOATS).t()
    tile = module.find_tile(".scales", scales)
    stored = module.find(".qzeros", "I32", shape=(scales.shape[1], count_words(num_outputs, bits)))
    zeros = (unpack(as_bytes(stored), bits) + module.scheme.zero_offset) & (2**bits - 1)
    read, groups = read_rows(words.T, bits), module.find_groups(".g_idx", tile)
    return StoredMatrix(f"int{bits}", num_inputs, read, tile, scales, zeros.T, groups=groups)
