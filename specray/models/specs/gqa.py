"""Rope, and grouped-query attention."""

from dataclasses import dataclass, field

from specray.protocol.caches import CacheSpec, PagedCache


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...] = field(repr=False)  # may cover only an attention head's start
    scale: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class GqaSpec:
    """Grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    window: int = 0  # a token attends to this many positions, its own included; 0 for all
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # `q_norm` and `k_norm`, on each query and key head before rope
    scale: float | None = None  # of the scores, if it is not head_dim^-0.5
    value_norm: bool = False  # an RMSNorm without a weight, on each value head
    keys_as_values: bool = False  # there is no `v_proj`; values are `k_proj`'s raw outputs
    sinks: bool = False  # each head has one more logit, with no value
    # Each head of `q_proj` has a gate after its query. Its sigmoid multiplies the head's result.
    output_gate: bool = False
    input_size: int | None = None  # if it is not the hidden size
    first_position: int = 0  # no token attends to those before it

    def count_parameters(self, hidden_size: int) -> int:
        num_projected = self.num_heads * (1 + self.output_gate)
        num_projected += self.num_kv_heads * (2 - self.keys_as_values)
        qkv = num_projected * (self.input_size or hidden_size)
        return (qkv + self.num_heads * hidden_size) * self.head_dim

    def cache_spec(self, num_ranks: int) -> CacheSpec | None:
        return PagedCache(2, -(-self.num_kv_heads // num_ranks), self.head_dim, self.window)


@dataclass(frozen=True)
class SharedKvSpec(GqaSpec):
    """Attention with queries only. It reads the KV of the last layer that has the same window."""

    def count_parameters(self, hidden_size: int) -> int:
        return 2 * self.num_heads * self.head_dim * hidden_size

    def cache_spec(self, num_ranks: int) -> None:
        return None
