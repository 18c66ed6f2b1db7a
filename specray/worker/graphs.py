"""CUDA graphs for small steps, where launching each kernel would take longer than running it.

A graph is keyed by its number of tokens alone. Requests, lengths and block tables are data, which
it gathers from the request table, so it serves any mix of decoding, drafts and short prefills.
"""

import bisect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from specray.worker.batch import Inputs, Segments, Shape
from specray.worker.capture import Capture, Launch, collector_paused, open_pool
from specray.worker.settings import GRAPH_BUCKETS

Forward = Callable[[Inputs], Tensor]  # gathers the batch, and returns its logits


class Graphs:
    """Without CUDA, a replay runs the model on the same padded, static buffers."""

    def __init__(
        self,
        forward: Forward,
        new_inputs: Callable[[Shape], Inputs],
        most_tokens: int,
        most_requests: int,
        num_columns: int,  # of its logits
    ) -> None:
        self._forward = forward
        self._sizes = GRAPH_BUCKETS[: bisect.bisect_left(GRAPH_BUCKETS, most_tokens) + 1]
        self.max_tokens = self._sizes[-1]
        self._inputs = [new_inputs(Shape(n, min(n, most_requests), n)) for n in self._sizes]
        device = self._inputs[0].batch.rows.device
        self._logits = torch.empty(self.max_tokens, num_columns, device=device)
        # The largest comes first, so that the others fit in the memory that it leaves.
        pool = open_pool(device)
        self._replays = [self._capture(inputs, pool) for inputs in reversed(self._inputs)][::-1]

    def forward(self, segments: Segments, needed: Shape) -> tuple[Inputs, Tensor]:
        """The logits are overwritten by the next call."""
        index = bisect.bisect_left(self._sizes, needed.num_tokens)
        self._inputs[index].load(segments)
        self._replays[index]()
        return self._inputs[index], self._logits[: needed.num_logits]

    def _run(self, inputs: Inputs) -> None:
        logits = self._forward(inputs)
        self._logits[: len(logits)] = logits

    def _capture(self, inputs: Inputs, pool: Capture | None) -> Launch:
        """New inputs are all padding, so the caches are left alone."""
        run = partial(self._run, inputs)
        if pool is None:
            return run
        run()  # compiling kernels and connecting ranks cannot happen during a capture
        with collector_paused():
            return pool(run)
