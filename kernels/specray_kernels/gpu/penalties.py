"""Presence, frequency and repetition penalties."""

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.jit import jit_specialized_on
from specray_kernels.gpu.sampling.blocks import NUM_WARPS, block_grid, load_block
from specray_kernels.table import MAX_DRAFT_NODES, Batch, Table

_NODES = tl.constexpr(MAX_DRAFT_NODES)


def penalize(logits: Tensor, first_id: int, table: Table, batch: Batch) -> None:
    _penalize[block_grid(logits)](
        *(logits, table.penalties, table.counts, table.draft_ids),
        *(batch.logit_starts, batch.logit_owners, batch.logit_tokens, batch.ancestors),
        *(len(batch.rows), logits.shape[1], first_id, table.counts.shape[1]),
        num_warps=NUM_WARPS,
        enable_fp_fusion=False,  # a fused multiply-add would round unlike the other back ends
    )


@triton.jit
def load_penalties(penalties, row):
    """Presence, frequency, repetition, and whether any of them has an effect."""
    presence, frequency = tl.load(penalties + 3 * row), tl.load(penalties + 3 * row + 1)
    repetition = tl.load(penalties + 3 * row + 2)
    return presence, frequency, repetition, (presence != 0) | (frequency != 0) | (repetition != 1)


@jit_specialized_on("counts")
def _penalize(
    logits,
    penalties,
    counts,
    draft_ids,
    logit_starts,
    logit_owners,
    logit_tokens,
    ancestors,
    num_requests,
    width,
    first_id,
    vocab_size,
):
    """Reads all counts, but only the logits of the tokens that have occurred."""
    logit_row = tl.program_id(0).to(tl.int64)
    if logit_row >= tl.load(logit_starts + num_requests):
        return
    row = tl.load(logit_owners + logit_row).to(tl.int64)
    presence, frequency, repetition, has_penalties = load_penalties(penalties, row)
    if not has_penalties:
        return

    num_columns = tl.minimum(width, vocab_size - first_id)  # the last shard may be padded
    stored, columns = load_block(counts, row * vocab_size + first_id, num_columns, 0)
    ids = first_id + columns
    bits, node = tl.load(ancestors + tl.load(logit_tokens + logit_row)), row * _NODES
    while bits != 0:
        stored += tl.where(ids == tl.load(draft_ids + node, (bits & 1) != 0, -1), 2, 0)
        bits, node = bits >> 1, node + 1

    cells = logits + logit_row * width + columns
    occurred = (stored > 0) & (columns >= 0) & (columns < num_columns)
    values = tl.load(cells, occurred, 0)
    repeated = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    values = repeated - frequency * (stored >> 1).to(tl.float32)
    tl.store(cells, values - presence * (stored > 1).to(tl.float32), occurred)
