"""The CPU's counterpart of CUDA graphs: small passes run again without the model's Python.

Unlike a graph, a recording has the exact shape of its pass, since on a CPU padding takes time.
"""

from collections.abc import Collection
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from specray.protocol.drafts import MAX_NODES
from specray.worker.batch import Inputs
from specray.worker.graphs import Forward
from specray_kernels import Ops
from specray_kernels.recording import Replay

_MAX_TOKENS = MAX_NODES + 1  # in a larger pass, Python's share of the time is negligible


class Replays:
    """A shape's first pass is eager and its second is recorded, so one that never recurs costs
    nothing, and the third run of start-up profiling times a replay."""

    def __init__(self, ops: Ops, passes: Collection[Forward]) -> None:
        self.enabled = bool(passes)
        self._ops = ops
        self._passes = passes
        # Recordings go when the runner drops their inputs. None stands for a pass that ran once.
        self._replays = WeakKeyDictionary[Inputs, dict[Forward, Replay | None]]()

    def run(self, forward: Forward, inputs: Inputs) -> Tensor:
        """`forward(inputs)`. The next call may overwrite the result."""
        if not (self.enabled and forward in self._passes and torch.is_inference_mode_enabled()):
            return forward(inputs)
        replays = self._replays.setdefault(inputs, {})
        if replay := replays.get(forward):
            return replay()
        if forward not in replays or len(inputs.batch.token_ids) > _MAX_TOKENS:
            replays[forward] = None
            return forward(inputs)
        logits, replays[forward] = self._ops.record(partial(forward, inputs))
        # One pass that cannot be replayed ends all replays: it may have kept tensors that they
        # would overwrite, and another pass may read those.
        self.enabled = replays[forward] is not None
        return logits
