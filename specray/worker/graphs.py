"""CUDA graphs for small steps, where launching each kernel would take longer than running it.

A graph is keyed by its number of tokens alone. Requests, lengths and block tables are data, which
it gathers from the request table, so it serves any mix of decoding, drafts and short prefills.

A pass's graph ends with its logits. What follows them has small graphs of its own, so that each way
to sample costs no further capture of the model.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from specray.worker.batch import Inputs, Segments, Shape
from specray.worker.capture import Launch, collector_paused, open_pool
from specray.worker.settings import GRAPH_BUCKETS, MAX_EPILOGUE_TOKENS

Forward = Callable[[Inputs], Tensor]  # gathers the batch, and returns its logits


@dataclass(frozen=True, eq=False)
class Epilogue:
    """Work on a pass's inputs and logits, padding included. It must read nothing on the host."""

    name: str
    run: Callable[[Inputs, Tensor], None]
    outputs: tuple[Tensor, ...] = ()  # what it writes, beside the request table and the caches


Part = Forward | Epilogue  # what one graph holds


class Buckets:
    """The static buffers of a model's pass, or of all stages of a head: inputs of each size, and
    the logits, which each pass overwrites."""

    def __init__(
        self,
        passes: Sequence[Forward],
        new_inputs: Callable[[Shape], Inputs],
        most_tokens: int,
        most_requests: int,
        num_columns: int,  # of the logits
    ) -> None:
        self.passes = passes
        self.epilogues: Sequence[Epilogue] = ()
        self._sizes = GRAPH_BUCKETS[: bisect.bisect_left(GRAPH_BUCKETS, most_tokens) + 1]
        self.inputs = [new_inputs(Shape(n, min(n, most_requests), n)) for n in self._sizes]
        device = self.inputs[0].batch.rows.device
        self.logits = torch.zeros(self._sizes[-1], num_columns, device=device)

    def find(self, num_tokens: int) -> Inputs | None:
        index = bisect.bisect_left(self._sizes, num_tokens)
        return self.inputs[index] if index < len(self.inputs) else None

    def list_parts(self, inputs: Inputs) -> list[Part]:
        is_small = inputs.shape.num_tokens <= MAX_EPILOGUE_TOKENS
        return [*self.passes, *(self.epilogues if is_small else ())]

    def run(self, part: Part, inputs: Inputs) -> None:
        """What the part's graph replays."""
        with torch.inference_mode():
            logits = self.logits[: inputs.shape.num_logits]
            if isinstance(part, Epilogue):
                part.run(inputs, logits)
            else:
                logits.copy_(part(inputs))


class Graphs:
    """Without CUDA, a replay runs its part on the same padded, static buffers."""

    def __init__(self, of_model: Buckets, of_head: Buckets | None) -> None:
        self.of_model, self.of_head = of_model, of_head
        self.replays: dict[tuple[Part, Inputs], Launch] = {}
        self._capture = open_pool(of_model.logits.device)

    def forward(
        self, forward: Forward, segments: Segments, needed: Shape
    ) -> tuple[Inputs, Tensor] | None:
        """The inputs and the logits, without padding. None if the pass is too large."""
        of_head = self.of_head
        buckets = of_head if of_head and forward in of_head.passes else self.of_model
        if not (inputs := buckets.find(needed.num_tokens)):
            return None
        inputs.load(segments)
        self.replays[forward, inputs]()
        return inputs, buckets.logits[: needed.num_logits]

    def warm_up(self) -> None:
        """Kernels cannot be compiled, nor ranks connected, during a capture. So this runs the
        parts that have no graph yet, collectives included, on inputs that are all padding."""
        for (_, inputs), launch in self._find_missing().items():
            inputs.clear()
            if self._capture:
                launch()

    def capture(self) -> None:
        """After `warm_up`. It runs no collective, so no rank waits for one on which it raises."""
        with collector_paused():
            for key, launch in self._find_missing().items():
                self.replays[key] = self._capture(launch) if self._capture else launch

    def _find_missing(self) -> dict[tuple[Part, Inputs], Launch]:
        """The largest come first, so that the others fit in the memory that they leave."""
        return {
            (part, inputs): partial(buckets.run, part, inputs)
            for buckets in filter(None, (self.of_model, self.of_head))
            for inputs in reversed(buckets.inputs)
            for part in buckets.list_parts(inputs)
            if (part, inputs) not in self.replays
        }
