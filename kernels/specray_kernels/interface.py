"""What a back end must offer. Shapes use T tokens, B requests, R logit rows and V token ids."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from specray_kernels.operands import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    Experts,
    IndexerParams,
    Matrix,
    Ragged,
    RopeParams,
    Routing,
)
from specray_kernels.quantized import Weight
from specray_kernels.recording import Replay
from specray_kernels.table import Acceptance, Batch, Table


class Ops(Protocol):
    """Tensors are on `device`, and activations are in `activation_dtype`.

    Tensors are contiguous. One that is called *strided* need be so only in its last dimension.
    Logits and the weights of norms are float32, and a temperature of 0 means greedy.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype
    capturable: bool  # whether its ops can run inside a CUDA graph

    def reference(self) -> "Ops":
        """The same ops in plain PyTorch, for this back end's device, dtype and packed weights.

        Its products round their inputs as `Matrix.rounds_inputs` says. They unpack a few million
        weights at a time.
        """

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Move a weight [outputs, inputs], or a stack [n, outputs, inputs], to the device."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[T, inputs] -> [T, outputs]. It first rounds `x` if `Matrix.rounds_inputs` says so."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`linear`, with its sums kept in float32."""

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """Strided [T, n, inputs] -> [T, n, outputs], by a stack of n unquantized weights."""

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        """The rows `ids` [T] int32 of an unquantized weight, and zeros for ids outside it."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Of each row of a strided [T, width]."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the sum's RMSNorm."""

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        """Elementwise, of two strided [T, width]."""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replace each of the [R, V] logits x by cap * tanh(x / cap)."""

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """From [T, experts]: [T, top_k] float32 weights and int32 ids, the best first.

        The lowest id wins a tie. A row of NaN, which padding may hold, still gets valid ids.
        """

    def mix_experts(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        """For each token, the weighted sum of the outputs of the experts that `route` chose."""

    def rotate(self, x: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
        """Rope, in place, on a strided [T, heads, dim]. Value i is paired with i + dim / 2."""

    def rope_store(
        self, qkv: Tensor, heads: AttentionParams, rope: RopeParams, cache: Tensor, ragged: Ragged
    ) -> None:
        """Rotate the queries of `qkv` in place, and cache its rotated keys and its values.

        A row of `qkv` starts with (num_heads + 2 * num_kv_heads) * head_dim values, and
        `num_heads` may be 0.
        """

    def attention(
        self,
        queries: Tensor,  # a row starts with num_heads * head_dim values
        heads: AttentionParams,
        cache: Tensor,
        ragged: Ragged,
        selected: Tensor | None = None,  # from `select_keys`; a token sees only these
    ) -> Tensor:
        """[T, num_heads * value_dim], and zeros for a token that sees nothing.

        A token sees its context and its ancestors. The window counts positions, not entries.
        Without a latent cache, a committed token may be given the position of a later one in its
        context, and then sees what that one sees.
        """

    def select_keys(
        self,
        queries: Tensor,  # [T, num_heads * head_dim]
        weights: Tensor,  # [T, num_heads] float32
        indexer: IndexerParams,
        cache: Tensor,
        ragged: Ragged,
    ) -> Tensor:
        """[T, top_k] int32: the slots of the best entries that a token sees, by position, then -1.

        An entry's score is the sum over the heads of weight * max(0, query . key). The earlier
        position wins a tie.
        """

    def delta_net(
        self,
        qkvz: Tensor,  # [T, C + num_value_heads * value_dim]: the channels, then the gates z
        ba: Tensor,  # [T, 2 * num_value_heads]: each head's b, then each head's a
        net: DeltaNetParams,
        states: Tensor,  # float32 rows; a request's is `block_ids[block_starts[request]]`
        inputs: Tensor,  # [T or more, C + 2 * num_value_heads]
        ragged: Ragged,  # of chains only
    ) -> Tensor:
        """[T, num_value_heads * value_dim]. It leaves `states` alone, and fills in `inputs`.

        The channels pass the convolution and SiLU, and queries and keys get unit length. Then, for
        each token, S *= exp(-rate * softplus(a + bias)), and S += outer(k, sigmoid(b) * (v - kS)).
        The result is the RMSNorm of qS / sqrt(key_dim), times SiLU(z).
        """

    def commit_delta_net(
        self, net: DeltaNetParams, states: Tensor, inputs: Tensor, ragged: Ragged, num_kept: Tensor
    ) -> None:
        """Advance each state by the first `num_kept` [B] int32 of its request's `inputs`."""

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

    def record(self, run: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        """Call `run`. Returns its result, and a function that repeats its ops on the same memory.

        There is no such function if the back end records nothing, or if a replay could differ from
        a call. As in a CUDA graph, the tensors that `run` finds must stay where they are, and
        nothing else that it depends on may change. The next recording or replay overwrites the
        result.
        """
