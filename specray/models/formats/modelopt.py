"""NVIDIA's ModelOpt. Its NVFP4 `weight` is multiplied by `weight_scale` and by `weight_scale_2`."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from specray.models.formats import configs, fp4
from specray.models.formats.stored import FP4_TILES, Module, StoredMatrix, Tile
from specray.models.specs.model import Scheme, Storage


class _Algorithm(NamedTuple):
    format: str
    tile: Tile
    activations: str | None


_ALGORITHMS = {
    "NVFP4": _Algorithm("nvfp4", FP4_TILES["nvfp4"], "FP4"),
    "W4A16_NVFP4": _Algorithm("nvfp4", FP4_TILES["nvfp4"], None),
    "FP8": _Algorithm("fp8", (0, 0), "FP8"),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm("fp8", (1, 0), "FP8"),
    "FP8_BLOCK_SCALES": _Algorithm("fp8", (128, 128), "FP8"),
    "FP8_PB_WO": _Algorithm("fp8", (128, 128), None),
    "MXFP8": _Algorithm("fp8", (1, 32), "FP8"),
}


class _Layer(msgspec.Struct, frozen=True):
    quant_algo: str
    group_size: int | None = None


class _Config(msgspec.Struct):
    quant_algo: str = ""
    group_size: int | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: configs.Numbers | str | None = None
    quantized_layers: dict[str, _Layer] = {}
    exclude_modules: tuple[str, ...] = ()  # as hf_quant_config.json calls them
    ignore: tuple[str, ...] = ()  # as config.json does


def read_scheme(raw: dict[str, Any]) -> Scheme:
    if "quant_algo" not in raw:  # null is allowed, and leaves the weights as they are
        raise ValueError("quant_algo is missing, from config.json and from hf_quant_config.json")
    config = configs.parse(raw, _Config)
    name, modules = config.quant_algo.upper(), defaultdict[_Algorithm, list[str]](list)
    if name == "MIXED_PRECISION":
        if not config.quantized_layers:
            raise ValueError("MIXED_PRECISION needs quantized_layers")
        for module, layer in config.quantized_layers.items():
            modules[_find_algorithm(layer)].append(module)
    elif name:
        modules[_find_algorithm(_Layer(name, config.group_size))].append("*")
    storages = [Storage(configs.match_names(config.exclude_modules + config.ignore))]
    storages += [
        configs.store(configs.match_names(names), each.format, each.tile)
        for each, names in modules.items()
    ]
    kv_cache = config.kv_cache_quant_algo or config.kv_cache_scheme
    return configs.make_scheme(
        configs.name_formats(storages, "ModelOpt"),
        storages,
        # Modules that were left out may keep the FP8 of the checkpoint that was converted.
        (each.tile for each in (*modules, *_ALGORITHMS.values())),
        (each.activations for each in modules if each.activations),
        str(kv_cache).upper() if kv_cache else None,
    )


def _find_algorithm(layer: _Layer) -> _Algorithm:
    configs.require("quant_algo", layer.quant_algo.upper(), *_ALGORITHMS)
    algorithm = _ALGORITHMS[layer.quant_algo.upper()]
    if algorithm.tile[1] and layer.group_size is not None:
        configs.require(
            f"{layer.quant_algo} with the group_size", layer.group_size, algorithm.tile[1]
        )
    return algorithm


def find_matrix(module: Module) -> StoredMatrix:
    return fp4.find_matrix(module, ".weight", fp4.find_global_scale(module, ".weight_scale_2"))
