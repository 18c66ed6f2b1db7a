"""What the readers of quantization configs share. They raise ValueError for what they refuse."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from specray.models.formats.stored import Tile, choose_group_size, count_bits
from specray.models.specs.model import Scheme, Storage
from specray_kernels.quantized import BITS, GROUP_UNIT

_T = TypeVar("_T")

ALL_MODULES = ("",)


class Numbers(msgspec.Struct):
    """A kind of number, as compressed-tensors and ModelOpt describe it."""

    num_bits: int = 8
    type: str = "int"

    def __str__(self) -> str:
        return f"{'FP' if self.type.lower() == 'float' else self.type.upper()}{self.num_bits}"


def parse(config: dict[str, Any], schema: type[_T]) -> _T:
    """Checks the types of the keys that `schema` has. A null counts as a missing key."""
    present = {key: value for key, value in config.items() if value is not None}
    return msgspec.convert(present, schema, strict=False)


def require(key: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        others = ", ".join(repr(each) for each in allowed if each is not None)
        raise ValueError(f"{key} {value!r} is not supported, only {others}")


def check_tile(rows: int, columns: int) -> Tile:
    if min(rows, columns) < 1:
        raise ValueError(f"a scale cannot be shared by {rows} outputs and {columns} inputs")
    if columns % GROUP_UNIT:
        raise ValueError(f"a quantization group of {columns} is no multiple of {GROUP_UNIT}")
    return rows, columns


def group_tile(group_size: int) -> Tile:
    """A size of -1 stands for all inputs."""
    return (1, 0) if group_size == -1 else check_tile(1, group_size)


def match_names(names: Iterable[str]) -> tuple[str, ...]:
    """A pattern for the modules in whose dotted names one of these occurs. `*` is a wildcard."""
    globs = [re.escape(name.strip(".")).replace(r"\*", ".*") for name in names]
    return (rf"(.*\.)?({'|'.join(globs)})(\.|$)",) if globs else ()


def store(
    patterns: tuple[str, ...], format: str, tile: Tile, has_input_order: bool = False
) -> Storage:
    bits = count_bits(format, choose_group_size(format, tile))
    return Storage(patterns, format, bits, has_input_order)


def name_formats(storages: Iterable[Storage], tool: str) -> str:
    formats = sorted({storage.format.upper() for storage in storages if storage.format})
    return f"{' and '.join(formats) or 'unquantized'} ({tool})"


def make_scheme(
    name: str,
    storages: Sequence[Storage],
    tiles: Iterable[Tile] = (),
    activations: Iterable[str] = (),  # the formats that the config asks for
    kv_cache: str | None = None,
    zero_offset: int = 0,
) -> Scheme:
    storages = [replace(x, patterns=tuple(filter(_is_regex, x.patterns))) for x in storages]
    widest = max((x.format for x in storages if x.format), key=BITS.__getitem__, default="")
    asked = {"activations": "/".join(sorted(set(activations))), "KV cache": kv_cache}
    kept = " and ".join(f"the {what} ({format})" for what, format in asked.items() if format)
    note = kept and f"by default in 16 bits or more, though its config asks for fewer: {kept}"
    return Scheme(widest, tuple(dict.fromkeys(tiles)), name, note, zero_offset, tuple(storages))


def _is_regex(pattern: str) -> bool:
    """Patterns serve only to estimate memory, so a bad one is no reason to refuse a model."""
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True
