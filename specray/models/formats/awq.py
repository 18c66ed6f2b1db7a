"""AWQ's `gemm` layout: `qweight` is int32 [inputs, outputs / 8], and `qzeros` is packed alike.

The nibbles of a word, from the lowest, are those of its outputs 0, 2, 4, 6, 1, 3, 5 and 7.
"""

from typing import Any

import msgspec
from torch import Tensor

from specray.models.formats import configs
from specray.models.formats.stored import Module, StoredMatrix, as_bytes, count_words, pack, unpack
from specray.models.specs.model import Scheme, Storage
from specray.models.tensor_files import FLOATS

_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class _Config(msgspec.Struct):
    bits: int
    group_size: int
    version: str = "gemm"
    format: str = "gemm"  # the newer name of `version`
    backend: str = "autoawq"
    modules_to_not_convert: tuple[str, ...] = ()


def read_scheme(raw: dict[str, Any]) -> Scheme:
    config = configs.parse({_OLD_KEYS.get(key, key): value for key, value in raw.items()}, _Config)
    configs.require("bits", config.bits, 4)
    configs.require("version", config.version.lower(), "gemm")
    configs.require("format", config.format.lower(), "gemm")
    if config.backend.lower() == "llm-awq":
        raise ValueError("backend 'llm-awq' is not supported, only AutoAWQ's layout")
    tile = configs.group_tile(config.group_size)
    floats = Storage(configs.match_names(("lm_head", *config.modules_to_not_convert)))
    storages = [floats, configs.store(configs.ALL_MODULES, "int4", tile)]
    return configs.make_scheme("INT4 (AWQ)", storages, [tile])


def find_matrix(module: Module) -> StoredMatrix:
    num_outputs, num_inputs = module.shape
    num_words = count_words(num_outputs, 4)
    words = module.find(".qweight", "I32", shape=(num_inputs, num_words))
    scales = module.find(".scales", *FLOATS).t()
    tile, zeros = module.find_tile(".scales", scales), None
    if ".qzeros" in module:
        zeros = _unpack(module.find(".qzeros", "I32", shape=(scales.shape[1], num_words))).T

    def read_codes(rows: range, inputs: range) -> Tensor:
        part = words[inputs.start : inputs.stop, rows.start // 8 : count_words(rows.stop, 4)]
        codes = _unpack(part).narrow(1, rows.start % 8, len(rows))
        return as_bytes(pack(codes.T, 4))

    return StoredMatrix("int4", num_inputs, read_codes, tile, scales, zeros)


def _unpack(words: Tensor) -> Tensor:
    """To a byte for each output, in order."""
    return unpack(as_bytes(words), 4).unflatten(1, (-1, 2, 4)).mT.flatten(1)
