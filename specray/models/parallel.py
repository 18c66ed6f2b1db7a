"""The ranks that share one model: who holds which part, and how they exchange results."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from specray.models.collectives import Collectives, GatherWay, SumWay, add_in_order
from specray.models.one_shot import OneShot, connect_one_shot

dist: Any = torch.distributed  # its stores and back ends have no public types
_TIMEOUT = timedelta(minutes=30)  # ranks wait here for the slowest one's download
_IN_STEP_TIMEOUT = timedelta(minutes=3)


def share(total: int, index: int, num_parts: int) -> range:
    """One of several consecutive parts that differ by one at most, the larger ones first."""
    size, extra = divmod(total, num_parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def open_store(host: str) -> Any:
    """The store in which ranks on several nodes meet.

    It gets a socket that is bound to `host`, because by default it listens on every interface.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach()
    )


def join_store(where: str | tuple[str, int]) -> Any:
    """Ranks on one node meet in a file: a TCPStore asks the DNS about even a loopback address."""
    store = dist.FileStore(where) if isinstance(where, str) else dist.TCPStore(*where)
    store.set_timeout(_TIMEOUT)
    return store


class Group:
    """A process group that is passed around, not global. `Group()` is a rank on its own."""

    def __init__(
        self, rank: int = 0, size: int = 1, backend: Any = None, store: Any = None
    ) -> None:
        self.rank = rank
        self.size = size
        self._backend = backend
        self._store = store
        self._num_exchanges = 0
        self._collectives = Collectives(backend, rank, size)
        self._one_shot: OneShot | None = None
        # Whether its collectives can run inside a CUDA graph.
        self.capturable = backend is None or self._collectives.is_nccl
        self._list_ways(in_rank_order=False)

    @classmethod
    def connect(cls, store: Any, rank: int, size: int, host: str, backend: str) -> "Group":
        """Returns when all ranks have joined. `host` is this rank's own address."""
        if backend == "nccl":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            return cls(rank, size, dist.ProcessGroupNCCL(store, rank, size, options), store)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = _TIMEOUT
        return cls(rank, size, dist.ProcessGroupGloo(store, rank, size, options), store)

    def prepare(self, device: torch.device, in_rank_order: bool) -> None:
        """Chooses the ways to sum. All ranks call this together, before any graph is captured."""
        if self.size > 1 and self._collectives.is_nccl and not self._one_shot:
            with self.in_step():
                self._one_shot = connect_one_shot(self._backend, self._store, device, self.exchange)
        self._list_ways(in_rank_order)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Waits for all ranks. Within it, the store soon gives up on one that stays behind."""
        self.exchange("")
        timeout = self._store.timeout
        self._store.set_timeout(_IN_STEP_TIMEOUT)
        try:
            yield
        finally:
            self._store.set_timeout(timeout)

    def share(self, total: int) -> range:
        return share(total, self.rank, self.size)

    def share_heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """This rank's query heads and KV heads.

        With more ranks than KV heads, several ranks keep a copy of one, and split its queries.
        """
        per_kv = num_heads // num_kv_heads
        if self.size <= num_kv_heads:
            kv_heads = self.share(num_kv_heads)
            return range(kv_heads.start * per_kv, kv_heads.stop * per_kv), kv_heads
        ranks_by_kv_head = [share(self.size, i, num_kv_heads) for i in range(num_kv_heads)]
        kv_head, ranks = next(item for item in enumerate(ranks_by_kv_head) if self.rank in item[1])
        part = share(per_kv, self.rank - ranks.start, len(ranks))
        first = kv_head * per_kv
        return range(first + part.start, first + part.stop), range(kv_head, kv_head + 1)

    def exchange(self, text: str) -> list[str]:
        """Every rank's text, in rank order. It goes through the store, not a collective."""
        if self.size == 1:
            return [text]
        self._num_exchanges += 1
        keys = [f"exchange/{self._num_exchanges}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], text)
        return [self._store.get(key).decode() for key in keys]

    def sum(self, x: Tensor) -> Tensor:
        """The same bits on every rank. It may overwrite `x`."""
        if self.size == 1:
            return x
        return next(way for way in self.sum_ways if not way.takes or way.takes(x)).run(x)

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, in rank order."""
        return self.gather_ways[0].run(x)

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        """[R, total] from each rank's `share(total)` of the columns."""
        if self.size == 1:
            return x
        widths = [len(share(total, rank, self.size)) for rank in range(self.size)]
        parts = self.gather(torch.nn.functional.pad(x, (0, widths[0] - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def best(self, scores: Tensor, ids: Tensor) -> Tensor:
        """For each row, the id of the rank with the highest score; the lowest rank wins a tie.

        All ranks decide from the same numbers, so they cannot disagree.
        """
        if self.size == 1:
            return ids
        both = torch.stack(self.gather(torch.stack([scores.view(torch.int32), ids])))
        winners = both[:, 0].view(torch.float32).argmax(dim=0, keepdim=True)
        return both[:, 1].gather(0, winners)[0]

    def _list_ways(self, in_rank_order: bool) -> None:
        """The fastest first. The check at start-up removes those that fail."""
        collectives = self._collectives
        self.gather_ways = [
            GatherWay("all-gather", collectives.all_gather),
            GatherWay("gather by all-reduce", collectives.gather_by_all_reduce),
        ]
        self.sum_ways = [self._one_shot.way] if self._one_shot else []
        if collectives.is_nccl and not in_rank_order:  # CPUs always add in rank order
            self.sum_ways.append(SumWay("all-reduce", collectives.all_reduce, in_rank_order=False))
        self.sum_ways.append(SumWay("gather and add", self._gather_and_add, in_rank_order=True))

    def _gather_and_add(self, x: Tensor) -> Tensor:
        return add_in_order(self.gather(x))
