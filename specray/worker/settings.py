from dataclasses import dataclass

from specray.models.specs.heads import HeadSpec
from specray.models.specs.model import ModelSpec
from specray.models.specs.sizes import WeightSizes
from specray.protocol.caches import Limits

GRAPH_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
# After a larger pass, a few eager launches cost less than sampling the padding would.
MAX_EPILOGUE_TOKENS = 128


@dataclass(frozen=True)
class WorkerSettings:
    """All that a rank or a drafter needs to start. Plain data, so reading it imports no torch."""

    model: ModelSpec
    device: str  # cpu or cuda
    dtype: str  # auto keeps the checkpoint's
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    memory_fraction: float  # of a GPU's total memory, or of the host's free memory
    rejection: bool  # the acceptance rule; coupled otherwise
    quantization: str | None = None  # at load
    head: HeadSpec | None = None
    head_quantization: str | None = None
    activation_dtype: str = "float32"  # of matrix products: also bfloat16 on a CPU, or fp8 on a GPU
    kv_cache_dtype: str = "auto"  # or fp8
    batch_invariant: bool = False
    enforce_eager: bool = False  # no graphs, and on a CPU no replays
    checks_at_start: bool = False  # whether kernels, graphs and collectives are checked

    @property
    def limits(self) -> Limits:
        sizes = self.max_model_len, self.max_num_seqs, self.max_num_batched_tokens
        return Limits(self.block_size, *sizes)

    def count_weight_bytes(self, float_bytes: int) -> int:
        """As held in memory, over all ranks, to within about a tenth."""
        widened_bytes = 4 if self.device == "cpu" else float_bytes
        total = WeightSizes(self.model, self.quantization, float_bytes, widened_bytes).count_model()
        if head := self.head:
            sizes = WeightSizes(head.model, self.head_quantization, float_bytes, widened_bytes)
            total += sizes.count_head(head)
        return round(total)
