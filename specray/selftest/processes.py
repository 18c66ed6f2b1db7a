"""Runs a function in one process for each device, without Ray."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from specray.errors import SpecrayError
from specray.models.parallel import Group, join_store

T = TypeVar("T")
Work = Callable[[Group, Callable[[T], None]], None]  # it must be picklable, and sends its results

multiprocessing: Any = torch.multiprocessing  # it has no types
_POLL_S = 0.1


class ProcessFailedError(SpecrayError):
    pass


def run_on_devices(work: Work[T], device: str, size: int) -> Iterator[T]:
    """Yields what the processes send, as it comes. If one of them fails, the others are ended."""
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = work, device, size, str(Path(folder) / "store"), queue
        context = multiprocessing.spawn(_run_rank, arguments, size, join=False)
        failure, has_ended = None, False
        try:
            while not has_ended:
                try:
                    has_ended = context.join(_POLL_S)
                except (
                    multiprocessing.ProcessRaisedException,
                    multiprocessing.ProcessExitedException,
                ) as error:
                    failure, has_ended = error, True
                while not queue.empty():
                    yield queue.get()
        finally:
            for process in context.processes:
                process.kill()
    if failure:
        raise ProcessFailedError(str(failure).strip())


def _run_rank(rank: int, work: Work[T], device: str, size: int, store: str, queue: Any) -> None:
    group = Group()
    if device == "cuda":
        torch.cuda.set_device(rank)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # all ranks are on this machine
    if size > 1:
        backend = "nccl" if device == "cuda" else "gloo"
        group = Group.connect(join_store(store), rank, size, "127.0.0.1", backend)
    work(group, queue.put)
    group.exchange("done")  # a rank that left early would break the others' last collective
    os._exit(0)  # NCCL's destructor waits for as long as a graph holds one of its collectives
