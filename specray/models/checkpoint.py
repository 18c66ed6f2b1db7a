"""Reads slices of a checkpoint's tensors, so that a rank touches only its own shard."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from specray.errors import ConfigError
from specray.models import formats, hub
from specray.models.formats.stored import Module
from specray.models.specs.model import Scheme
from specray.models.tensor_files import FLOATS, TensorFiles
from specray.models.tensor_files import peek_names as peek_names
from specray_kernels import Weight

EMBEDDING, LM_HEAD = "model.embed_tokens", "lm_head"

# These follow from other tensors, or serve only to quantize activations or the KV cache.
_REDUNDANT = re.compile(
    r"(inv_freq|lm_head\.weight|weight_shape|_quantizer\._amax|_proj\.[kv]_bias"
    r"|(\.|_proj_)(input|input_global|output|activation|prob|q|k|v|kv)_(scale|zero_point))$"
)
_COMPARED_ROWS = 1024  # at once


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
        """Whether a module, or a stack of experts, is stored as codes."""
        return False

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        """Refuse a checkpoint with unread tensors, unless `is_spare` excuses them.

        A tensor that the model has no place for shows that it would compute something else.
        """


class Checkpoint(Weights):
    def __init__(
        self, folder: Path, dtype: str = "auto", scheme: Scheme | None = None, is_head: bool = False
    ) -> None:
        self._files = TensorFiles(folder, hub.HEAD_FILES if is_head else ())
        self._scheme = scheme
        self.dtype = self._find_dtype() if dtype == "auto" else getattr(torch, dtype)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: tuple[slice, ...] = (),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        dtype = dtype or self.dtype
        stored_dtypes = FLOATS if dtype.is_floating_point else ("I32", "I64")
        return self._files.find(name, *stored_dtypes, shape=shape)[part].to(dtype)

    def matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        if not self.is_quantized(name):
            return super().matrix(name, shape, rows, columns)
        return formats.find_matrix(self._module(name, shape)).cut(rows, columns)

    def expert(
        self,
        name: str,
        index: int,
        shape: tuple[int, int, int],
        transposed: bool,
        rows: range,
        columns: range,
    ) -> Weight:
        if not self.is_quantized(name):
            return super().expert(name, index, shape, transposed, rows, columns)
        stack = self._module(name, shape[1:])
        return formats.find_expert(stack, index, shape[0], transposed).cut(rows, columns)

    def find_lm_head(self, is_tied: bool) -> str:
        """As in transformers, a stored LM head that differs from the embedding is not tied."""
        if not is_tied or self.is_quantized(LM_HEAD):
            return LM_HEAD
        if f"{LM_HEAD}.weight" not in self:
            return EMBEDDING
        if f"{EMBEDDING}.weight" not in self or self.is_quantized(EMBEDDING):
            return LM_HEAD
        # Every rank compares all rows, so that all come to the same answer.
        head, table = (self._files.find(f"{x}.weight", *FLOATS) for x in (LM_HEAD, EMBEDDING))
        chunks = zip(head.split(_COMPARED_ROWS), table.split(_COMPARED_ROWS), strict=True)
        is_copy = head.shape == table.shape and all(x.equal(y) for x, y in chunks)
        return EMBEDDING if is_copy else LM_HEAD

    def is_quantized(self, name: str) -> bool:
        return any(name + suffix in self for suffix in formats.MARKS)

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        unread = [x for x in list(self._files.unread) if not (is_spare(x) or self._is_redundant(x))]
        self._files.close()
        if unread:
            raise ConfigError(
                f"{self._files.folder} holds {len(unread)} tensors that its config.json does not "
                f"account for, such as {min(unread)}"
            )

    def _find_dtype(self) -> torch.dtype:
        has_floats = f"{EMBEDDING}.weight" in self and not self.is_quantized(EMBEDDING)
        name = "model.norm" if not has_floats and "model.norm.weight" in self else EMBEDDING
        return self._files.find(f"{name}.weight", *FLOATS).dtype

    def _module(self, name: str, shape: tuple[int, int]) -> Module:
        if not self._scheme:
            kind = "GPTQ or AWQ" if f"{name}.qweight" in self else "a quantized form"
            raise self._files.error(
                name, f"is stored in {kind}, but config.json has no quantization_config"
            )
        return Module(self._files, self._scheme, name, shape)

    def _is_redundant(self, name: str) -> bool:
        module, _, last = name.rpartition(".")
        if last == "bias" and f"{module}.qweight" in self:  # AutoGPTQ gives every matrix one
            return not self._files.find(name, *FLOATS).any()
        return bool(_REDUNDANT.search(name))
