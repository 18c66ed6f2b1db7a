"""How much memory and how many cores a worker may use."""

import gc
import os
import socket
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"GPU {torch.cuda.get_device_properties(device).uuid}"
    return f"host {socket.gethostname()}"


def free_bytes(device: torch.device, fraction: float) -> int:
    """What is left of a `fraction` of a GPU, or that fraction of the host's free memory."""
    if device.type == "cuda":
        gc.collect()  # the runners of the checks at start-up are cycles that hold tensors
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return free - int(total * (1 - fraction))
    free = psutil.virtual_memory().available
    if (limit := _cgroup("memory.max")) and limit[0] != "max":
        # Not memory.current, which counts the checkpoint's pages that the system can drop.
        stat = _cgroup("memory.stat")
        free = min(free, int(limit[0]) - int(stat[stat.index("anon") + 1]))
    return int(free * fraction)


def usable_cores() -> int:
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores = len(affinity) if affinity else os.cpu_count() or 1
    if (quota := _cgroup("cpu.max")) and quota[0] != "max":
        cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


def _cgroup(name: str) -> list[str]:
    """A container's limits, which the host's figures do not show."""
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
