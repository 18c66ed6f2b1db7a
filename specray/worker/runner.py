"""A model with its KV cache: segments in, logits out. Target and drafter each have one."""

from array import array
from functools import partial

import numpy as np
import torch
from torch import Tensor

from specray.engine.sizing import Room
from specray.models.decoder import Decoder
from specray.models.heads.head import Head
from specray.worker import resources
from specray.worker.batch import Batch, Segment, Shape, flatten
from specray.worker.graphs import Forward, Graphs
from specray.worker.settings import GRAPH_BUCKETS, WorkerSettings
from specray.worker.staging import Staging
from specray_kernels import Ragged

# Sampling holds a few float32 copies of a step's logits at once.
_LOGIT_COPIES = 3


class Runner:
    def __init__(self, model: Decoder, settings: WorkerSettings, head: Head | None = None) -> None:
        self.model = model
        self.settings = settings
        self.staging = Staging(model.ops.device)
        self.num_blocks = 0
        self._new_cache = (head or model).new_cache
        self._cache: list[Tensor] = []  # by layer
        self._forward: Forward = head.follow if head else model.forward
        self._stages: list[Forward] = []
        if head:
            self._stages = [partial(head.draft, stage) for stage in range(head.num_stages)]
        self._graphs: dict[Forward, Graphs] = {}

    def measure(self) -> Room:
        """Call this once all workers that share the device have loaded."""
        device = self.model.ops.device
        peak_bytes = self._profile_peak() if device.type == "cuda" else 0
        free_bytes = resources.free_bytes(device, self.settings.memory_fraction)
        one, two = (sum(part.nbytes for part in self._new_cache(size, 1)) for size in (1, 2))
        return Room(resources.device_name(device), free_bytes, peak_bytes, two - one)

    def allocate(self, num_blocks: int, use_graphs: bool | None = None) -> None:
        """All ranks must call this together: capturing a graph runs their collectives."""
        model, settings = self.model, self.settings
        self.num_blocks = num_blocks
        self._cache = self._new_cache(num_blocks, settings.block_size)
        if use_graphs is None:
            use_graphs = model.ops.capturable and model.group.capturable
        self._graphs = {}
        if use_graphs:
            capture = partial(Graphs, self._cache, settings, self.staging)
            width = len(model.group.share(model.spec.vocab_size))
            self._graphs[self._forward] = capture(
                self._forward, settings.max_num_batched_tokens, width
            )
            for stage in self._stages:
                self._graphs[stage] = capture(stage, settings.max_num_seqs, model.spec.vocab_size)

    def forward(self, segments: list[Segment], token_ids: Tensor | None = None) -> Tensor:
        """This rank's columns of the wanted logits, good until the next call.

        `token_ids`, on the device, replaces the segments' own.
        """
        return self._run(self._forward, segments, token_ids)

    def draft(self, step: int, segments: list[Segment], token_ids: Tensor | None = None) -> Tensor:
        """All logits for that token of a draft: from the head, or else from a model on one rank."""
        stages = self._stages or [self._forward]
        return self._run(stages[min(step, len(stages) - 1)], segments, token_ids)

    def hidden_states(self, segment: Segment) -> Tensor:
        """What the LM head would be given, for each token."""

        def run(token_ids: Tensor, _: Tensor, ragged: Ragged, cache: list[Tensor]) -> Tensor:
            return self.model.states(token_ids, ragged, cache).normed

        return self._run(run, [segment], None)

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair is a source and a destination."""
        if pairs:
            sources, destinations = self.staging.upload(np.array(pairs).T.copy())
            for layer in self._cache:
                layer[:, destinations] = layer[:, sources]

    def synchronize(self) -> None:
        if self.model.ops.device.type == "cuda":
            torch.cuda.synchronize()

    def _run(self, forward: Forward, segments: list[Segment], token_ids: Tensor | None) -> Tensor:
        shape, graphs = Shape.of(segments), self._graphs.get(forward)
        if graphs and shape.num_tokens <= graphs.max_tokens:
            return graphs.forward(segments, shape, token_ids)
        buffer = self.staging.upload(flatten(segments, self.settings.block_size, shape))
        batch = Batch.view(buffer, shape)
        if token_ids is not None:
            batch.token_ids.copy_(token_ids)
        return forward(*batch, self._cache)

    def _profile_peak(self) -> int:
        """Run the largest step on a cache of one block, which all its tokens overwrite."""
        num_tokens = self.settings.max_num_batched_tokens
        self._cache = self._new_cache(1, self.settings.block_size)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.forward([Segment([0], 0, array("i", [0]), 1)] * num_tokens)
        self.synchronize()
        self._cache = []
        forward = torch.cuda.max_memory_allocated() - before
        sampling = _LOGIT_COPIES * num_tokens * self.settings.model.vocab_size * 4
        # Graphs keep memory of their own: their activations, and their logits once more.
        graphs = 2 * forward * min(GRAPH_BUCKETS[-1], num_tokens) // num_tokens
        stage = 2 * self.settings.max_num_seqs * self.settings.model.vocab_size * 4
        return max(forward, sampling) + graphs + len(self._stages) * stage
