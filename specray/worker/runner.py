"""A model with its KV cache: segments in, logits out. Target and drafter each have one."""

from array import array
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specray.engine.sizing import Room
from specray.errors import ConfigError
from specray.models.checkpoint import Checkpoint, Weights
from specray.models.decoder import Decoder
from specray.models.parallel import Group
from specray.worker import resources
from specray.worker.batch import Batch, Segment, Shape, flatten
from specray.worker.graphs import Graphs
from specray.worker.settings import GRAPH_BUCKETS, WorkerSettings
from specray.worker.staging import Staging
from specray_kernels import select_ops

# Sampling holds a few float32 copies of a step's logits at once.
_LOGIT_COPIES = 3


class Runner:
    def __init__(self, model: Decoder, settings: WorkerSettings) -> None:
        self.model = model
        self.settings = settings
        self.staging = Staging(model.ops.device)
        self.num_blocks = 0
        self._cache: list[Tensor] = []  # by layer
        self._graphs: Graphs | None = None

    @classmethod
    def load(
        cls, settings: WorkerSettings, folder: Path, group: Group, num_threads: int
    ) -> "Runner":
        device = torch.device(settings.device)
        weights = Checkpoint(folder, settings.dtype)
        _check_fit(weights, settings, group.size)
        ops = select_ops(device, weights.dtype, num_threads)
        return cls(Decoder(settings.model, weights, ops, group, settings.max_model_len), settings)

    def measure(self) -> Room:
        """Call this once all workers that share the device have loaded."""
        device = self.model.ops.device
        peak_bytes = self._profile_peak() if device.type == "cuda" else 0
        free_bytes = resources.free_bytes(device, self.settings.memory_fraction)
        per_token = sum(layer.nbytes for layer in self.model.new_cache(1, 1))
        return Room(resources.device_name(device), free_bytes, peak_bytes, per_token)

    def allocate(self, num_blocks: int, use_graphs: bool | None = None) -> None:
        """All ranks must call this together: capturing a graph runs their collectives."""
        model = self.model
        self.num_blocks = num_blocks
        self._cache = model.new_cache(num_blocks, self.settings.block_size)
        if use_graphs is None:
            use_graphs = model.ops.capturable and model.group.capturable
        self._graphs = (
            Graphs(model, self._cache, self.settings, self.staging) if use_graphs else None
        )

    def forward(self, segments: list[Segment], token_ids: Tensor | None = None) -> Tensor:
        """This rank's columns of the wanted logits, good until the next call.

        `token_ids`, on the device, replaces the segments' own.
        """
        shape = Shape.of(segments)
        if self._graphs and shape.num_tokens <= self._graphs.max_tokens:
            return self._graphs.forward(segments, shape, token_ids)
        buffer = self.staging.upload(flatten(segments, self.settings.block_size, shape))
        batch = Batch.view(buffer, shape)
        if token_ids is not None:
            batch.token_ids.copy_(token_ids)
        return self.model.forward(*batch, self._cache)

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair is a source and a destination."""
        if pairs:
            sources, destinations = self.staging.upload(np.array(pairs).T.copy())
            for layer in self._cache:
                layer[:, destinations] = layer[:, sources]

    def synchronize(self) -> None:
        if self.model.ops.device.type == "cuda":
            torch.cuda.synchronize()

    def _profile_peak(self) -> int:
        """Run the largest step on a cache of one block, which all its tokens overwrite."""
        num_tokens = self.settings.max_num_batched_tokens
        self._cache = self.model.new_cache(1, self.settings.block_size)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.forward([Segment([0], 0, array("i", [0]), 1)] * num_tokens)
        self.synchronize()
        self._cache = []
        forward = torch.cuda.max_memory_allocated() - before
        sampling = _LOGIT_COPIES * num_tokens * self.settings.model.vocab_size * 4
        # Graphs keep memory of their own: their activations, and their logits once more.
        graphs = 2 * forward * min(GRAPH_BUCKETS[-1], num_tokens) // num_tokens
        return max(forward, sampling) + graphs


def _check_fit(weights: Weights, settings: WorkerSettings, num_ranks: int) -> None:
    device = torch.device(settings.device)
    on_gpu = device.type == "cuda"
    needed = settings.model.num_parameters * weights.dtype.itemsize // num_ranks
    missing = needed - resources.free_bytes(device, settings.memory_fraction if on_gpu else 1)
    if missing > 0:
        advice = "raise --tensor-parallel-size or --gpu-memory-utilization"
        raise ConfigError(
            f"the weights of {settings.model.name} need {needed / 2**30:.1f} GiB on "
            f"{resources.device_name(device)}, and {missing / 2**30:.1f} GiB are missing: "
            f"{advice if on_gpu else 'free some memory, or choose a smaller model'}"
        )
