"""A pass's inputs. The host says which entries of which rows; a kernel gathers the rest."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from specray.worker.staging import Staging
from specray_kernels import Batch, Ragged, Table


class Segments(NamedTuple):
    """For each request of a pass: which consecutive entries of its row of the request table.

    It is kept by column, since a pass that follows another can then reuse most of it.
    """

    rows: Sequence[int]
    offsets: Sequence[int]  # of the first entry, from the row's `num_computed`
    num_tokens: Sequence[int]
    num_logits: Sequence[int]  # how many of its last tokens need logits

    @classmethod
    def of(cls, *requests: tuple[int, int, int, int]) -> "Segments":
        return cls(*zip(*requests, strict=True))

    @property
    def shape(self) -> "Shape":
        return Shape(sum(self.num_tokens), len(self.rows), sum(self.num_logits))


class Shape(NamedTuple):
    num_tokens: int
    num_requests: int
    num_logits: int


class Inputs:
    """The buffers for passes of one shape. They are reused, and graphs are captured on them."""

    def __init__(self, shape: Shape, table: Table, groups: Sequence[int], staging: Staging) -> None:
        self.shape = shape
        self._staging = staging
        self._num_requests = requests = shape.num_requests
        tokens, logits = shape.num_tokens, shape.num_logits

        def new(*size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(size, dtype=dtype, device=staging.device)

        self._from_host = new(4 * requests + 2)
        rows, offsets, *starts = self._from_host.split([requests] * 2 + [requests + 1] * 2)
        self.batch = batch = Batch(
            rows=rows,
            offsets=offsets,
            query_starts=starts[0],
            logit_starts=starts[1],
            token_ids=new(tokens),
            positions=new(tokens),
            ancestors=new(tokens, dtype=torch.int64),
            slots=new(len(groups), tokens),
            parent_slots=new(len(groups), tokens),
            context_lens=new(requests),
            block_starts=new(requests),
            logit_tokens=new(logits),
            logit_owners=new(logits),
            temperature=new(logits, dtype=torch.float32),
            keys=new(logits, dtype=torch.int64),
        )
        self.raggeds = {
            group: Ragged(
                positions=batch.positions,
                slots=batch.slots[index],
                query_starts=batch.query_starts,
                context_lens=batch.context_lens,
                block_starts=batch.block_starts,
                block_ids=table.block_ids[index].flatten(),
                ancestors=batch.ancestors,
                parent_slots=batch.parent_slots[index],
            )
            for index, group in enumerate(groups)
        }
        self._segments: Segments | None = None

    def load(self, segments: Segments) -> None:
        """Requests that the shape has room for beyond these are padding."""
        if segments == self._segments:  # as in most decoding steps
            return
        self._segments, padding = segments, [0] * (self._num_requests - len(segments.rows))
        rows, offsets, num_tokens, num_logits = ([*column, *padding] for column in segments)
        values = array(
            "i", [*rows, *offsets, 0, *accumulate(num_tokens), 0, *accumulate(num_logits)]
        )
        self._staging.write(self._from_host, np.frombuffer(values, np.int32))

    def clear(self) -> None:
        """All becomes padding, on which a pass leaves the caches and the request table alone."""
        self._segments = None
        self._from_host.zero_()

    def advance(self) -> None:
        """On the device, start each request one entry later. `note_advance` tells the host."""
        self.batch.offsets.add_(1)

    def note_advance(self) -> None:
        assert self._segments
        self._segments = self._segments._replace(offsets=[x + 1 for x in self._segments.offsets])
