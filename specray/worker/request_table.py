"""A row on the device for each running request, and the host's writes into it.

Kernels gather a pass's inputs from the table and advance it, so the host writes only what a plan
says has changed. All fields but the penalty counts are views of one int32 buffer, so a step's
writes reach the device in one scatter.
"""

import math
import struct
from collections import abc
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from specray.protocol.caches import Limits
from specray.protocol.drafts import MAX_NODES, Draft
from specray.protocol.plans import Admission, BlockUpdate
from specray.worker.sequence import Sequence
from specray.worker.staging import Staging
from specray_kernels import Table
from specray_kernels.noise import derive_keys

_CHAIN = range(-1, MAX_NODES - 1)  # a chain's parents


class NoiseStream(IntEnum):
    """Independent sources of noise at one position."""

    TOKEN = 0  # the target's; a `coupled` drafter shares it
    DRAFT = 1  # a `rejection` drafter's
    ACCEPT = 2


class RequestTable:
    """Writes take effect at the next `flush`."""

    def __init__(
        self, limits: Limits, groups: abc.Sequence[int], vocab_size: int, staging: Staging
    ) -> None:
        self.sequences: dict[int, Sequence] = {}  # by seq_id
        self.staging = staging
        self._num_rows = num_rows = limits.max_num_seqs
        self._groups = groups
        self._free_rows: list[int] = []
        self._rows_with_trees: set[int] = set()  # the others have a chain's parents
        self._pending: dict[int, int] = {}  # by cell of the buffer

        self._widths = {
            "seeds": 2,  # first, so that they are aligned as int64
            "token_ids": limits.max_model_len,
            "block_ids": -(-(limits.max_model_len + MAX_NODES) // limits.block_size),
            "draft_ids": MAX_NODES,
            "parents": MAX_NODES,
            "penalties": 3,
        } | dict.fromkeys(
            ("num_tokens", "num_computed", "temperature", "top_k", "top_p", "min_p"), 1
        )
        planes = {"seeds": len(NoiseStream), "block_ids": len(groups)}
        shapes = {name: (planes.get(name, 1), num_rows, w) for name, w in self._widths.items()}
        sizes = [math.prod(shape) for shape in shapes.values()]
        self._starts = dict(zip(shapes, np.cumsum([0, *sizes]).tolist(), strict=False))
        # The last cell takes what padding writes.
        self._buffer = torch.empty(sum(sizes) + 1, dtype=torch.int32, device=staging.device)
        parts = zip(shapes.items(), self._buffer[:-1].split(sizes), strict=True)
        fields = {name: part.view(shape) for (name, shape), part in parts}

        def floats(name: str) -> Tensor:
            return torch.flatten(fields[name].view(torch.float32))

        self.seeds = fields["seeds"].view(torch.int64)[:, :, 0]  # [streams, rows]
        self.top_k, self.top_p, self.min_p = (
            fields["top_k"].flatten(),
            floats("top_p"),
            floats("min_p"),
        )
        self.tensors = Table(
            token_ids=fields["token_ids"][0],
            num_tokens=fields["num_tokens"].flatten(),
            num_computed=fields["num_computed"].flatten(),
            draft_ids=fields["draft_ids"][0],
            parents=fields["parents"][0],
            block_ids=fields["block_ids"],
            block_size=limits.block_size,
            temperature=floats("temperature"),
            seeds=self.seeds[NoiseStream.TOKEN],
            penalties=floats("penalties").view(num_rows, 3),
            # Uninitialised: on a CPU, only the rows of requests with penalties take up memory.
            counts=self._buffer.new_empty(num_rows, vocab_size),
        )
        self.clear()

    def clear(self) -> None:
        """Forget all requests, at once."""
        for each in (self.sequences, self._rows_with_trees, self._pending):
            each.clear()
        self._free_rows = list(reversed(range(self._num_rows)))
        self._buffer.zero_()
        self.tensors.parents[:] = torch.arange(
            _CHAIN.start, _CHAIN.stop, device=self._buffer.device
        )

    def add(self, admission: Admission) -> Sequence:
        row, sampling = self._free_rows.pop(), admission.sampling
        self.sequences[admission.seq_id] = sequence = Sequence(admission, row)
        token_ids = self.tensors.token_ids[row, : len(admission.token_ids)]
        self.staging.write(token_ids, np.array(admission.token_ids, np.int32))
        self.write_lengths([sequence])
        penalties = (
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty,
        )
        self._write("penalties", row, _bits("fff", *penalties))
        for name in ("temperature", "top_p", "min_p"):
            self._write(name, row, _bits("f", getattr(sampling, name)))
        self._write("top_k", row, (sampling.top_k,))
        lanes = sampling.choice * len(NoiseStream) + np.arange(len(NoiseStream))
        for stream, seed in enumerate(derive_keys(np.array([sampling.seed]), lanes).tolist()):
            self._write("seeds", stream * self._num_rows + row, _bits("q", seed))
        if sequence.has_penalties:
            prompt, output = token_ids.tensor_split([admission.num_prompt_tokens])
            self.tensors.counts[row].zero_().index_fill_(0, self._in_vocabulary(prompt), 1)
            self._count_output(row, output)
        return sequence

    def remove(self, seq_id: int) -> None:
        self.flush()  # or a pending write could land in the row's next prompt
        self._free_rows.append(self.sequences.pop(seq_id).row)

    def append(self, sequence: Sequence, token_ids: list[int]) -> None:
        """Commit tokens that were sampled elsewhere. `write_lengths` must follow."""
        self._write("token_ids", sequence.row, token_ids, len(sequence.token_ids))
        sequence.token_ids += token_ids
        if token_ids and sequence.has_penalties:
            self._count_output(sequence.row, self.staging.upload(np.array(token_ids)))

    def write_lengths(self, sequences: abc.Iterable[Sequence]) -> None:
        pending, starts = self._pending, self._starts
        tokens, computed = starts["num_tokens"], starts["num_computed"]
        for sequence in sequences:
            pending[tokens + sequence.row] = len(sequence.token_ids)
            pending[computed + sequence.row] = sequence.num_computed

    def write_blocks(self, update: BlockUpdate) -> None:
        row = self._groups.index(update.group) * self._num_rows + self.sequences[update.seq_id].row
        self._write("block_ids", row, update.block_ids, update.first)

    def write_draft(self, row: int, draft: Draft) -> None:
        self._write("draft_ids", row, draft.token_ids)
        if draft.parents:
            self._write("parents", row, draft.parents)
            self._rows_with_trees.add(row)
        elif self._rows_with_trees:
            self.write_chains([row])

    def write_chains(self, rows: abc.Iterable[int]) -> None:
        """The next drafts in these rows are chains."""
        for row in self._rows_with_trees.intersection(rows):
            self._write("parents", row, _CHAIN)
            self._rows_with_trees.remove(row)

    def set_nodes(self, rows: Tensor, node: Tensor, ids: Tensor, is_padding: Tensor) -> None:
        """As `Ops.set_nodes`, for a graph: `node` is [1] int64, and the others are [R]."""
        cells = torch.add(node + self._starts["draft_ids"], rows, alpha=MAX_NODES)
        self._buffer.index_copy_(0, cells.masked_fill_(is_padding, len(self._buffer) - 1), ids)

    def flush(self) -> None:
        if pending := self._pending:
            cells = np.fromiter(pending, np.int64, len(pending))
            values = np.fromiter(pending.values(), np.int32, len(pending))
            self.staging.scatter(self._buffer, cells, values)
            pending.clear()

    def _write(self, name: str, row: int, values: abc.Sequence[int], first: int = 0) -> None:
        start = self._starts[name] + row * self._widths[name] + first
        self._pending.update(enumerate(values, start))

    def _count_output(self, row: int, token_ids: Tensor) -> None:
        counts = self.tensors.counts[row]
        is_known = token_ids < len(counts)
        counts.index_add_(0, self._in_vocabulary(token_ids), 2 * is_known.int())

    def _in_vocabulary(self, token_ids: Tensor) -> Tensor:
        """A draft model may lack the target's last few tokens."""
        return token_ids.long().clamp(max=self.tensors.counts.shape[1] - 1)


def _bits(format: str, *values: float) -> tuple[int, ...]:
    """The values as the int32 words that hold them."""
    packed = struct.pack(f"={format}", *values)
    return struct.unpack(f"={len(packed) // 4}i", packed)
