"""Reads slices of a checkpoint's tensors, so that a rank touches only its own shard."""

import json
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specray.errors import ConfigError

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Some checkpoints store these, although they follow from others.
_REDUNDANT = ("rotary_emb.inv_freq", "lm_head.weight")


class Weights(Protocol):
    dtype: torch.dtype

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = ()) -> Tensor:
        """A part of the tensor, in `dtype`. The whole must have this shape."""

    def check_all_read(self) -> None:
        """A tensor that the decoder has no place for means that it would compute something else."""


class Checkpoint(Weights):
    def __init__(self, folder: Path, dtype: str = "auto") -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}  # by tensor
        for path in _list_files(folder):
            with _open(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self._unread = {name for name in self._files if not name.endswith(_REDUNDANT)}
        stored = self._slice("model.embed_tokens.weight").get_dtype()
        self.dtype = _DTYPES[stored] if dtype == "auto" else getattr(torch, dtype)

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] = ()) -> Tensor:
        stored = self._slice(name)
        if tuple(stored.get_shape()) != shape:
            raise ConfigError(
                f"{name} in {self._folder} has the shape {stored.get_shape()}, "
                f"but config.json implies {list(shape)}"
            )
        self._unread.discard(name)
        tensor: Tensor = stored[part or slice(None)]
        return tensor.to(self.dtype)

    def check_all_read(self) -> None:
        if self._unread:
            raise ConfigError(
                f"{self._folder} holds {len(self._unread)} tensors that its config.json does not "
                f"account for, such as {min(self._unread)}"
            )

    def _slice(self, name: str) -> Any:
        """Maps the file anew, so that pages already copied do not stay resident."""
        if name not in self._files:
            raise ConfigError(f"{self._folder} lacks the tensor {name}")
        stored = _open(self._files[name]).get_slice(name)
        if stored.get_dtype() not in _DTYPES:
            raise ConfigError(
                f"{name} in {self._folder} is stored as {stored.get_dtype()}; "
                f"supported are {', '.join(_DTYPES)}"
            )
        return stored


def _list_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        if files := sorted(folder.glob("model*.safetensors")):
            return files
        raise ConfigError(f"{folder} has no model.safetensors; pickled weights are not read")
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"cannot read the weight_map of {index}: {error!r}") from None
    return [folder / name for name in sorted(names)]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
