"""Latent attention, and the indexer that makes it sparse."""

from dataclasses import dataclass

from specray.models.specs.gqa import RopeSpec
from specray.protocol.caches import PagedCache


@dataclass(frozen=True)
class IndexerSpec:
    num_heads: int  # of its queries; a token has one key
    head_dim: int  # rope rotates the first values
    top_k: int  # a token attends to this many entries at most
    interleaved: bool  # whether rope pairs neighbours, and not the two halves


@dataclass(frozen=True)
class MlaSpec:
    """Multi-head latent attention (MLA). A head's query and key are [unrotated, rotated]."""

    num_heads: int
    query_rank: int | None  # the size of the queries' own latent, if they have one
    latent_dim: int  # of the latent that gives all heads their unrotated keys and their values
    unrotated_dim: int
    value_dim: int
    rope: RopeSpec
    interleaved: bool  # whether rope pairs neighbours, and not the two halves
    scale: float  # of the scores
    bias: bool = False  # of the projections to the latents, and of the output
    indexer: IndexerSpec | None = None  # it needs a `query_rank`
    first_position: int = 0  # no token attends to those before it

    @property
    def rotated_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def key_dim(self) -> int:
        """Of the one key that is cached for all heads: the latent, then the rotated key."""
        return self.latent_dim + self.rotated_dim

    def count_parameters(self, hidden_size: int) -> int:
        rank = self.query_rank or 0
        queries = (self.unrotated_dim + self.rotated_dim) * (rank or hidden_size)
        keys_and_values = (self.unrotated_dim + self.value_dim) * self.latent_dim
        by_head = queries + keys_and_values + self.value_dim * hidden_size
        total = (rank + self.key_dim) * hidden_size + self.num_heads * by_head
        if indexer := self.indexer:
            total += indexer.num_heads * indexer.head_dim * rank
            total += (indexer.head_dim + indexer.num_heads) * hidden_size
        return total

    def cache_spec(self, num_ranks: int) -> PagedCache:
        """Every rank has all of it. A row is a token's key, and then any key of the indexer."""
        return PagedCache(1, 1, self.key_dim + (self.indexer.head_dim if self.indexer else 0))
