"""Allocates the caches that a model declares, and moves their contents without reading them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from specray.models.base import Cache, RecurrentBuffers
from specray.protocol.caches import CacheSpec, Limits, PagedCache, RecurrentCache
from specray.protocol.plans import BlockCopy
from specray.worker.settings import GRAPH_BUCKETS
from specray.worker.staging import Staging
from specray_kernels.operands import fp8_as_bytes

_MOVE_BYTES = 64 << 20  # the most that a move holds on a device between reading and writing


class Caches:
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        limits: Limits,
        dtype: torch.dtype,
        staging: Staging,
        kv_cache_dtype: str = "auto",
    ) -> None:
        self.groups = sorted({spec.group for spec in specs})
        self.buffers: list[Cache] = []  # one for each spec
        self._counts = Counter(specs)
        self._specs = specs
        self._limits = limits
        self._dtype = dtype
        self._kv_cache_dtype = kv_cache_dtype
        self._staging = staging

    def count_block_bytes(self) -> dict[int, int]:
        """By group."""
        totals = dict.fromkeys(self.groups, 0)
        for spec in self._specs:
            if isinstance(spec, PagedCache):
                token_bytes = spec.count_token_bytes(self._dtype.itemsize, self._kv_cache_dtype)
                totals[spec.group] += token_bytes * self._limits.block_size
            else:
                totals[spec.group] += spec.state_size * torch.float32.itemsize
        return totals

    def allocate(self, num_blocks: Mapping[int, int]) -> None:
        """Mostly uninitialised: on a CPU, only the blocks in use take up memory. Block 0, which
        profiling reads, is zeroed. So is the last state, which is `ZERO_STATE`.

        Paged caches of one spec are slices of one *stack*, so that one op can reach all of them.
        """
        caches: dict[CacheSpec, Iterator[Cache]] = {}
        for spec, count in self._counts.items():
            size = num_blocks[spec.group] + 1
            if isinstance(spec, PagedCache):
                caches[spec] = iter(self._allocate_stack(spec, count, size).split(spec.num_parts))
            else:
                caches[spec] = iter([self._allocate_recurrent(spec, size) for _ in range(count)])
        self.buffers = [next(caches[spec]) for spec in self._specs]

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        """In order: a copy may read what an earlier one wrote."""
        for group in {copy.group for copy in copies}:
            sources: dict[int, int] = {}  # by destination, as the blocks were before any copy
            for _, source, destination in (copy for copy in copies if copy.group == group):
                sources[destination] = sources.get(source, source)
            writes, reads = self._staging.upload(np.array([list(sources), list(sources.values())]))
            for spec, buffer in zip(self._specs, self.buffers, strict=True):
                if spec.group == group and isinstance(buffer, Tensor):
                    fp8_as_bytes(buffer)[:, writes] = fp8_as_bytes(buffer)[:, reads]
                elif spec.group == group and isinstance(buffer, RecurrentBuffers):
                    buffer.states[writes] = buffer.states[reads]

    def move_slots(self, sources: Tensor, destinations: Tensor) -> None:
        """Both are [groups, n]. All sources are read before any destination is written."""
        move = _move_on_host if sources.is_cpu else _move_on_device
        for spec, count in self._counts.items():
            first, index = self.buffers[self._specs.index(spec)], self.groups.index(spec.group)
            if isinstance(first, Tensor):
                stack = first.as_strided((count * len(first), *first.shape[1:]), first.stride())
                move(fp8_as_bytes(stack), sources[index], destinations[index])

    def _allocate_stack(self, spec: PagedCache, count: int, num_blocks: int) -> Tensor:
        block = spec.num_heads, self._limits.block_size, spec.head_dim
        shape = count * spec.num_parts, num_blocks, *block
        dtype = torch.float8_e4m3fn if spec.is_fp8(self._kv_cache_dtype) else self._dtype
        stack = torch.empty(shape, dtype=dtype, device=self._staging.device)
        stack[:, 0] = stack[:, -1] = 0
        return stack

    def _allocate_recurrent(self, spec: RecurrentCache, num_states: int) -> RecurrentBuffers:
        device = self._staging.device
        states = torch.empty(num_states, spec.state_size, device=device)
        states[0] = states[-1] = 0
        num_inputs = max(self._limits.max_num_batched_tokens, GRAPH_BUCKETS[-1])
        inputs = torch.empty(num_inputs, spec.input_size, dtype=self._dtype, device=device)
        return RecurrentBuffers(states, inputs)


def _move_on_host(stack: Tensor, sources: Tensor, destinations: Tensor) -> None:
    """Most nodes of a tree stay where they are. NumPy copies the others a whole head at a time."""
    pairs = zip(sources.tolist(), destinations.tolist(), strict=True)
    if moved := [(source, destination) for source, destination in pairs if source != destination]:
        blocks, offsets = np.divmod(np.array(moved).T, stack.shape[3])
        data = stack.view(torch.uint8).numpy()  # NumPy has no bfloat16
        data[:, blocks[1], :, offsets[1]] = data[:, blocks[0], :, offsets[0]]


def _move_on_device(stack: Tensor, sources: Tensor, destinations: Tensor) -> None:
    """The parts are indexed, not sliced: torch splits a launch whose slices span over 2 GiB."""
    num_parts, _, num_heads, size, head_dim = stack.shape
    source, destination = (np.s_[x // size, :, x % size] for x in (sources, destinations))
    part_bytes = len(sources) * num_heads * head_dim * stack.itemsize
    all_parts = torch.arange(num_parts, device=stack.device)[:, None]
    for parts in all_parts.split(max(1, _MOVE_BYTES // max(1, part_bytes))):
        stack[parts, *destination] = stack[parts, *source]
