"""The tensors in a model's folder, by name. They are mapped, so only what is used is read."""

import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specray.errors import ConfigError
from specray.models.hub import read_index

FLOATS = ("F32", "F16", "BF16")  # dtypes go by the names that safetensors gives them

_PICKLED_DTYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
}
_WRAPPER = re.compile(r"(model\.)?(language_model\.(model\.)?)+")
_TOWER = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|mm_projector)\."
)
# Pages that were read stay resident until their file is closed, but opening it again parses its
# whole header. So files are closed once they have given this much for each entry of their headers.
_BYTES_PER_ENTRY = 1 << 16


class TensorFiles:
    """Names are those that the text model would have without a vision or audio wrapper."""

    def __init__(self, folder: Path, alternatives: tuple[str, ...] = ()) -> None:
        """`alternatives` are files to look for if there is no model.safetensors."""
        self.folder = folder
        self._places: dict[str, tuple[Path, str] | Tensor] = {}
        for path in list_files(folder, alternatives):
            self._places |= _read_names(path) if path.suffix == ".safetensors" else _unpickle(path)
        self.unread = set(self._places)
        self._open_files: dict[Path, Any] = {}
        self._bytes_until_closing = 0

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def find(self, name: str, *dtypes: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """The whole tensor, which must have one of these dtypes. Do not write to it."""
        if name not in self._places:
            raise ConfigError(f"{self.folder} lacks the tensor {name}")
        place, is_new = self._places[name], name in self.unread
        if is_new and self._bytes_until_closing < 0:
            self.close()
        if isinstance(place, Tensor):
            data, dtype = place, _PICKLED_DTYPES.get(place.dtype, str(place.dtype))
        else:
            stored = self._map(place[0]).get_slice(place[1])
            data, dtype = stored, stored.get_dtype()
        if dtype not in dtypes:
            raise self.error(name, f"is stored as {dtype}; supported are {', '.join(dtypes)}")
        tensor = data[...]
        if shape is not None:
            self.check_shape(name, tensor, shape)
        if is_new:
            self.unread.remove(name)
            self._bytes_until_closing -= tensor.nbytes
        return tensor

    def check_shape(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise self.error(
                name, f"has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )

    def error(self, name: str, fault: str) -> ConfigError:
        return ConfigError(f"{name} in {self.folder} {fault}")

    def close(self) -> None:
        """Tensors that were found stay valid, and `find` opens the files again."""
        self._open_files.clear()
        self._bytes_until_closing = 0

    def _map(self, path: Path) -> Any:
        if path not in self._open_files:
            file = self._open_files[path] = _open(path)
            self._bytes_until_closing += _BYTES_PER_ENTRY * len(file.keys())
        return self._open_files[path]


def peek_names(folder: Path) -> list[str]:
    """The tensors' names, if they can be known before the weights are downloaded."""
    files = folder.glob("model*.safetensors")
    indexed = _name_text_tensors(read_index(folder))
    return list(indexed or (name for path in files for name in _read_names(path)))


def list_files(folder: Path, alternatives: tuple[str, ...] = ()) -> list[Path]:
    if index := read_index(folder):
        return [folder / name for name in sorted(set(index.values()))]
    if files := sorted(folder.glob("model*.safetensors")):
        return files
    for name in alternatives:
        if (folder / name).exists():
            return [folder / name]
    others = "".join(f", nor {name}" for name in alternatives) or "; pickled weights are not read"
    raise ConfigError(f"{folder} has no model.safetensors{others}")


def _read_names(path: Path) -> dict[str, tuple[Path, str]]:
    """The file and the stored name of each tensor of the text model."""
    with _open(path) as file:
        return {name: (path, stored) for name, stored in _name_text_tensors(file.keys()).items()}


def _name_text_tensors(stored_names: Iterable[str]) -> dict[str, str]:
    """The stored names, by those that they would have without a vision or audio wrapper."""
    return {_unwrap(name): name for name in stored_names if not _TOWER.match(_unwrap(name))}


def _unwrap(name: str) -> str:
    if not (wrapper := _WRAPPER.match(name)):
        return name
    # When transformers saves Kimi K2.5, it names the text model's layers like the vision tower's.
    rest = re.sub(r"^blocks\.", "layers.", name[wrapper.end() :])
    return rest if rest.startswith(("lm_head.", "mtp.")) else f"model.{rest}"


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
