from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelSpec:
    """A decoder's shape. Plain data, so that workers need not import transformers."""

    name: str  # a hub name or a folder
    revision: str | None  # the hub's commit, so that every node loads the same one
    num_embeddings: int  # rows in the checkpoint, padding included
    vocab_size: int  # rows that are loaded: those that stand for a token
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # each layer's sliding window; 0 for none
    max_positions: int
    eps: float
    rope_frequencies: tuple[float, ...] = field(repr=False)
    rope_scale: float = 1.0
    tied_embeddings: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    eos_ids: tuple[int, ...] = ()

    @property
    def identity(self) -> str:
        return f"{self.name}@{self.revision}"

    @property
    def num_parameters(self) -> int:
        """In the matrices; norms and biases hardly count."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        layers = len(self.windows) * (attention + 3 * self.intermediate_size)
        return (layers + self.vocab_size * (1 if self.tied_embeddings else 2)) * self.hidden_size
