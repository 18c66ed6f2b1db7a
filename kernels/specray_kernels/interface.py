"""What a back end must offer. Shapes use T tokens, B requests, R logit rows and V token ids."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from specray_kernels.quantized import Grouping, Weight
from specray_kernels.table import Acceptance, Batch, Table


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight [num_outputs, num_inputs], or one for each expert, in its back end's layout."""

    data: Tensor
    num_outputs: int
    num_inputs: int
    bias: Tensor | None  # [num_outputs]
    grouping: Grouping | None = None  # if `data` holds codes
    headers: Tensor | None = None  # their scales, unless `data` holds those too


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """One layer's attention heads on one rank. Query heads share KV heads in equal groups."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int  # a token sees this many positions, its own included; 0 for all
    cos_sin: Tensor  # [max positions, head_dim] float32: the cosines, then the sines
    qk_norm: Tensor | None  # [2, head_dim]: RMSNorm weights for queries and keys, before rope
    eps: float
    first_position: int = 0  # no token sees those before it


@dataclass(frozen=True, slots=True)
class Ragged:
    """Where a flat batch's tokens belong. All tensors but `ancestors` are int32.

    A request's tokens are the last entries of its context: committed tokens, then draft nodes.
    Padding is a request without tokens, or a
    token past `query_starts[-1]` with slot -1; ops may leave anything in a padding token's row.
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


class Ops(Protocol):
    """Tensors are contiguous and on `device`; activations are in `activation_dtype`.

    A layer's cache is [2, num_blocks, num_kv_heads, block_size, head_dim]: keys, then values.
    Logits are float32, and a temperature of 0 means greedy.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype
    capturable: bool  # whether its ops can run inside a CUDA graph

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Move a weight [outputs, inputs], or [experts, outputs, inputs], to the device."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[T, inputs] -> [T, outputs]."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`linear`, with its sums kept in float32."""

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor) -> Tensor:
        """`linear` by expert e for the rows from starts[e] to starts[e + 1], which are int32."""

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        """The rows `ids` [T] int32 of an unquantized weight, and zeros for ids outside it."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the sum's RMSNorm."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """[T, 2 * width] -> [T, width]: SiLU of the first half times the second."""

    def rope_store(
        self, qkv: Tensor, heads: AttentionParams, cache: Tensor, ragged: Ragged
    ) -> None:
        """Rotate the queries of `qkv` in place, and cache its rotated keys and its values.

        `qkv` is [T, (num_heads + 2 * num_kv_heads) * head_dim].
        """

    def attention(
        self, qkv: Tensor, heads: AttentionParams, cache: Tensor, ragged: Ragged
    ) -> Tensor:
        """Attention of the queries in `qkv` over the cache: [T, num_heads * head_dim].

        A token sees its context and its ancestors. The window counts positions, not entries.
        """

    def gather(self, table: Table, batch: Batch) -> None:
        """Fill in the batch from the table."""

    def accept(self, table: Table, batch: Batch, sampled: Tensor) -> Acceptance:
        """Advance the table past a pass whose `offsets` are all 0. `sampled` is [R] int32.

        A request that stops short of its last committed token only advances `num_computed`. Any
        other has logit rows for that token and for each of its nodes, as its last ones. From that
        token on, commit the sampled token, and go on to the first child that equals it, if any
        does. Then all tokens but the last count as computed, and `counts` includes the new ones.
        `sampled` may leave out the batch's padding rows.
        """

    def set_nodes(self, table: Table, batch: Batch, ids: Tensor, node: int) -> None:
        """For each logit row, make the first of its [R, n] `ids` that node of its request's draft.

        A request has one logit row at most, and `ids` may leave out the batch's padding rows.
        """

    def penalize(self, logits: Tensor, first_id: int, table: Table, batch: Batch) -> None:
        """Apply each row's penalties in place, as if its token's ancestors were committed.

        Column 0 is token `first_id`, and `logits` may leave out the batch's padding rows. The logit
        of a token in the prompt or the output is divided by `repetition` if positive, and else
        multiplied. Then `frequency` times its count in the output is subtracted, and then
        `presence` if that count is not 0.
        """

    def truncate(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> None:
        """Set to -inf what top-k (int32, 0 for off), then top-p, then min-p remove from [R, V].

        Equal logits stay or go together. Greedy rows are left alone.
        """

    def sample(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, first_id: int
    ) -> tuple[Tensor, Tensor]:
        """Each row's greatest `logit / temperature + noise.gumbel(key, id)`, and its int32 id.

        Column 0 is token `first_id`, so that shards of a vocabulary can be compared by their
        scores. Greedy rows score their plain logits. The lowest id wins a tie.
        """

    def rank(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """[R, count] scores and int32 ids: the tokens that `sample` would pick, the best first.

        Scores are multiplied by the temperature, if it is not 0, so that a lead is in units of
        logits. Where a score is -inf, the id is any valid one. `logits` may be overwritten.
        """

    def reject(
        self,
        logits: Tensor,
        temperature: Tensor,
        keys: Tensor,
        drafted: Tensor,  # [R] int32; -1 leaves the row alone
        draft_ids: Tensor,  # [R, n] int32, distinct in a row: what `drafted` was sampled from
        draft_probs: Tensor,  # [R, n]
    ) -> None:
        """Rewrite logits in place, so that `sample` then carries out rejection sampling.

        A row accepts its drafted token if `noise.uniform(key, 0)` is below target_prob/draft_prob;
        that token becomes certain. Otherwise the row becomes max(target_probs - draft_probs, 0).
        """
