"""The reference's ops on the request table. They read it on the host, a request at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from specray_kernels import noise
from specray_kernels.table import MAX_DRAFT_NODES, Acceptance, Batch, Table

_NO_PENALTIES = [0, 0, 1]


def ancestor_mask(ancestors: Tensor) -> Tensor:
    """[...] int64 -> [..., MAX_DRAFT_NODES] bool."""
    nodes = torch.arange(MAX_DRAFT_NODES, device=ancestors.device)
    return (ancestors[..., None] >> nodes & 1).bool()


def gather(table: Table, batch: Batch) -> None:
    for field in (batch.slots, batch.parent_slots):
        field.fill_(-1)
    per_token = batch.token_ids, batch.positions, batch.ancestors
    per_logit_row = batch.logit_tokens, batch.logit_owners, batch.temperature, batch.keys
    for field in (*per_token, *per_logit_row, batch.context_lens, batch.block_starts):
        field.zero_()

    for request, row, tokens, logit_rows in _requests(batch):
        first = int(table.num_computed[row] + batch.offsets[request])
        end = first + tokens.stop - tokens.start
        ids, positions, ancestors, parents = _describe_entries(table, row, first, end)
        batch.token_ids[tokens] = ids
        batch.positions[tokens] = positions
        batch.ancestors[tokens] = ancestors
        batch.slots[:, tokens] = _slots(table, row, torch.arange(first, end))
        batch.parent_slots[:, tokens] = _slots(table, row, parents)
        batch.context_lens[request] = end
        batch.block_starts[request] = row * table.block_ids.shape[2]

        followed = torch.arange(tokens.stop - (logit_rows.stop - logit_rows.start), tokens.stop)
        batch.logit_tokens[logit_rows] = followed
        batch.logit_owners[logit_rows] = row
        batch.temperature[logit_rows] = table.temperature[row]
        next_positions = batch.positions[followed] + 1
        batch.keys[logit_rows] = noise.derive_key_tensors(table.seeds[row], next_positions)


def accept(table: Table, batch: Batch, sampled: Tensor) -> Acceptance:
    committed, num_kept = torch.full_like(sampled, -1), torch.zeros_like(batch.rows)
    sources = torch.arange(len(batch.token_ids), dtype=torch.int32, device=sampled.device)
    for request, row, tokens, logit_rows in _requests(batch):
        num_tokens, num_computed = int(table.num_tokens[row]), int(table.num_computed[row])
        end = num_computed + tokens.stop - tokens.start
        if end >= num_tokens:
            num_nodes = end - num_tokens
            # Those of node 0. Node -1, the last committed token, comes just before it.
            first_row, first_token = logit_rows.stop - num_nodes, tokens.stop - num_nodes
            path = _follow(table, row, sampled[first_row - 1 : logit_rows.stop].tolist())
            new_ids = sampled[first_row + path]
            committed[first_row + path] = new_ids
            sources[first_token - 1 : first_token - 1 + len(path)] = first_token + path
            table.token_ids[row, num_tokens : num_tokens + len(path)] = new_ids
            table.num_tokens[row] += len(path)
            if table.penalties[row].tolist() != _NO_PENALTIES:
                table.counts[row].index_add_(0, new_ids, torch.full_like(new_ids, 2))
            end = num_tokens + len(path) - 1
        table.num_computed[row] = end
        num_kept[request] = end - num_computed
    return Acceptance(committed, num_kept, sources)


def penalize(logits: Tensor, first_id: int, table: Table, batch: Batch) -> None:
    for _, row, _, logit_rows in _requests(batch):
        if table.penalties[row].tolist() == _NO_PENALTIES:
            continue
        presence, frequency, repetition = table.penalties[row]
        stored = table.counts[row, first_id : first_id + logits.shape[1]]
        ids = first_id + torch.arange(len(stored), device=logits.device)
        on_path = ancestor_mask(batch.ancestors[batch.logit_tokens[logit_rows]])
        drafted = on_path.float() @ (table.draft_ids[row, :, None] == ids).float()
        counts = (stored >> 1) + drafted
        values = logits[logit_rows, : len(stored)]
        repeated = torch.where(values > 0, values / repetition, values * repetition)
        scaled = repeated.where((stored > 0) | (drafted > 0), values)
        values.copy_(scaled - frequency * counts - presence * (counts > 0))


def _requests(batch: Batch) -> Iterator[tuple[int, int, slice, slice]]:
    """The index, table row, tokens and logit rows of each request that is not padding."""
    tokens, logit_rows = batch.query_starts.tolist(), batch.logit_starts.tolist()
    for i, row in enumerate(batch.rows.tolist()):
        if tokens[i] < tokens[i + 1]:
            yield i, row, slice(*tokens[i : i + 2]), slice(*logit_rows[i : i + 2])


def _describe_entries(table: Table, row: int, first: int, end: int) -> list[Tensor]:
    """The token ids, positions, ancestors and parent entries of a row's entries."""
    num_tokens = int(table.num_tokens[row])
    num_nodes = max(0, end - num_tokens)
    ids = torch.cat([table.token_ids[row, :num_tokens], table.draft_ids[row]])[:end]
    positions, ancestors = np.arange(end), np.zeros(end, np.int64)
    parents = np.maximum(positions - 1, 0)
    for node, parent in enumerate(table.parents[row, :num_nodes].tolist()):
        entry = num_tokens + node
        parents[entry] = num_tokens + parent
        positions[entry] = positions[parents[entry]] + 1
        ancestors[entry] = ancestors[parents[entry]] | 1 << node
    return [torch.as_tensor(field)[first:] for field in (ids, positions, ancestors, parents)]


def _slots(table: Table, row: int, entries: Tensor) -> Tensor:
    """[G, entries]"""
    entries, size = entries.to(table.block_ids.device), table.block_size
    return table.block_ids[:, row, entries // size] * size + entries % size


def _follow(table: Table, row: int, sampled: list[int]) -> Tensor:
    """The accepted nodes, after a -1 for the last committed token. Node i sampled `[i + 1]`."""
    path, parents = [-1], table.parents[row].tolist()
    for node, token in enumerate(table.draft_ids[row, : len(sampled) - 1].tolist()):
        if parents[node] == path[-1] and token == sampled[path[-1] + 1]:
            path.append(node)
    return torch.tensor(path)
