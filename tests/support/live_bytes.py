"""Counts the bytes that a GPU would hold, while steps run on tensors without data."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from specray.worker.graphs import Buckets, Epilogue

_GRANULE = 512  # to which torch rounds an allocation on a GPU


class LiveBytes(TorchDispatchMode):
    """It sees the results of ops. What an op allocates and frees within itself is not counted."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._storages = set()
        self._pools = {}  # their sizes

    def reset_peak(self):
        self.peak = self.now

    @property
    def pooled(self):
        return sum(self._pools.values())

    @contextlib.contextmanager
    def in_pool(self, pool):
        """What a graph allocates is kept for its pool, apart from all else. It also counts towards
        the peak, since start-up runs the same work eagerly, to compare the two."""
        before, peak = self.now, self.peak
        self.reset_peak()
        yield
        self._pools[pool] = max(self._pools.get(pool, 0), self.peak - before)
        self.peak = max(peak, self.peak)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._add(tensor.untyped_storage())
        return result

    def _add(self, storage):
        if (key := storage._cdata) not in self._storages:
            size = storage.nbytes() + -storage.nbytes() % _GRANULE
            self._storages.add(key)
            self.now += size
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._remove, key, size)

    def _remove(self, key, size):
        self._storages.remove(key)
        self.now -= size


def _skip(*arguments, **keywords):
    """A mock would keep its arguments alive."""


def _read(tensor):
    """A vector is all ones. A matrix's columns count from 1, as a row's best tokens must differ."""
    if not tensor.is_meta:
        return tensor
    ones = torch.ones(tensor.shape, dtype=tensor.dtype)
    return ones.cumsum(-1, dtype=tensor.dtype) if tensor.dim() > 1 else ones


@contextlib.contextmanager
def counting_bytes():
    """Kernels are not launched, reads are made up, and `torch.cuda` reports the count."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    live, run_graph = LiveBytes(), Buckets.run

    def run_in_pool(buckets, part, inputs):
        """All share one pool, but a kind of graph may find no block in it that is large enough."""
        with live.in_pool("epilogues" if isinstance(part, Epilogue) else id(buckets)):
            run_graph(buckets, part, inputs)

    with (
        mock.patch.object(Buckets, "run", run_in_pool),
        mock.patch.object(JITFunction, "run", _skip),
        mock.patch.object(InterpretedFunction, "run", _skip),
        mock.patch.object(torch.Tensor, "cpu", _read),
        mock.patch.object(torch.Tensor, "tolist", lambda tensor: _read(tensor).numpy().tolist()),
        mock.patch.multiple(
            torch.cuda,
            memory_allocated=lambda: live.now,
            max_memory_allocated=lambda: live.peak,
            reset_peak_memory_stats=live.reset_peak,
        ),
        live,
    ):
        yield live
