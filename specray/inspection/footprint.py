"""What a worker takes of a GPU, by arithmetic on its settings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from specray.models.specs.heads import DFlashSpec, TappingSpec
from specray.models.specs.mlps import MoeSpec
from specray.models.specs.model import LayerSpec
from specray.protocol.caches import FULL_CONTEXT, RECURRENT, PagedCache, RecurrentCache
from specray.worker.reserve import (
    LOGIT_BYTES,
    Peaks,
    count_graph_rows,
    count_reserve,
    count_step_rows,
)
from specray.worker.settings import WorkerSettings

# Allowances for what lies outside tensors: CUDA's context, kernels and graphs, and NCCL's buffers.
_CUDA_BYTES, _NCCL_BYTES = 500 * 10**6, 500 * 10**6
_STATE_VALUE_BYTES = _TABLE_CELL_BYTES = 4
_HIDDEN_COPIES = 6  # that a pass holds at once: embeddings, residual, and a part's ends


@dataclass(frozen=True)
class Footprint:
    """Of the fullest rank of a model. Its methods return bytes."""

    settings: WorkerSettings
    float_bytes: int
    num_ranks: int = 1

    def count_weights(self) -> int:
        return self.settings.count_weight_bytes(self.float_bytes) // self.num_ranks

    def count_overhead(self) -> int:
        """What else it holds once it is loaded. The request table is a part of that."""
        settings, head = self.settings, self.settings.head
        row_cells = settings.max_model_len + settings.model.vocab_size
        total = _CUDA_BYTES + settings.max_num_seqs * row_cells * _TABLE_CELL_BYTES
        if isinstance(head, DFlashSpec):
            total += self._count_block_logits(head)
        return total + (_NCCL_BYTES if self.num_ranks > 1 else 0)

    def count_caches(self, layers: Sequence[LayerSpec]) -> Counter[int]:
        """By group: for each token, or in the recurrent group for each request."""
        totals, kv_dtype = Counter[int](), self.settings.kv_cache_dtype
        for cache in (layer.mixer.cache_spec(self.num_ranks) for layer in layers):
            if isinstance(cache, PagedCache):
                totals[cache.group] += cache.count_token_bytes(self.float_bytes, kv_dtype)
            elif cache:
                totals[cache.group] += cache.state_size * _STATE_VALUE_BYTES
        return totals

    def count_blocks(self) -> dict[int, int]:
        """As `MemoryReport.block_bytes`, but that a head's features are taken to have no window."""
        settings, head = self.settings, self.settings.head
        sizes = self.count_caches(self._layers)
        if head:
            sizes += Counter({FULL_CONTEXT: head.num_kept_features * self.float_bytes})
        return {
            group: size if group == RECURRENT else size * settings.block_size
            for group, size in sizes.items()
        }

    def count_peak(self) -> int:
        """As `MemoryReport.peak_bytes`."""
        settings = self.settings
        num_tokens = settings.max_num_batched_tokens
        num_graphed = count_graph_rows(num_tokens)
        caches = (layer.mixer.cache_spec(self.num_ranks) for layer in self._layers)
        num_inputs = sum(cache.input_size for cache in caches if isinstance(cache, RecurrentCache))
        largest = self._count_pass(num_tokens, count_step_rows(settings))
        peaks = Peaks(largest, self._count_pass(num_graphed, num_graphed), self._count_head(), 0)
        has_graphs = settings.model.is_native and not settings.enforce_eager
        reserve = count_reserve(settings, self.num_ranks, peaks, has_graphs)
        return reserve + num_tokens * num_inputs * self.float_bytes

    @property
    def _layers(self) -> list[LayerSpec]:
        head = self.settings.head
        return [*self.settings.model.layers, *(head.layers if head else ())]

    def _count_pass(self, num_tokens: int, num_rows: int) -> int:
        model, head = self.settings.model, self.settings.head
        num_taps = len(head.taps) if isinstance(head, TappingSpec) else 0
        width = max(map(self._count_activations, self._layers))
        width += (_HIDDEN_COPIES + 2 * num_taps) * model.hidden_size
        logits = num_rows * model.vocab_size * LOGIT_BYTES // self.num_ranks
        return num_tokens * width * self.float_bytes + logits

    def _count_activations(self, layer: LayerSpec) -> int:
        """The values that a token has in the layer's wider part: about one for each of the rows
        of the part's matrices, and for attention a query and a result as wide as the cache."""
        model, mlp, cache = self.settings.model, layer.mlp, layer.mixer.cache_spec(1)
        size, num_ranks = model.hidden_size, self.num_ranks
        in_mixer = layer.mixer.count_parameters(size) // size
        if isinstance(cache, PagedCache):
            in_mixer += 2 * model.num_heads * cache.head_dim
        in_mlp = mlp.count_parameters(size) // size // num_ranks
        if isinstance(mlp, MoeSpec):
            in_mlp = mlp.top_k * (in_mlp // mlp.num_experts + size)
        return max(in_mixer // num_ranks, in_mlp)

    def _count_head(self) -> int:
        """Its pass gives each request a row of logits, and may gather or spread them in a copy."""
        settings, head = self.settings, self.settings.head
        logits = 2 * settings.max_num_seqs * settings.model.vocab_size * LOGIT_BYTES if head else 0
        return max(logits, self._count_block_logits(head) if isinstance(head, DFlashSpec) else 0)

    def _count_block_logits(self, head: DFlashSpec) -> int:
        num_values = self.settings.max_num_seqs * head.max_depth * head.draft_vocab_size
        return num_values * self.float_bytes // self.num_ranks
