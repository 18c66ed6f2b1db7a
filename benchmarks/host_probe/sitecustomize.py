"""On a server's PYTHONPATH, this pads each model's pass and logs it, for benchmarks/host.py.

A pass lasts from the embedding of its tokens to its logits. It touches only names that every
release has, so that it can measure another checkout too.
"""

import importlib.abc
import os
import select
import sys
import time
from multiprocessing.connection import Connection

TARGET_S, DRAFTER_S = 0.005, 0.001


def install():
    from specray.models.decoder import Decoder
    from specray_kernels.cpu import CpuOps

    log = os.open(os.environ["HOST_PROBE_LOG"], os.O_WRONLY | os.O_APPEND)
    embed, logits, receive = Decoder.embed, CpuOps.logits, Connection.recv_bytes
    state = {"role": None, "start": 0.0, "waited": 0, "last": None, "end": 0.0}

    def begin(role):
        if not state["role"]:
            state["start"], state["role"] = time.perf_counter(), role
            if last := state["last"]:  # written during this pass, so that it is no host time
                os.write(log, f"{last[0]} {last[1]} {state['end']} {last[2]}\n".encode())

    def timed_embed(model, *arguments):
        begin("target" if model.spec.name.endswith("target") else "drafter")
        return embed(model, *arguments)

    def padded_logits(ops, *arguments):
        result, role, start = logits(ops, *arguments), state["role"], state["start"]
        padded_s = TARGET_S if role == "target" else DRAFTER_S
        state.update(role=None, waited=0, last=(role, start, state["waited"]))
        time.sleep(max(0.0, start + padded_s - time.perf_counter()))
        state["end"] = time.perf_counter()
        return result

    def noting_receive(connection, *arguments):
        state["waited"] |= not select.select([connection], [], [], 0)[0]
        return receive(connection, *arguments)

    def timed(method):
        return lambda *arguments: begin("drafter") or method(*arguments)

    Decoder.embed, CpuOps.logits, Connection.recv_bytes = timed_embed, padded_logits, noting_receive
    CpuOps.record = lambda _, run: (run(), None)  # a replay would bypass the probe
    head = sys.modules["specray.worker.runner"].Head
    for kind in (head, *head.__subclasses__()):
        for name in {"predict", "draft"} & set(vars(kind)):
            setattr(kind, name, timed(getattr(kind, name)))


class AfterLoading(importlib.abc.MetaPathFinder):
    """Only workers import the runner, and other processes must not pay for importing torch."""

    def find_spec(self, name, path, target=None):
        if name == "specray.worker.loading":
            sys.meta_path.remove(self)
            importlib.import_module("specray.worker.runner")
            install()


sys.meta_path.insert(0, AfterLoading())
