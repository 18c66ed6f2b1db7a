"""A pass's inputs. The host says which entries of which rows; a kernel gathers the rest."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from specray.worker.staging import Staging
from specray_kernels import Batch, Ragged, Table


class Segment(NamedTuple):
    """One request's share of a pass: consecutive entries of its row of the request table."""

    row: int
    offset: int  # of the first, from the row's `num_computed`
    num_tokens: int
    num_logits: int  # how many of its last tokens need logits


class Shape(NamedTuple):
    num_tokens: int
    num_requests: int
    num_logits: int

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Shape":
        _, _, num_tokens, num_logits = zip(*segments, strict=True)
        return cls(sum(num_tokens), len(segments), sum(num_logits))


class Inputs:
    """The buffers for passes of one shape. They are reused, and graphs are captured on them."""

    def __init__(self, shape: Shape, table: Table, groups: Sequence[int], staging: Staging) -> None:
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
        self._segments: Sequence[Segment] = ()

    def load(self, segments: Sequence[Segment]) -> None:
        """Requests that the shape has room for beyond these are padding."""
        if segments == self._segments:  # as in most decoding steps
            return
        self._segments = segments
        padding = [Segment(0, 0, 0, 0)] * (self._num_requests - len(segments))
        rows, offsets, num_tokens, num_logits = zip(*segments, *padding, strict=True)
        values = [*rows, *offsets, 0, *accumulate(num_tokens), 0, *accumulate(num_logits)]
        self._staging.upload(np.array(values, np.int32), out=self._from_host)
