"""CUDA graphs for small steps, where launching each kernel would take longer than running it.

A graph is keyed by its number of tokens alone. Requests, lengths and block tables are data in one
static buffer, so it serves any mix of decoding, drafts and short prefills.
"""

import bisect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from specray.worker.batch import Batch, Segment, Shape, flatten
from specray.worker.settings import GRAPH_BUCKETS, WorkerSettings
from specray.worker.staging import Staging
from specray_kernels import Ragged

Forward = Callable[[Tensor, Tensor, Ragged, list[Tensor]], Tensor]  # as Decoder.forward


class Graphs:
    """Without CUDA, a replay runs the model on the same padded, static buffers."""

    def __init__(
        self,
        cache: list[Tensor],
        settings: WorkerSettings,
        staging: Staging,
        forward: Forward,
        most_tokens: int,
        num_columns: int,  # of its logits
    ) -> None:
        self._forward = forward
        self._cache = cache
        self._staging = staging
        self._block_size = settings.block_size
        buckets = GRAPH_BUCKETS[: bisect.bisect_left(GRAPH_BUCKETS, most_tokens) + 1]
        self._shapes = [Shape(size, min(size, settings.max_num_seqs), size) for size in buckets]
        self.max_tokens = buckets[-1]

        device, largest = cache[0].device, self._shapes[-1]
        num_block_ids = largest.num_requests * -(-settings.max_model_len // settings.block_size)
        self._inputs = torch.zeros(
            sum(largest.sizes) + num_block_ids, dtype=torch.int32, device=device
        )
        self._logits = torch.empty(self.max_tokens, num_columns, device=device)
        # The largest comes first, so that the others fit in the memory that it leaves.
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._replays = {shape: self._capture(shape, pool) for shape in reversed(self._shapes)}

    def forward(self, segments: list[Segment], needed: Shape, token_ids: Tensor | None) -> Tensor:
        """The logits are overwritten by the next call."""
        shape = next(shape for shape in self._shapes if shape.num_tokens >= needed.num_tokens)
        self._load(segments, shape)
        if token_ids is not None:
            self._inputs[: needed.num_tokens] = token_ids
        self._replays[shape]()
        return self._logits[: needed.num_logits]

    def _load(self, segments: list[Segment], shape: Shape) -> None:
        flat = flatten(segments, self._block_size, shape)
        self._staging.upload(flat, out=self._inputs[: len(flat)])

    def _run(self, batch: Batch) -> None:
        self._logits[: len(batch.logit_rows)] = self._forward(*batch, self._cache)

    def _capture(self, shape: Shape, pool: object) -> Callable[[], None]:
        run = partial(self._run, Batch.view(self._inputs, shape))
        if pool is None:
            return run
        self._load([], shape)  # all padding, so the cache is left alone
        run()  # compiling kernels and connecting ranks cannot happen during a capture
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog makes CUDA calls from its own thread, which the default mode forbids.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            run()
        return graph.replay
