"""The request table, and a pass's inputs as they are gathered from it.

Shapes use N table rows, G cache groups, B requests, T tokens, R logit rows and V token ids.
Tensors are contiguous, and int32 unless a comment says otherwise.

A row's *entries* are its committed tokens, and then the nodes of its draft. Entry i has the cache
slot `block_ids[g, row, i // block_size] * block_size + i % block_size`. A committed token's
position is its index; a node's is its parent's plus one.
"""

from dataclasses import dataclass

from torch import Tensor

MAX_DRAFT_NODES = 63  # so that a node's ancestors are the bits of a positive int64


@dataclass(frozen=True, slots=True)
class Table:
    """A row for each running request."""

    token_ids: Tensor  # [N, the most tokens] the committed ones
    num_tokens: Tensor  # [N] how many are committed
    num_computed: Tensor  # [N] how many of those are in the caches
    draft_ids: Tensor  # [N, MAX_DRAFT_NODES]
    parents: Tensor  # [N, MAX_DRAFT_NODES] an earlier node, or -1 for the last committed token
    block_ids: Tensor  # [G, N, the most blocks]
    block_size: int
    temperature: Tensor  # [N] float32
    seeds: Tensor  # [N] int64: `noise.derive_keys(seed, position)` is the key at a position
    penalties: Tensor  # [N, 3] float32: presence, frequency, repetition; (0, 0, 1) for none
    # [N, V] twice a token's occurrences in the output, plus 1 if it occurs in the prompt. Rows
    # without penalties are neither read nor written.
    counts: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """One pass. A request's tokens are consecutive entries of its row; the last ones get logits.

    Padding is a request without tokens, a token past `query_starts[-1]`, or a logit row past
    `logit_starts[-1]`. For padding, `Ops.gather` writes -1 as slots and 0 everywhere else.
    """

    # Written by the host.
    rows: Tensor  # [B] in the table
    offsets: Tensor  # [B] the request's first entry, counted from its `num_computed`
    query_starts: Tensor  # [B + 1] each request's first token
    logit_starts: Tensor  # [B + 1] each request's first logit row

    # Written by `Ops.gather`. Those that `Ragged` also has are described there.
    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    ancestors: Tensor  # [T] int64
    slots: Tensor  # [G, T]
    parent_slots: Tensor  # [G, T]
    context_lens: Tensor  # [B]
    block_starts: Tensor  # [B] into one group's `block_ids`, flattened
    logit_tokens: Tensor  # [R] the token of the batch that the logit row follows
    logit_owners: Tensor  # [R] its request's row in the table
    temperature: Tensor  # [R] float32
    keys: Tensor  # [R] int64, for the position after that token


@dataclass(frozen=True, slots=True)
class Acceptance:
    """What `Ops.accept` found."""

    token_ids: Tensor  # [R] a logit row's token if it was committed, and -1 if not
    num_kept: Tensor  # [B] by how much `num_computed` has grown
    # [T] the token of the batch whose cache entries belong in this token's slot. It is the token
    # itself, unless the accepted path of a tree has to move there.
    sources: Tensor
