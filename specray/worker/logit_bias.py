"""Grammar masks, `logit_bias` and `min_tokens`."""

import numpy as np
import torch
from torch import Tensor

from specray.worker.logit_rows import LogitRows
from specray.worker.staging import Staging

_SLAB_ROWS = 64  # that are masked at once, in a copy


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor, forbidden: float = -torch.inf) -> None:
    """For whole rows of logits. Bit i % 8 of a mask's byte i // 8 allows token i."""
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    for slab, bits in zip(rows.split(_SLAB_ROWS), masks.split(_SLAB_ROWS), strict=True):
        allowed = (bits[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
        logits[slab] = logits[slab].masked_fill_(allowed == 0, forbidden)


def apply_bias(logits: Tensor, first_id: int, rows: LogitRows, staging: Staging) -> None:
    """The logits may be a shard of the vocabulary, whose column 0 is token `first_id`."""
    ids = range(first_id, first_id + logits.shape[1])
    biases: dict[int, float] = {}  # by cell of the logits
    bans: list[tuple[int, int, int]] = []  # row, cell, and the position from which it is lifted
    for index in rows.where(lambda sampling: sampling.logit_bias or sampling.min_tokens):
        sequence = rows.sequences[index]
        sampling = sequence.sampling
        min_len = sequence.num_prompt_tokens + sampling.min_tokens
        banned = sampling.stop_token_ids if len(sequence.token_ids) < min_len else ()
        for row in rows.of(index):
            origin = row * len(ids) - first_id
            biases |= {origin + token: bias for token, bias in sampling.logit_bias if token in ids}
            bans += [(row, origin + token, min_len) for token in banned if token in ids]
    if biases:
        cells = staging.upload(np.fromiter(biases, np.int64))
        logits.view(-1).index_add_(
            0, cells, staging.upload(np.fromiter(biases.values(), np.float32))
        )
    if bans:  # while a head drafts, only the device knows a row's position
        own_rows, cells, min_lens = staging.upload(np.array(bans).T.copy())
        is_early = rows.positions[own_rows] < min_lens
        logits.view(-1).index_add_(0, cells, torch.where(is_early, -torch.inf, 0.0))
