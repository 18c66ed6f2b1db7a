"""`Ops.accept`: one program for each request, and a last one for the padding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.jit import jit_unspecialized
from specray_kernels.gpu.penalties import load_penalties
from specray_kernels.table import MAX_DRAFT_NODES, Acceptance, Batch, Table

_NODES = tl.constexpr(MAX_DRAFT_NODES)
_TILE_TOKENS = 256


def accept(table: Table, batch: Batch, sampled: Tensor) -> Acceptance:
    result = Acceptance(*map(torch.empty_like, (sampled, batch.rows, batch.token_ids)))
    _accept[len(batch.rows) + 1,](
        *(result.token_ids, result.num_kept, result.sources, sampled),
        *(table.token_ids, table.num_tokens, table.num_computed, table.draft_ids, table.parents),
        *(table.penalties, table.counts, batch.rows, batch.query_starts, batch.logit_starts),
        *(len(batch.token_ids), len(sampled), table.token_ids.shape[1], table.counts.shape[1]),
        TILE=_TILE_TOKENS,
        num_warps=1,
    )
    return result


@jit_unspecialized
def _accept(
    accepted_ids,
    num_kept,
    sources,
    sampled,
    committed_ids,
    committed_counts,
    computed_counts,
    draft_ids,
    parents,
    penalties,
    counts,
    rows,
    query_starts,
    logit_starts,
    num_batch_tokens,
    num_logit_rows,
    max_tokens,
    vocab_size,
    TILE: tl.constexpr,
):
    request = tl.program_id(0)
    first_token, first_logit = tl.load(query_starts + request), tl.load(logit_starts + request)
    if request == tl.num_programs(0) - 1:
        end_token, end_logit = num_batch_tokens, num_logit_rows
    else:
        end_token = tl.load(query_starts + request + 1)
        end_logit = tl.load(logit_starts + request + 1)
        growth = end_token - first_token
        if growth > 0:
            row = tl.load(rows + request).to(tl.int64)
            num_committed = tl.load(committed_counts + row)
            num_computed = tl.load(computed_counts + row)
            tl.debug_barrier()  # every thread must read these two before one overwrites them
            num_nodes = num_computed + growth - num_committed
            if num_nodes >= 0:
                # Lane 0 is the last committed token, and lane i + 1 is node i.
                end_token, end_logit = end_token - 1 - num_nodes, end_logit - 1 - num_nodes
                lanes = tl.arange(0, _NODES + 1)
                inside = lanes <= num_nodes
                is_node, cells = inside & (lanes > 0), row * _NODES + lanes - 1
                parent = tl.load(parents + cells, is_node, -1) + 1
                wanted = tl.load(sampled + end_logit + parent)
                matches = is_node & (tl.load(draft_ids + cells, is_node, 0) == wanted)
                depths, path, length = _follow(tl.where(matches, parent, -1))

                ids, on_path = tl.load(sampled + end_logit + lanes, inside, 0), depths >= 0
                tl.store(accepted_ids + end_logit + lanes, tl.where(on_path, ids, -1), inside)
                tl.store(sources + end_token + lanes, end_token + path, inside)
                tl.store(committed_ids + row * max_tokens + num_committed + depths, ids, on_path)
                tl.store(committed_counts + row, num_committed + length)
                if load_penalties(penalties, row)[3]:
                    # Atomic, because a token may be on the path twice.
                    tl.atomic_add(counts + row * vocab_size + ids, 2, on_path, sem="relaxed")
                growth += length - 1 - num_nodes
            tl.store(computed_counts + row, num_computed + growth)
        tl.store(num_kept + request, growth)

    # The tokens and logit rows before the last committed token, or those of the padding.
    for start in range(first_token, end_token, TILE):
        tokens = start + tl.arange(0, TILE)
        tl.store(sources + tokens, tokens, tokens < end_token)
    for start in range(first_logit, end_logit, TILE):
        logit_rows = start + tl.arange(0, TILE)
        tl.store(accepted_ids + logit_rows, -1, logit_rows < end_logit)


@triton.jit
def _follow(parents):
    """Walks from lane 0 to the first lane whose parent it is, and so on.

    Returns each lane's depth on that path (-1 if it is not on it), the lane at each depth (the
    depth itself beyond the path's end), and the path's length.
    """
    lanes = tl.arange(0, _NODES + 1)
    depths, path, length, lane = tl.full([_NODES + 1], -1, tl.int32), lanes, 0, 0
    while lane <= _NODES:
        depths = tl.where(lanes == lane, length, depths)
        path = tl.where(lanes == length, lane, path)
        length += 1
        lane = tl.min(tl.where(parents == lane, lanes, _NODES + 1))
    return depths, path, length
