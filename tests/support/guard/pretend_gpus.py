"""Lets a Ray worker that was given a GPU compute on the CPU, and records which GPU it would use.

As in CUDA, each thread has its own current device, which is an index into $CUDA_VISIBLE_DEVICES.
A worker's record is the file $GPU_RECORDS/PID, with one JSON object a line.
"""

import functools
import json
import os
import threading
from dataclasses import replace
from pathlib import Path

import torch

from specray.models.parallel import Group
from specray.serve import loopback
from specray.worker import loading
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.runner import Runner
from specray.worker.target import Target

_current = threading.local()
_load_runner, _connect = loading.load_runner, Group.connect


def install():
    """Runs first in each of Ray's worker processes."""
    loopback.install()
    torch.cuda.set_device = lambda index: setattr(_current, "index", index)
    loading.load_runner = _load_on_cpu
    Group.connect = staticmethod(_connect_over_gloo)
    for owner, name in [
        (Runner, "measure"),
        (Runner, "allocate"),
        (Target, "execute"),
        (DraftModel, "execute"),
    ]:
        setattr(owner, name, _recording(getattr(owner, name)))


def _load_on_cpu(settings, group, num_threads):
    _record("load", device=settings.device, rank=group.rank)
    return _load_runner(replace(settings, device="cpu"), group, 1)


def _connect_over_gloo(store, rank, size, host, backend):
    _record("connect", backend=backend)
    return _connect(store, rank, size, host, "gloo")


def _recording(method):
    @functools.wraps(method)
    def record_and_call(*arguments, **options):
        _record(method.__name__)
        return method(*arguments, **options)

    return record_and_call


def _record(call, **details):
    """The index is None in a thread that chose no device."""
    index, visible = getattr(_current, "index", None), os.environ.get("CUDA_VISIBLE_DEVICES")
    with Path(os.environ["GPU_RECORDS"], str(os.getpid())).open("a") as record:
        print(json.dumps({"call": call, "index": index, "visible": visible} | details), file=record)
