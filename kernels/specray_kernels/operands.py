"""The records that ops take beside tensors. Shapes use T tokens and B requests."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from specray_kernels.quantized import Grouping

# What `Ops.gate` makes of a gate g and a value v:
#   silu       g * sigmoid(g) * v
#   gelu_tanh  g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g^3))) / 2 * v
#   sigmoid    sigmoid(g) * v
#   gpt_oss    g * sigmoid(1.702 * g) * (v + 1), after g is limited to 7, and v to -7 and 7
Activation = Literal["silu", "gelu_tanh", "sigmoid", "gpt_oss"]


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight [num_outputs, num_inputs], or a stack of them, in its back end's layout."""

    data: Tensor
    num_outputs: int
    num_inputs: int
    bias: Tensor | None  # [num_outputs], or [experts, num_outputs]
    grouping: Grouping | None = None  # if `data` holds codes
    headers: Tensor | None = None  # their scales, unless `data` holds those too
    factors: Tensor | None = None  # as in `Quantized`, unless `data` holds those too
    input_order: Tensor | None = None  # as in `Quantized`
    # Whether its products round their inputs to the weight's type: bfloat16, or FP8 scaled by row.
    rounds_inputs: bool = False


@dataclass(frozen=True, slots=True)
class Ragged:
    """Where a flat batch's tokens belong. All tensors but `ancestors` are int32.

    A request's tokens are the last entries of its context: committed tokens, then draft nodes.
    Padding is a request without tokens, or a token past `query_starts[-1]` with slot -1. Ops may
    leave anything in a padding token's row.
    """

    positions: Tensor  # [T]
    slots: Tensor  # [T] block * block_size + offset, where the token's KV goes
    query_starts: Tensor  # [B + 1] each request's first token
    context_lens: Tensor  # [B]
    block_starts: Tensor  # [B] each request's first entry in `block_ids`
    block_ids: Tensor  # all block tables; entries behind every token's window may be stale
    # [T] int64. 0 for a committed token, which sees the entries up to its position. For a draft
    # node, bit i is set if node i is the token itself or an ancestor. With n bits set, the draft
    # starts at entry `position + 1 - n`, and the token sees all entries before that, and its bits.
    ancestors: Tensor
    parent_slots: Tensor  # [T] the slot of the token one position earlier; its own at position 0


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """One layer's attention heads on one rank. Query heads share KV heads in equal groups.

    The cache is [2, blocks, num_kv_heads, block_size, head_dim]: keys, then values. With a
    `latent_dim`, it is [1, blocks, 1, block_size, head_dim or more]: a row starts with the key, and
    the value is the key's first `latent_dim` entries.

    It has the activations' type. On a GPU, keys and values may instead be float8_e4m3fn, unscaled.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # of the products of queries and keys
    window: int = 0  # a token sees this many positions, its own included; 0 for all
    first_position: int = 0  # no token sees those before it
    soft_cap: float = 0.0  # if not 0, a scaled product s becomes soft_cap * tanh(s / soft_cap)
    sinks: Tensor | None = None  # [num_heads] float32: one more logit, unscaled and with no value
    latent_dim: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


@dataclass(frozen=True, slots=True)
class RopeParams:
    """What happens to each head of the queries, keys and values before attention."""

    cos_sin: Tensor  # [max positions, head_dim] float32: the cosines, then the sines
    qk_norm: Tensor | None = None  # [2, head_dim] float32: RMSNorm weights, applied before rope
    value_norm: bool = False  # whether values get an RMSNorm without a weight
    eps: float = 0.0


@dataclass(frozen=True, slots=True)
class IndexerParams:
    """The indexer of sparse attention. Its keys end the rows of a latent cache."""

    num_heads: int
    head_dim: int
    top_k: int
    max_context: int  # no request has more entries
    first_position: int = 0  # no token sees those before it


@dataclass(frozen=True, slots=True)
class DeltaNetParams:
    """One gated delta net on one rank. Adjacent value heads share a key head. Tensors are float32.

    The convolution's C channels are the queries, the keys and the values, head by head. A request's
    state is S [num_value_heads, key_dim, value_dim], then the convolution's last inputs
    [width - 1, C], the oldest first.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor  # [width, C]; the last row multiplies the token's own input
    decay_rates: Tensor  # [num_value_heads]
    decay_biases: Tensor  # [num_value_heads]
    norm: Tensor  # [value_dim]
    eps: float

    @property
    def num_channels(self) -> int:
        return self.convolution.shape[1]


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token's experts follow from its router logits."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    renormalize: bool  # whether the chosen scores are made to add up to 1, before `scale`
    scale: float = 1.0
    bias: Tensor | None = None  # [experts] float32; it affects the choice, but not the weights
    num_groups: int = 1  # of consecutive experts; a group's score is the sum of its best two
    top_k_groups: int = 1  # a token's experts all come from this many groups


@dataclass(frozen=True, slots=True)
class Experts:
    """A gated MLP for each expert. The outputs of `gate_up` are the gates, then the values."""

    gate_up: Matrix
    down: Matrix
    activation: Activation


def fp8_as_bytes(x: Tensor) -> Tensor:
    """Any other type stays. All of torch's ways to index take bytes, and so do all chips."""
    return x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x
