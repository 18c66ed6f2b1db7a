"""A model of no native family, which transformers' own module runs."""

from dataclasses import dataclass, field

from specray.models.specs.model import ModelSpec
from specray.protocol.caches import PagedCache


@dataclass(frozen=True)
class AttentionCall:
    """One call of transformers' attention interface. A layer that runs twice makes two."""

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of the keys or of the values, whichever is larger
    window: int  # a token attends to this many positions, its own included; 0 for all

    def count_parameters(self, hidden_size: int) -> int:
        return 0  # the projections are outside the call

    def cache_spec(self, num_ranks: int) -> PagedCache:
        return PagedCache(2, self.num_kv_heads, self.head_dim, self.window)


@dataclass(frozen=True)
class WeightShare:
    """An equal part of all weights but the embeddings and the LM head."""

    num_parameters: int

    def count_parameters(self, hidden_size: int) -> int:
        return self.num_parameters


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(ModelSpec):
    """Its `layers` are the attention calls of one pass, in order."""

    model_type: str
    config: str = field(repr=False)  # the content of config.json
    trunk: str  # the name of the submodule that turns tokens into final hidden states
    # The names of the decoder layers, if there is one for each call and a head can read its input.
    layer_names: tuple[str, ...] = field(repr=False)
    notes: tuple[str, ...] = ()  # for its operator: why the context is shorter than the config says
