"""Reads slices of a checkpoint's tensors, so that a rank touches only its own shard."""

import json
import pickle
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specray.errors import ConfigError
from specray.models import hub, schemes
from specray.models.specs.model import Scheme
from specray_kernels import Weight
from specray_kernels.quantized import BITS

EMBEDDING = "model.embed_tokens"

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHERS = {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
_DTYPE_NAMES = {dtype: name for name, dtype in (_FLOATS | _OTHERS).items()}
# These follow from other tensors, or serve only to quantize activations.
_REDUNDANT = ("inv_freq", "lm_head.weight", "weight_shape", "input_scale", "input_zero_point")
_WRAPPER = re.compile(r"^(model\.)?language_model\.")
_TOWER = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector"
    r"|mm_projector)\."
)


class Weights(Protocol):
    dtype: torch.dtype

    def __contains__(self, name: str) -> bool: ...

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: tuple[slice, ...] = (),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """A part of the tensor, by default in `self.dtype`. The whole must have this shape."""

    def matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        """A part of a layer's weight, quantized if it is stored so."""
        part = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        return self.read(f"{name}.weight", shape, part)

    def expert(
        self,
        name: str,
        index: int,
        shape: tuple[int, int, int],  # experts, outputs, inputs
        transposed: bool,  # whether floats are stored as [experts, inputs, outputs]
        rows: range,
        columns: range,
    ) -> Weight:
        """`matrix`, for one expert of the stack `name`."""
        part = [slice(each.start, each.stop) for each in (range(index, index + 1), rows, columns)]
        if transposed:
            return self.read(name, (shape[0], shape[2], shape[1]), (part[0], part[2], part[1]))[0].T
        return self.read(name, shape, tuple(part))[0]

    def find_lm_head(self, is_tied: bool) -> str:
        """The name of the module whose weight gives the logits."""
        return EMBEDDING if is_tied else "lm_head"

    def is_quantized(self, name: str) -> bool:
        return any(f"{name}.weight_scale{suffix}" in self for suffix in ("", "_inv"))

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        """Refuse a checkpoint with unread tensors, unless `is_spare` excuses them.

        A tensor that the model has no place for shows that it would compute something else.
        """


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    data: Any  # read by slicing


class Checkpoint(Weights):
    def __init__(
        self, folder: Path, dtype: str = "auto", scheme: Scheme | None = None, is_head: bool = False
    ) -> None:
        self._folder = folder
        self._scheme = scheme
        self._places: dict[str, tuple[Path, str] | Tensor] = {}  # by name
        for path in _list_files(folder, hub.HEAD_FILES if is_head else ()):
            self._places |= _read_names(path) if path.suffix == ".safetensors" else _unpickle(path)
        self._unread = {name for name in self._places if not name.endswith(_REDUNDANT)}
        if dtype == "auto":
            self.dtype = _FLOATS[self._find("model.embed_tokens.weight", *_FLOATS).dtype]
        else:
            self.dtype = getattr(torch, dtype)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: tuple[slice, ...] = (),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        dtype = dtype or self.dtype
        stored = self._find(name, *(_FLOATS if dtype.is_floating_point else ("I32", "I64")))
        self._check_shape(name, stored.shape, shape)
        tensor: Tensor = stored.data[part or ...]
        return tensor.to(dtype)

    def matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        if not self._scheme or not self.is_quantized(name):
            return super().matrix(name, shape, rows, columns)
        # Block-scaled FP8 calls it `weight_scale_inv`, but it is a factor there too.
        scale_name = f"{name}.weight_scale" + "_inv" * (f"{name}.weight_scale" not in self)
        scales = self._find(scale_name, *_FLOATS).data[...]
        if not (tile := schemes.find_tile(self._scheme, shape, scales)):
            raise ConfigError(
                f"{scale_name} in {self._folder} has the shape {list(scales.shape)}, which "
                f"config.json does not imply for a weight of {list(shape)}"
            )
        stored, format = self._find_codes(name, shape)
        grouping = schemes.choose_stored_grouping(format, tile, shape[1])
        groups = range(columns.start // grouping.size, -(-columns.stop // grouping.size))
        width = grouping.size * BITS[format] // (32 if stored.dtype == "I32" else 8)
        last = min(groups.stop * width, stored.shape[1])
        codes = stored.data[rows.start : rows.stop, groups.start * width : last]
        codes = codes.contiguous().view(torch.uint8) ^ (128 if stored.dtype == "I8" else 0)
        zeros = self._read_zeros(f"{name}.weight_zero_point", format, scales)
        whole = schemes.assemble(codes, scales, zeros, grouping, tile, rows, groups)
        return whole.narrow(columns.start % grouping.size, len(columns))

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        if unread := [name for name in self._unread if not is_spare(name)]:
            raise ConfigError(
                f"{self._folder} holds {len(unread)} tensors that its config.json does not "
                f"account for, such as {min(unread)}"
            )

    def _find_codes(self, name: str, shape: tuple[int, int]) -> tuple[_Stored, str]:
        if (packed := f"{name}.weight_packed") not in self:
            stored = self._find(f"{name}.weight", "F8_E4M3", "I8")
            self._check_shape(f"{name}.weight", stored.shape, shape)
            return stored, "int8" if stored.dtype == "I8" else "fp8"
        stored = self._find(packed, "I32")
        bits = 4 if stored.shape[-1] == -(-shape[1] // 8) else 8
        self._check_shape(packed, stored.shape, (shape[0], -(-shape[1] * bits // 32)))
        return stored, f"int{bits}"

    def _read_zeros(self, name: str, format: str, scales: Tensor) -> Tensor:
        """Checkpoints store signed integers, and the kernels take them plus half their range."""
        if name not in self or format == "fp8":
            self._unread.discard(name)
            middle = 0 if format == "fp8" else 2 ** (BITS[format] - 1)
            return torch.full_like(scales, middle, dtype=torch.uint8)
        stored = self._find(name, "I32", "I8")
        if stored.dtype == "I32":
            return schemes.unpack_zeros(stored.data[...], BITS[format])
        zeros: Tensor = stored.data[...].int() + 2 ** (BITS[format] - 1)
        return zeros.byte()

    def _check_shape(self, name: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if stored != expected:
            raise ConfigError(
                f"{name} in {self._folder} has the shape {list(stored)}, "
                f"but config.json implies {list(expected)}"
            )

    def _find(self, name: str, *dtypes: str) -> _Stored:
        """Maps the file anew, so that pages already copied do not stay resident."""
        if name not in self._places:
            raise ConfigError(f"{self._folder} lacks the tensor {name}")
        place = self._places[name]
        if isinstance(place, Tensor):
            stored = _Stored(place.shape, _DTYPE_NAMES.get(place.dtype, str(place.dtype)), place)
        else:
            data = _open(place[0]).get_slice(place[1])
            stored = _Stored(tuple(data.get_shape()), data.get_dtype(), data)
        if stored.dtype not in dtypes:
            raise ConfigError(
                f"{name} in {self._folder} is stored as {stored.dtype}; "
                f"supported are {', '.join(dtypes)}"
            )
        self._unread.discard(name)
        return stored


def _list_files(folder: Path, alternatives: tuple[str, ...] = ()) -> list[Path]:
    if index := _read_index(folder):
        return [folder / name for name in sorted(set(index.values()))]
    if files := sorted(folder.glob("model*.safetensors")):
        return files
    for name in alternatives:
        if (folder / name).exists():
            return [folder / name]
    others = "".join(f", nor {name}" for name in alternatives) or "; pickled weights are not read"
    raise ConfigError(f"{folder} has no model.safetensors{others}")


def peek_names(folder: Path) -> list[str]:
    """The tensors' names, if they can be known before the weights are downloaded."""
    files = folder.glob("model*.safetensors")
    indexed = _name_text_tensors(_read_index(folder))
    return list(indexed or (name for path in files for name in _read_names(path)))


def _read_index(folder: Path) -> dict[str, str]:
    index = folder / "model.safetensors.index.json"
    try:
        return dict(json.loads(index.read_bytes())["weight_map"]) if index.exists() else {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"cannot read the weight_map of {index}: {error!r}") from None


def _read_names(path: Path) -> dict[str, tuple[Path, str]]:
    """The file and the stored name of each tensor of the text model."""
    with _open(path) as file:
        return {name: (path, stored) for name, stored in _name_text_tensors(file.keys()).items()}


def _name_text_tensors(stored_names: Iterable[str]) -> dict[str, str]:
    """The stored names, by those that they would have without a vision or audio wrapper."""
    return {_WRAPPER.sub(r"\1", name): name for name in stored_names if not _TOWER.match(name)}


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        content = None
    except Exception as error:  # a damaged file fails in many ways
        raise ConfigError(f"cannot read {path}: {error!r}") from None
    if not isinstance(content, dict) or not all(isinstance(x, Tensor) for x in content.values()):
        raise ConfigError(f"{path} must hold tensors by name, and nothing else")
    return content


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
