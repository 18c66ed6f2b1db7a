"""Allocates the caches that a model declares, and moves their contents without reading them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from specray.models.base import Cache, RecurrentBuffers
from specray.protocol.caches import CacheSpec, Limits, PagedCache
from specray.protocol.plans import BlockCopy
from specray.worker.settings import GRAPH_BUCKETS
from specray.worker.staging import Staging


class Caches:
    def __init__(
        self, specs: Sequence[CacheSpec], limits: Limits, dtype: torch.dtype, staging: Staging
    ) -> None:
        self.groups = sorted({spec.group for spec in specs})
        self.buffers: list[Cache] = []  # one for each spec
        self._specs = specs
        self._limits = limits
        self._dtype = dtype
        self._staging = staging

    def count_block_bytes(self) -> dict[int, int]:
        """By group."""
        totals = dict.fromkeys(self.groups, 0)
        for spec in self._specs:
            if isinstance(spec, PagedCache):
                num_values = spec.num_parts * spec.num_heads * spec.head_dim
                totals[spec.group] += num_values * self._limits.block_size * self._dtype.itemsize
            else:
                totals[spec.group] += spec.state_size * torch.float32.itemsize
        return totals

    def allocate(self, num_blocks: Mapping[int, int]) -> None:
        self.buffers = [self._allocate(spec, num_blocks[spec.group]) for spec in self._specs]

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        """In order: a copy may read what an earlier one wrote."""
        for group in {copy.group for copy in copies}:
            sources: dict[int, int] = {}  # by destination, as the blocks were before any copy
            for _, source, destination in (copy for copy in copies if copy.group == group):
                sources[destination] = sources.get(source, source)
            writes, reads = self._staging.upload(np.array([list(sources), list(sources.values())]))
            for spec, buffer in zip(self._specs, self.buffers, strict=True):
                if spec.group == group and isinstance(buffer, Tensor):
                    buffer[:, writes] = buffer[:, reads]
                elif spec.group == group and isinstance(buffer, RecurrentBuffers):
                    buffer.states[writes] = buffer.states[reads]

    def move_slots(self, sources: Tensor, destinations: Tensor) -> None:
        """Both are [groups, n]. All sources are read before any destination is written."""
        size = self._limits.block_size
        places = [(slots // size, slots % size) for slots in (sources, destinations)]
        for spec, buffer in zip(self._specs, self.buffers, strict=True):
            if isinstance(buffer, Tensor):
                index = self.groups.index(spec.group)
                source, destination = (
                    np.s_[:, at[index], :, offset[index]] for at, offset in places
                )
                buffer[destination] = buffer[source]

    def _allocate(self, spec: CacheSpec, num_blocks: int) -> Cache:
        """Mostly uninitialised: on a CPU, only the blocks in use take up memory. Block 0, which
        profiling reads, is zeroed. So is the last state, which is `ZERO_STATE`."""
        device, limits = self._staging.device, self._limits
        if isinstance(spec, PagedCache):
            shape = spec.num_parts, num_blocks + 1, spec.num_heads, limits.block_size, spec.head_dim
            buffer = torch.empty(shape, dtype=self._dtype, device=device)
            buffer[:, 0] = buffer[:, -1] = 0
            return buffer
        states = torch.empty(num_blocks + 1, spec.state_size, device=device)
        states[0] = states[-1] = 0
        num_inputs = max(limits.max_num_batched_tokens, GRAPH_BUCKETS[-1])
        inputs = torch.empty(num_inputs, spec.input_size, dtype=self._dtype, device=device)
        return RecurrentBuffers(states, inputs)
