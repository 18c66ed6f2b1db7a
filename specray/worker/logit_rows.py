"""Which request each row of a pass's logits belongs to."""

from collections import abc
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

from torch import Tensor

from specray.protocol.jobs import Sampling
from specray.worker.sequence import Sequence
from specray_kernels import Batch


class LogitRows:
    """Each sequence has consecutive rows. Tensors are [R], without the batch's padding."""

    def __init__(
        self, sequences: abc.Sequence[Sequence], num_logits: abc.Sequence[int], batch: Batch
    ) -> None:
        self.sequences = sequences
        self.batch = batch
        self.starts = [0, *accumulate(num_logits)]
        self.processed = [
            index
            for index, sequence in enumerate(sequences)
            if sequence.needs_processing and num_logits[index]
        ]
        self.temperature, self.keys, self.owners = batch.temperature, batch.keys, batch.logit_owners
        if self.keys.shape[0] > (size := self.starts[-1]):
            self.temperature, self.keys = self.temperature[:size], self.keys[:size]
            self.owners = self.owners[:size]

    def __len__(self) -> int:
        return self.starts[-1]

    @cached_property
    def positions(self) -> Tensor:
        """Of the tokens that the rows are to yield."""
        return self.batch.positions.index_select(0, self.batch.logit_tokens[: len(self)]) + 1

    def where(self, test: Callable[[Sampling], object]) -> list[int]:
        """The indexes of the sequences whose settings pass, among those in `processed`."""
        return [index for index in self.processed if test(self.sequences[index].sampling)]

    def of(self, index: int) -> range:
        return range(self.starts[index], self.starts[index + 1])
