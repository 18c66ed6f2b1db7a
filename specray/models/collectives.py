"""The ways to sum and to gather over ranks. Each gives all ranks the same bits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specray_kernels.recording import call_external

c10d: Any = torch._C._distributed_c10d  # its back ends and options have no public types


class SumWay(NamedTuple):
    name: str
    run: Callable[[Tensor], Tensor]  # may overwrite its argument
    # Whether it adds rank by rank and rounds each time, so that a row's sum ignores the batch.
    in_rank_order: bool
    takes: Callable[[Tensor], bool] | None = None  # if it cannot sum every tensor


class GatherWay(NamedTuple):
    name: str
    run: Callable[[Tensor], list[Tensor]]


def add_in_order(parts: Sequence[Tensor]) -> Tensor:
    """Overwrites the first part."""
    total, *others = parts
    for other in others:
        total += other
    return total


class Collectives:
    """A back end's own all-reduce and all-gather, and a gather made of the former."""

    def __init__(self, backend: Any, rank: int, size: int) -> None:
        self._backend = backend
        self.is_nccl = backend is not None and backend.name() == "nccl"
        self._rank = rank
        self._size = size

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place. The order of its additions depends on the size, and on a row's place."""
        call_external(self._reduce_in_place, x)
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        if self.is_nccl:  # into a list of tensors, it would make one more copy for each rank
            stacked = x.new_empty((self._size, *x.shape))
            call_external(self._gather_stacked, x.contiguous(), stacked)
            return list(stacked.unbind())
        return self._gather_parts(self._gather_into, x)

    def gather_by_all_reduce(self, x: Tensor) -> list[Tensor]:
        return self._gather_parts(self._reduce_into, x)

    def _gather_parts(self, fill: Callable[..., None], x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self._size)]
        call_external(fill, x, *parts)
        return parts

    def _reduce_in_place(self, x: Tensor) -> None:
        _run_in_stream(partial(self._backend.allreduce, [x]), c10d.AllreduceOptions())

    def _gather_stacked(self, x: Tensor, stacked: Tensor) -> None:
        gather = partial(self._backend._allgather_base, stacked.view(-1), x.view(-1))
        _run_in_stream(gather, c10d.AllgatherOptions())

    def _gather_into(self, x: Tensor, *parts: Tensor) -> None:
        self._backend.allgather([list(parts)], [x]).wait()

    def _reduce_into(self, x: Tensor, *parts: Tensor) -> None:
        """Each byte is added to the other ranks' zeros, which is exact for any dtype."""
        stacked = x.new_zeros((self._size, *x.shape))
        stacked[self._rank] = x
        self._reduce_in_place(stacked.view(-1).view(torch.uint8))
        for part, received in zip(parts, stacked, strict=True):
            part.copy_(received)


def _run_in_stream(collective: Callable[[Any], Any], options: Any) -> None:
    """By default NCCL runs on a stream of its own, which a graph must fork and join each time.

    Without `asyncOp` it runs on the current stream, and returns no work. Gloo always returns one.
    """
    options.asyncOp = False
    if (work := collective(options)) is not None:
        work.wait()
