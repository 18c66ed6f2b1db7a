"""Logits to tokens. Target and drafter share this code, so that they treat logits alike."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specray.models.base import Model
from specray.models.parallel import Group
from specray.protocol.drafts import Distribution
from specray.protocol.jobs import Sampling
from specray.worker.logit_bias import apply_bias, apply_masks
from specray.worker.logit_rows import LogitRows
from specray.worker.request_table import NoiseStream, RequestTable
from specray.worker.sequence import has_penalties, truncates
from specray_kernels.noise import derive_key_tensors

DRAFT_TOP_K = 32  # a `rejection` drafter samples from this many tokens, and sends them all
_MAX_EXCHANGED = 256  # the largest top-k for which ranks exchange candidates, not all logits


class Sampler:
    """Takes this rank's columns of the logits, and overwrites them. It never waits for a GPU."""

    def __init__(
        self, model: Model, table: RequestTable, group: Group, batch_invariant: bool = False
    ) -> None:
        self._ops = model.ops
        self._group = group
        self._batch_invariant = batch_invariant
        self._table = table
        self._staging = table.staging
        self._vocab_size = model.spec.vocab_size
        self._first_id = self._group.share(self._vocab_size).start

    def sample(
        self,
        logits: Tensor,
        rows: LogitRows,
        drafted: dict[int, tuple[int, Distribution]] | None = None,
        masks: dict[int, NDArray[np.uint8]] | None = None,
    ) -> Tensor:
        """[R] tokens, the same on every rank.

        `drafted` gives, by row, a draft token and what it was sampled from. Those rows follow the
        `rejection` rule, and yield their draft token exactly if they accept it. `masks` gives, by
        row, a bit for each allowed token; only rank 0 has them.
        """
        first_id, constrained = self._first_id, rows.where(lambda sampling: sampling.grammar)
        if drafted or constrained or rows.where(self._needs_all_logits):
            logits, first_id = self.gather(logits), 0
        if masks:
            masked = self._staging.upload(np.fromiter(masks, np.int64))
            apply_masks(logits, masked, self._staging.upload(np.stack(list(masks.values()))))
        temperature = self._process(logits, first_id, rows)
        if drafted:
            self._reject(logits, rows, temperature, drafted)
        scores, ids = self._ops.sample(logits, temperature, rows.keys, first_id)
        if constrained and self._group.rank:
            scores.fill_(-torch.inf)
        return self._group.best(scores, ids)

    def top_candidates(self, logits: Tensor, rows: LogitRows, count: int) -> tuple[Tensor, Tensor]:
        """[R, count] scores and ids, in the order in which the target's noise would pick them.

        The scores are scaled like logits, so that a lead means the same at any temperature.
        """
        return self._ops.rank(logits, self._process(logits, 0, rows), rows.keys, count)

    def sample_from_top(
        self, logits: Tensor, rows: LogitRows
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """[R] tokens for the `rejection` rule, and the [R, n] ids and probabilities behind them."""
        temperature = self._process(logits, 0, rows)
        top, ids = logits.topk(min(DRAFT_TOP_K, logits.shape[1]))
        _, column = self._ops.sample(top, temperature, self._keys(rows, NoiseStream.DRAFT), 0)
        probs = (top / temperature.where(temperature > 0, 1)[:, None]).softmax(dim=1)
        return ids.gather(1, column[:, None].long())[:, 0].int(), (ids, probs)

    def gather(self, logits: Tensor) -> Tensor:
        """[R, V] from each rank's columns."""
        return self._group.gather_columns(logits, self._vocab_size)

    def _process(self, logits: Tensor, first_id: int, rows: LogitRows) -> Tensor:
        """Apply all that a request asks for, but the temperatures, which are returned."""
        temperature = rows.temperature
        if not rows.processed:
            return temperature
        table = self._table
        apply_bias(logits, first_id, rows, self._staging)
        if rows.where(has_penalties):
            self._ops.penalize(logits, first_id, table.tensors, rows.batch)
        if rows.where(truncates):
            settings = table.top_k, table.top_p, table.min_p
            top_k, top_p, min_p = (each.index_select(0, rows.owners) for each in settings)
            if logits.shape[1] == self._vocab_size:
                self._ops.truncate(logits, temperature, top_k, top_p, min_p)
            else:
                count = max(rows.sequences[i].sampling.top_k for i in rows.where(truncates))
                self._truncate_shard(logits, max(count, 1), temperature, top_k, top_p, min_p)
        return temperature

    def _needs_all_logits(self, sampling: Sampling) -> bool:
        """Top-k, and top-p after it, need only each rank's best k; min-p only the very best.

        But a batch takes one path, and the two round differently.
        """
        if self._batch_invariant:
            return truncates(sampling)
        if sampling.temperature and sampling.top_k:
            return sampling.top_k > min(_MAX_EXCHANGED, self._vocab_size // self._group.size)
        return sampling.temperature > 0 and sampling.top_p < 1

    def _truncate_shard(
        self,
        logits: Tensor,
        count: int,
        temperature: Tensor,
        top_k: Tensor,
        top_p: Tensor,
        min_p: Tensor,
    ) -> None:
        best = torch.cat(self._group.gather(logits.topk(count).values), dim=1)
        self._ops.truncate(best, temperature, top_k, top_p, min_p)
        lowest_kept = best.where(best > -torch.inf, torch.inf).amin(dim=1)
        cutoff = lowest_kept.where(top_k > 0, best.amax(dim=1) + temperature * min_p.log())
        logits.masked_fill_((logits < cutoff[:, None]) & (temperature[:, None] > 0), -torch.inf)

    def _keys(self, rows: LogitRows, stream: NoiseStream) -> Tensor:
        return derive_key_tensors(self._table.seeds[stream][rows.owners], rows.positions.long())

    def _reject(
        self,
        logits: Tensor,
        rows: LogitRows,
        temperature: Tensor,
        drafted: dict[int, tuple[int, Distribution]],
    ) -> None:
        width = len(next(iter(drafted.values()))[1].token_ids)
        tokens = np.full(len(rows), -1, np.int32)
        draft_ids = np.zeros((len(rows), width), np.int32)
        draft_probs = np.zeros((len(rows), width), np.float32)
        for row, (token, distribution) in drafted.items():
            tokens[row] = token
            draft_ids[row], draft_probs[row] = distribution
        draft = map(self._staging.upload, (tokens, draft_ids, draft_probs))
        self._ops.reject(logits, temperature, self._keys(rows, NoiseStream.ACCEPT), *draft)
