"""A step's input as one flat int32 buffer, which reaches the device in one copy."""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from specray_kernels import Ragged


class Segment(NamedTuple):
    """One request's consecutive tokens in a batch."""

    token_ids: list[int]
    start: int
    blocks: "array[int]"
    num_logits: int  # how many of its last tokens need logits


class Shape(NamedTuple):
    num_tokens: int
    num_requests: int
    num_logits: int

    @classmethod
    def of(cls, segments: list[Segment]) -> "Shape":
        num_tokens = sum(len(segment.token_ids) for segment in segments)
        return cls(num_tokens, len(segments), sum(segment.num_logits for segment in segments))

    @property
    def sizes(self) -> list[int]:
        """Of a batch's fields. The block tables follow them, and have no fixed size."""
        tokens, requests = self.num_tokens, self.num_requests
        return [tokens, self.num_logits, tokens, tokens, requests + 1, requests, requests]


class Batch(NamedTuple):
    token_ids: Tensor  # [T]
    logit_rows: Tensor  # [R] the tokens whose logits are wanted
    ragged: Ragged

    @classmethod
    def view(cls, buffer: Tensor, shape: Shape) -> "Batch":
        sizes = shape.sizes
        token_ids, logit_rows, *rest = buffer.split_with_sizes([*sizes, len(buffer) - sum(sizes)])
        return cls(token_ids, logit_rows, Ragged(*rest))


def flatten(segments: list[Segment], block_size: int, shape: Shape) -> NDArray[np.int32]:
    """The buffer for `Batch.view`, padded if `shape` is larger than the segments need."""
    fields: list[list[int]] = [[], [], [], [], [0], [], []]
    token_ids, logit_rows, positions, slots, query_starts, context_lens, block_starts = fields
    block_ids = array("i")
    for tokens, start, blocks, num_logits in segments:
        span = range(start, start + len(tokens))
        token_ids += tokens
        logit_rows += range(len(token_ids) - num_logits, len(token_ids))
        positions += span
        slots += [blocks[at // block_size] * block_size + at % block_size for at in span]
        query_starts.append(len(token_ids))
        context_lens.append(span.stop)
        block_starts.append(len(block_ids))
        block_ids += blocks

    flat = array("i")
    paddings = (0, 0, 0, -1, len(token_ids), 0, 0)
    for values, size, padding in zip(fields, shape.sizes, paddings, strict=True):
        flat.fromlist(values + [padding] * (size - len(values)))
    return np.frombuffer(flat + block_ids, dtype=np.int32)
