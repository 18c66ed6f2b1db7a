"""The gated delta net."""

from dataclasses import dataclass

from specray.protocol.caches import RecurrentCache


@dataclass(frozen=True)
class DeltaNetSpec:
    """Adjacent value heads share a key head, as query heads share a KV head in attention."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int
    # Whether the input projections are stored as `in_proj_qkvz` and `in_proj_ba`, one key head
    # after another. Otherwise they are `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    grouped_rows: bool = False

    @property
    def values_per_key(self) -> int:
        return self.num_value_heads // self.num_key_heads

    def count_parameters(self, hidden_size: int) -> int:
        queries_and_keys = 2 * self.num_key_heads * self.key_dim
        # A value head has its rows of v and z, its b and a, and its columns of the output.
        return (queries_and_keys + self.num_value_heads * (3 * self.value_dim + 2)) * hidden_size

    def cache_spec(self, num_ranks: int) -> RecurrentCache:
        num_key_heads = -(-self.num_key_heads // num_ranks)
        ranks_per_key = max(1, num_ranks // self.num_key_heads)
        return self.cache_of(
            num_key_heads, num_key_heads * -(-self.values_per_key // ranks_per_key)
        )

    def cache_of(self, num_key_heads: int, num_value_heads: int) -> RecurrentCache:
        """The cache of a rank with that many heads, laid out as `DeltaNetParams` says."""
        num_values = num_value_heads * self.value_dim
        num_channels = 2 * num_key_heads * self.key_dim + num_values
        state_size = num_values * self.key_dim + (self.convolution_width - 1) * num_channels
        return RecurrentCache(state_size, input_size=num_channels + 2 * num_value_heads)
