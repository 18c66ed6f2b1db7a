"""Which request and position each row of a step's logits stands for."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from specray.engine.messages import Sampling
from specray.worker.sequence import Sequence
from specray_kernels.noise import derive_keys


class Stream(IntEnum):
    """Independent sources of noise at one position."""

    TOKEN = 0  # the target's; a `coupled` drafter shares it
    DRAFT = 1  # a `rejection` drafter's
    ACCEPT = 2


class Rows:
    """Each sequence has consecutive rows, and each row assumes one more token of its draft."""

    def __init__(
        self,
        sequences: Iterable[Sequence],
        counts: list[int],
        drafts: Tensor | list[list[int]],  # [B, K] on the device, or ragged on the host
        first_offset: int = 0,
    ) -> None:
        self.sequences = list(sequences)
        self.drafts = drafts
        self.starts = np.cumsum([0, *counts])  # [B + 1]
        self.owners = np.repeat(np.arange(len(counts)), counts)  # [R]
        # [R] how many draft tokens stand before the row's position
        self.offsets = np.arange(len(self.owners)) - self.starts[self.owners] + first_offset

    @classmethod
    def for_drafting(cls, sequences: Iterable[Sequence], so_far: Tensor) -> "Rows":
        return cls(sequences, [1] * len(so_far), so_far, so_far.shape[1])

    def __len__(self) -> int:
        return len(self.owners)

    def where(self, test: Callable[[Sampling], object]) -> list[int]:
        """The indexes of the sequences whose settings pass."""
        return [i for i, sequence in enumerate(self.sequences) if test(sequence.sampling)]

    def of(self, index: int) -> range:
        return range(self.starts[index], self.starts[index + 1])

    def setting(self, name: str, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """[R] one field of `Sampling`."""
        values = [getattr(sequence.sampling, name) for sequence in self.sequences]
        return np.array(values, dtype)[self.owners]

    def keys(self, stream: Stream) -> NDArray[np.int64]:
        """[R] noise keys, which depend on seed, choice and position, and on nothing else."""
        lengths = np.array([len(sequence.token_ids) for sequence in self.sequences])
        lanes = self.setting("choice", np.int64) * len(Stream) + stream
        keys = derive_keys(self.setting("seed", np.int64), lanes)
        return derive_keys(keys, lengths[self.owners] + self.offsets)
