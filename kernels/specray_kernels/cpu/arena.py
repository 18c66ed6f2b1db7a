"""Memory for weights. It uses huge pages, since a step reads all of it and would miss the TLB."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch

_CHUNK_BYTES = 256 << 20  # address space only; pages are mapped when first written
_ALIGNMENT = 64


class Arena:
    """Hands out consecutive pieces of large mappings. A mapping lives as long as its tensors."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes > len(self._free):
            chunk = mmap.mmap(-1, max(num_bytes, _CHUNK_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(chunk, dtype=torch.uint8)
        piece = self._free[:num_bytes]
        self._free = self._free[num_bytes + -num_bytes % _ALIGNMENT :]
        return piece.view(dtype).view(*shape)
