"""Masks, bias, min_tokens and penalties, for each row as if its draft so far were committed.

Logits may be a shard of the vocabulary, whose column 0 is token `first_id`.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specray.worker.rows import Rows
from specray.worker.staging import Staging


def apply_masks(logits: Tensor, masks: dict[int, NDArray[np.uint8]], staging: Staging) -> None:
    """For whole rows of logits. Bit i % 8 of byte i // 8 allows token i."""
    rows, packed = staging.upload(np.fromiter(masks, np.int64)), np.stack(list(masks.values()))
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    allowed = (staging.upload(packed)[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
    logits[rows] = logits[rows].masked_fill(allowed == 0, -torch.inf)


def apply_bias(logits: Tensor, first_id: int, rows: Rows, staging: Staging) -> None:
    ids = range(first_id, first_id + logits.shape[1])
    cells: dict[int, float] = {}
    for index in rows.where(lambda sampling: sampling.logit_bias or sampling.min_tokens):
        sequence = rows.sequences[index]
        sampling = sequence.sampling
        num_generated = len(sequence.token_ids) - sequence.num_prompt_tokens
        for row in rows.of(index):
            biases = dict(sampling.logit_bias)
            if num_generated + rows.offsets[row] < sampling.min_tokens:
                biases |= dict.fromkeys(sampling.stop_token_ids, -np.inf)
            origin = row * len(ids) - first_id
            cells |= {origin + token: bias for token, bias in biases.items() if token in ids}
    if cells:
        where = staging.upload(np.fromiter(cells, np.int64))
        logits.view(-1).index_add_(
            0, where, staging.upload(np.fromiter(cells.values(), np.float32))
        )


def apply_penalties(logits: Tensor, first_id: int, rows: Rows, staging: Staging) -> None:
    """Presence and frequency count the output's tokens; repetition also counts the prompt's."""
    chosen = rows.where(
        lambda s: s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1
    )
    if not chosen:
        return
    width = logits.shape[1]

    def count(token_ids: Tensor) -> Tensor:
        """[n, any] -> [n, width]. One more column takes the padding and other shards' ids."""
        columns = token_ids.long() - first_id
        columns = columns.where((columns >= 0) & (columns < width), width)
        counts = logits.new_zeros(len(columns), width + 1)
        return counts.scatter_add_(1, columns, logits.new_ones(columns.shape))[:, :width]

    picked = np.flatnonzero(np.isin(rows.owners, chosen))
    row_ids, owners = staging.upload(picked), staging.upload(rows.owners[picked])
    among_chosen = staging.upload(np.searchsorted(chosen, rows.owners[picked]))
    sequences = [rows.sequences[index] for index in chosen]
    prompts = staging.upload(pad([s.token_ids[: s.num_prompt_tokens] for s in sequences]))
    outputs = staging.upload(pad([s.token_ids[s.num_prompt_tokens :] for s in sequences]))
    drafts = rows.drafts if isinstance(rows.drafts, Tensor) else staging.upload(pad(rows.drafts))
    before_row = staging.upload(np.arange(drafts.shape[1]) < rows.offsets[picked, None])
    presence, frequency, repetition = (
        staging.upload(rows.setting(f"{name}_penalty")[picked, None])
        for name in ("presence", "frequency", "repetition")
    )

    counts = count(outputs)[among_chosen] + count(drafts[owners].where(before_row, -1))
    seen = (counts > 0) | (count(prompts) > 0)[among_chosen]
    values = logits[row_ids]
    values = values.where(~seen, torch.where(values > 0, values / repetition, values * repetition))
    logits[row_ids] = values - frequency * counts - presence * (counts > 0)


def pad(token_lists: list[list[int]]) -> NDArray[np.int32]:
    padded = np.full((len(token_lists), max(1, *map(len, token_lists))), -1, np.int32)
    for row, token_ids in zip(padded, token_lists, strict=True):
        row[: len(token_ids)] = token_ids
    return padded
