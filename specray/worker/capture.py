"""Turns a function's launches into a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

Launch = Callable[[], None]
Capture = Callable[[Launch], Launch]  # records the launches without running them; returns a replay


def open_pool(device: torch.device) -> Capture | None:
    """If the device has graphs. Those of one pool share their memory, so each must copy its
    results out of it."""
    return partial(_capture, torch.cuda.graph_pool_handle()) if device.type == "cuda" else None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector could free an old graph or pinned memory, which ruins a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture(pool: Any, launch: Launch) -> Launch:
    graph = torch.cuda.CUDAGraph()
    try:
        with (
            # If the end of a capture raises, torch leaves its side stream as the current one.
            torch.cuda.stream(torch.cuda.current_stream()),
            # NCCL's watchdog makes CUDA calls from its own thread, which the default mode forbids.
            torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"),
        ):
            launch()
    except Exception:
        # The allocator may then still count the capture as under way, and would free no memory.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        raise
    return graph.replay
