"""`Ops.gather`: one program for each request, and a last one for the padding."""

import triton
import triton.language as tl

from specray_kernels.gpu.jit import jit_unspecialized
from specray_kernels.gpu.noise import random_bits
from specray_kernels.table import MAX_DRAFT_NODES, Batch, Table

_NODES = tl.constexpr(MAX_DRAFT_NODES)
_TILE_TOKENS = 256


def gather(table: Table, batch: Batch) -> None:
    num_groups, num_rows, max_blocks = table.block_ids.shape
    _gather[len(batch.rows) + 1,](
        *(table.token_ids, table.num_tokens, table.num_computed, table.draft_ids, table.parents),
        *(table.block_ids, table.temperature, table.seeds),
        *(batch.rows, batch.offsets, batch.query_starts, batch.logit_starts),
        *(batch.token_ids, batch.positions, batch.ancestors, batch.slots, batch.parent_slots),
        *(batch.context_lens, batch.block_starts),
        *(batch.logit_tokens, batch.logit_owners, batch.temperature, batch.keys),
        *(len(batch.token_ids), len(batch.keys), num_rows, table.token_ids.shape[1], max_blocks),
        NUM_GROUPS=num_groups,
        BLOCK_SIZE=table.block_size,
        TILE=_TILE_TOKENS,
    )


@jit_unspecialized
def _gather(
    committed_ids,
    committed_counts,
    computed_counts,
    draft_ids,
    parents,
    block_ids,
    row_temperatures,
    seeds,
    rows,
    offsets,
    query_starts,
    logit_starts,
    token_ids,
    positions,
    ancestors,
    slots,
    parent_slots,
    context_lens,
    block_starts,
    logit_tokens,
    logit_owners,
    temperatures,
    keys,
    num_batch_tokens,
    num_logit_rows,
    num_rows,
    max_tokens,
    max_blocks,
    NUM_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    request = tl.program_id(0)
    first_token, first_logit = tl.load(query_starts + request), tl.load(logit_starts + request)
    if request == tl.num_programs(0) - 1:
        for start in range(first_token, num_batch_tokens, TILE):
            tokens = start + tl.arange(0, TILE)
            inside = tokens < num_batch_tokens
            tl.store(token_ids + tokens, 0, inside)
            tl.store(positions + tokens, 0, inside)
            tl.store(ancestors + tokens, 0, inside)
            for group in tl.static_range(NUM_GROUPS):
                tl.store(slots + group * num_batch_tokens + tokens, -1, inside)
                tl.store(parent_slots + group * num_batch_tokens + tokens, -1, inside)
        for start in range(first_logit, num_logit_rows, TILE):
            logit_rows = start + tl.arange(0, TILE)
            inside = logit_rows < num_logit_rows
            tl.store(logit_tokens + logit_rows, 0, inside)
            tl.store(logit_owners + logit_rows, 0, inside)
            tl.store(temperatures + logit_rows, 0.0, inside)
            tl.store(keys + logit_rows, 0, inside)
        return
    end_token, end_logit = tl.load(query_starts + request + 1), tl.load(logit_starts + request + 1)
    if first_token == end_token:
        tl.store(context_lens + request, 0)
        tl.store(block_starts + request, 0)
        return

    row = tl.load(rows + request).to(tl.int64)
    num_committed = tl.load(committed_counts + row)
    first_entry = tl.load(computed_counts + row) + tl.load(offsets + request)
    tl.store(context_lens + request, first_entry + end_token - first_token)
    tl.store(block_starts + request, row * max_blocks)
    for start in range(first_token, end_token, TILE):
        tokens = start + tl.arange(0, TILE)
        inside, entries = tokens < end_token, first_entry + tokens - first_token
        nodes = tl.where(inside, entries - num_committed, -1)
        is_node = nodes >= 0
        ids = tl.load(committed_ids + row * max_tokens + entries, inside & (nodes < 0), 0)
        ids += tl.load(draft_ids + row * _NODES + nodes, is_node, 0)
        parent = num_committed + tl.load(parents + row * _NODES + nodes, is_node, 0)
        parent = tl.where(is_node, parent, tl.maximum(entries - 1, 0))

        position, bits = tl.minimum(entries, num_committed - 1), tl.zeros([TILE], tl.int64)
        while tl.max(nodes) >= 0:  # all nodes climb towards the root together
            climbing = nodes >= 0
            bits |= climbing.to(tl.int64) << tl.maximum(nodes, 0).to(tl.int64)
            position += climbing.to(tl.int32)
            nodes = tl.load(parents + row * _NODES + nodes, climbing, -1)
        tl.store(token_ids + tokens, ids, inside)
        tl.store(positions + tokens, position, inside)
        tl.store(ancestors + tokens, bits, inside)
        for group in tl.static_range(NUM_GROUPS):
            blocks = block_ids + (group * num_rows + row) * max_blocks
            cells = group * num_batch_tokens + tokens
            tl.store(slots + cells, _find_slots(blocks, entries, inside, BLOCK_SIZE), inside)
            tl.store(parent_slots + cells, _find_slots(blocks, parent, inside, BLOCK_SIZE), inside)

        logit_rows = tokens + end_logit - end_token
        has_logits = inside & (logit_rows >= first_logit)
        tl.store(logit_tokens + logit_rows, tokens, has_logits)
        tl.store(logit_owners + logit_rows, row, has_logits)
        tl.store(temperatures + logit_rows, tl.load(row_temperatures + row), has_logits)
        derived = random_bits(tl.load(seeds + row), position + 1)
        tl.store(keys + logit_rows, derived.to(tl.int64, bitcast=True), has_logits)


@triton.jit
def _find_slots(blocks, entries, mask, BLOCK_SIZE: tl.constexpr):
    return tl.load(blocks + entries // BLOCK_SIZE, mask, 0) * BLOCK_SIZE + entries % BLOCK_SIZE
