"""CUDA graphs on a CPU: a capture records launches, and a replay repeats them on the same memory.

A launch is a torch op, a Triton kernel under the interpreter, an op of the C kernels, or a
collective. As on a GPU, a replay runs none of the Python between them, so it keeps the numbers and
the addresses that the capture saw, and it keeps no tensor from outside alive.
"""

import contextlib
from collections import Counter
from contextvars import ContextVar
from functools import partial

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from specray.worker import caches
from specray.worker.checks.differences import tensors_in
from specray.worker.checks.kernels import OPS
from specray.worker.staging import Staging
from specray_kernels.cpu import CpuOps
from specray_kernels.cpu.recorder import _ALLOCATIONS, _is_unrepeatable
from specray_kernels.recording import record_external

_aten = torch.ops.aten
_observer = ContextVar("observer", default=None)  # of this thread's launches


class CaptureError(RuntimeError):
    pass


def emulate_graphs(monkeypatch):
    """From now on, `Runner.allocate(..., use_graphs=True)` captures and replays on a CPU."""
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr("specray.worker.graphs.open_pool", lambda device: capture)
    monkeypatch.setattr(caches, "_move_on_host", caches._move_on_device)
    launchers = [(InterpretedFunction, ["run"], "kernel"), (CpuOps, OPS, "op")]
    launchers.append((Staging, ["write", "upload", "scatter", "download"], "copy"))
    for owner, names, kind in launchers:
        for name in names:
            monkeypatch.setattr(owner, name, _observed(kind, getattr(owner, name)))


def capture(launch):
    graph = _Graph()
    token = record_external.set(lambda call, tensors: graph.launch("kernel", call, tensors, {}))
    try:
        with _observing(graph):
            launch()
    finally:
        record_external.reset(token)
    graph.spoil_pool()
    return _observed("replay", graph.replay)


@contextlib.contextmanager
def count_launches():
    """Yields a Counter of `replays` and `eager` launches, up to the host's first read."""
    with _observing(_Tally()) as tally:
        yield tally.counts


def _observed(kind, function):
    def run(*arguments, **keywords):
        if not (observer := _observer.get()):
            return function(*arguments, **keywords)
        token = _observer.set(None)
        try:
            with _disable_current_modes():
                return observer.launch(kind, function, arguments, keywords)
        finally:
            _observer.reset(token)

    return run


@contextlib.contextmanager
def _observing(observer):
    token = _observer.set(observer)
    try:
        with torch.inference_mode(), observer:  # outside inference mode, `tolist` goes unseen
            yield observer
    finally:
        _observer.reset(token)


class _Observer(TorchDispatchMode):
    """Sees only the ops that are not made of others, and no views."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_unrepeatable(op, args):
            return self.use_host(op, args, kwargs)
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op.is_view or op is _aten._unsafe_view.default:
            return op(*args, **kwargs)
        return self.launch(
            "allocation" if op.overloadpacket in _ALLOCATIONS else "torch", op, args, kwargs
        )


class _Tally(_Observer):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self._has_read = False

    def use_host(self, op, args, kwargs):
        self._has_read |= op is not _aten.lift_fresh.default
        return op(*args, **kwargs)

    def launch(self, kind, function, arguments, keywords):
        if kind != "allocation" and not self._has_read:
            self.counts["replays" if kind == "replay" else "eager"] += 1
        return function(*arguments, **keywords)


class _Graph(_Observer):
    """Kernels and collectives do not run at capture. Other ops do, for the shapes that result."""

    def __init__(self):
        super().__init__()
        self._steps = []
        self._pool = {}  # the storages that the capture allocated, by address
        self._borrowed = {}  # weak references to all others, by address
        self._numbers = []  # tensors that stand for Python's numbers

    def use_host(self, op, args, kwargs):
        if op is not _aten.lift_fresh.default or args[0].dim():
            raise CaptureError(f"{op} needs the host")
        self._numbers.append(args[0])
        return args[0]

    def launch(self, kind, function, arguments, keywords):
        if kind == "allocation":
            return self._keep(function(*arguments, **keywords).zero_())
        is_put = kind == "torch" and function.overloadpacket is _aten.index_put_
        if kind == "copy" or (is_put and any(arguments[2] is x for x in self._numbers)):
            raise CaptureError(f"{function} copies between the host and the device")
        with _disable_current_modes():
            step = partial(function, *self._alias(arguments), **self._alias(keywords))
        result = None if kind == "kernel" else function(*arguments, **keywords)
        if result is None or (kind == "torch" and function._schema.is_mutable):
            self._steps.append(step)
        else:
            self._steps.append(partial(_call_into, tensors_in(self._keep(result)), step))
        return result

    def replay(self):
        if any(reference.expired() for reference in self._borrowed.values()):
            raise CaptureError("the graph uses memory that has been freed")
        with torch.inference_mode():
            for step in self._steps:
                step()
        self.spoil_pool()

    def spoil_pool(self):
        """As the next graph of the pool would. Floats become NaN, and integers -1."""
        for storage in self._pool.values():
            storage.fill_(255)

    def _keep(self, result):
        for tensor in tensors_in(result):
            self._pool[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return result

    def _alias(self, value):
        """The same addresses, through tensors that do not own them."""
        if type(value) in (list, tuple):
            return type(value)(map(self._alias, value))
        if type(value) is dict:
            return {name: self._alias(each) for name, each in value.items()}
        if not torch.is_tensor(value) or not value.numel():
            return value
        storage = value.untyped_storage()
        address = storage.data_ptr()
        if address not in self._pool:
            self._borrowed.setdefault(address, StorageWeakRef(storage))
        memory = torch._C._construct_storage_from_data_pointer(
            address, value.device, storage.nbytes()
        )
        return value.new_empty(0).set_(memory, value.storage_offset(), value.shape, value.stride())


def _call_into(outputs, step):
    for output, result in zip(outputs, tensors_in(step()), strict=True):
        output.copy_(result)
