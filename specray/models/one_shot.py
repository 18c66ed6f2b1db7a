"""Small sums in one kernel, in which each rank reads the others' terms from their GPUs.

torch's kernel adds in rank order and rounds after each addition, just as `add_in_order` does.
"""

import itertools
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from specray.models.collectives import SumWay, c10d
from specray_kernels.recording import call_external

logger = logging.getLogger(__name__)

Exchange = Callable[[str], list[str]]  # as `Group.exchange`

# What a rank may read in all. With 8 ranks, a term then has the 256 KiB up to which torch itself
# prefers this kernel.
_MAX_READ_BYTES = 2 * 2**20
_VECTOR_BYTES = 16
_DTYPES = (torch.bfloat16, torch.float32)
_group_numbers = itertools.count()


class OneShot:
    def __init__(self, buffer: Tensor, name: str, process_group: Any) -> None:
        self._buffer = buffer  # in symmetric memory
        self._name = name
        self._process_group = process_group  # torch's registry holds only a weak reference

    @property
    def way(self) -> SumWay:
        return SumWay("one-shot sum", self._sum, in_rank_order=True, takes=self._takes)

    def _takes(self, x: Tensor) -> bool:
        fits = 0 < x.nbytes <= self._buffer.nbytes and x.nbytes % _VECTOR_BYTES == 0
        return fits and x.dtype in _DTYPES

    def _sum(self, x: Tensor) -> Tensor:
        total = x.new_empty(x.shape)
        call_external(self._sum_into, x, total)
        return total

    def _sum_into(self, x: Tensor, total: Tensor) -> None:
        """The kernel ends when all ranks have read, so the next sum may overwrite the buffer.

        `one_shot_all_reduce_copy` would save the copy's launch, but it signals the other ranks
        without waiting for all the threads that copy.
        """
        shared = self._buffer.view(x.dtype)[: x.numel()].view(x.shape).copy_(x)
        torch.ops.symm_mem.one_shot_all_reduce_out(shared, "sum", self._name, total)


def connect_one_shot(
    backend: Any, store: Any, device: torch.device, exchange: Exchange
) -> OneShot | None:
    """All ranks call this together, and all get None unless it works for each of them."""
    import torch.distributed._symmetric_memory as symmetric  # slow, and of no use on a CPU

    name, made = f"specray-{next(_group_numbers)}", []
    places = exchange(f"{socket.gethostname()} {_gpu_id(device)}")

    def allocate() -> None:
        _require_nvlink(places)
        num_values = _MAX_READ_BYTES // len(places) // 4
        made.append(symmetric.empty(num_values, dtype=torch.float32, device=device))
        made.append(register_group(name, backend, store, device))

    # A rendezvous waits for all ranks, so they first make sure that all will come.
    for stage in (allocate, lambda: symmetric.rendezvous(made[0], name)):  # type: ignore[arg-type]
        if obstacle := max(exchange(_attempt(stage))):
            logger.info("Small sums go through NCCL, not symmetric memory: %s", obstacle)
            return None
    return OneShot(made[0], name, made[1])


def register_group(name: str, backend: Any, store: Any, device: torch.device) -> Any:
    """Symmetric memory finds its ranks and their store by a registered ProcessGroup's name.

    torch 2.13 also reads an option from that group's default back end.
    """
    group = c10d.ProcessGroup(c10d.PrefixStore(name, store), backend.rank(), backend.size())
    kind = getattr(c10d.ProcessGroup.BackendType, backend.name().upper())
    group._set_default_backend(kind)
    group._register_backend(device, kind, backend)
    c10d._register_process_group(name, group)
    return group


def _require_nvlink(places: Sequence[str]) -> None:
    """Ranks signal by atomic operations on each other's memory, which PCIe does not promise."""
    host, count = socket.gethostname(), torch.cuda.device_count()
    visible = {f"{host} {_gpu_id(index)}": index for index in range(count)}
    if len(set(places)) < len(places) or not visible.keys() >= set(places):
        raise RuntimeError("the ranks are not on different GPUs of one node")
    links = c10d._detect_dma_connectivity(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix
    for first, second in itertools.permutations([visible[place] for place in places], 2):
        if not (links[first][second] and torch.cuda.can_device_access_peer(first, second)):
            raise RuntimeError(f"no NVLink joins GPUs {first} and {second}")


def _gpu_id(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _attempt(stage: Callable[[], object]) -> str:
    """What went wrong, if anything. The interface is private to torch, so any error may come."""
    try:
        stage()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""
