"""Logits to tokens. Target and drafter share this code, so that they treat logits alike."""

from enum import Enum, auto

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
from specray_kernels import Batch
from specray_kernels.noise import derive_key_tensors

DRAFT_TOP_K = 32  # a `rejection` drafter samples from this many tokens, and sends them all
_MAX_EXCHANGED = 256  # the largest top-k for which ranks exchange candidates, not all logits


class Truncation(Enum):
    """Where a batch finds the cutoffs of top-k, top-p and min-p."""

    NONE = auto()
    CANDIDATES = auto()  # among each rank's best logits
    WHOLE_ROWS = auto()


class Sampler:
    """Takes this rank's columns of the logits, and overwrites them. It never waits for a GPU."""

    def __init__(
        self, model: Model, table: RequestTable, group: Group, batch_invariant: bool = False
    ) -> None:
        self._ops = model.ops
        self._group = group
        self._table = table
        self._staging = table.staging
        self._vocab_size = model.spec.vocab_size
        self._first_id = self._group.share(self._vocab_size).start
        self._most_candidates = min(_MAX_EXCHANGED, self._vocab_size // group.size)
        self.truncations = [Truncation.NONE, Truncation.WHOLE_ROWS]  # that a batch may need
        if group.size > 1 and not batch_invariant:
            self.truncations.append(Truncation.CANDIDATES)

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
        if drafted or constrained or self.choose_truncation(rows) is Truncation.WHOLE_ROWS:
            logits, first_id = self.gather(logits), 0
        if masks:
            masked = self._staging.upload(np.fromiter(masks, np.int64))
            apply_masks(logits, masked, self._staging.upload(np.stack(list(masks.values()))))
        temperature = self._process(logits, rows)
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
        return self._ops.rank(logits, self._process(logits, rows), rows.keys, count)

    def sample_from_top(
        self, logits: Tensor, rows: LogitRows
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """[R] tokens for the `rejection` rule, and the [R, n] ids and probabilities behind them."""
        temperature = self._process(logits, rows)
        top, ids = logits.topk(min(DRAFT_TOP_K, logits.shape[1]))
        _, column = self._ops.sample(top, temperature, self._keys(rows, NoiseStream.DRAFT), 0)
        probs = (top / temperature.where(temperature > 0, 1)[:, None]).softmax(dim=1)
        return ids.gather(1, column[:, None].long())[:, 0].int(), (ids, probs)

    def choose_truncation(self, rows: LogitRows) -> Truncation:
        """The two ways round differently, so under batch invariance there is only one."""
        if not rows.where(truncates):
            return Truncation.NONE
        if Truncation.CANDIDATES not in self.truncations or rows.where(self._needs_all_logits):
            return Truncation.WHOLE_ROWS
        return Truncation.CANDIDATES

    def adjust(self, logits: Tensor, rows: LogitRows) -> None:
        """Apply biases and penalties, which the two methods below leave out."""
        first_id = 0 if logits.shape[1] == self._vocab_size else self._first_id
        apply_bias(logits, first_id, rows, self._staging)
        if rows.where(has_penalties):
            self._ops.penalize(logits, first_id, self._table.tensors, rows.batch)

    def sample_batch(self, logits: Tensor, batch: Batch, truncation: Truncation) -> Tensor:
        """`sample` for a graph: it takes the padding too, and all settings from the device."""
        first_id = self._first_id
        if truncation is Truncation.WHOLE_ROWS:
            logits, first_id = self.gather(logits), 0
        if truncation is not Truncation.NONE:
            self._truncate(logits, batch.temperature, batch.logit_owners, self._most_candidates)
        return self._group.best(*self._ops.sample(logits, batch.temperature, batch.keys, first_id))

    def rank_batch(
        self, logits: Tensor, batch: Batch, truncation: Truncation, count: int
    ) -> tuple[Tensor, Tensor]:
        """`top_candidates` for a graph. The logits may leave out padding rows."""
        rows = slice(len(logits))
        if truncation is not Truncation.NONE:
            self._truncate(logits, batch.temperature[rows], batch.logit_owners[rows])
        return self._ops.rank(logits, batch.temperature[rows], batch.keys[rows], count)

    def gather(self, logits: Tensor) -> Tensor:
        """[R, V] from each rank's columns."""
        return self._group.gather_columns(logits, self._vocab_size)

    def _process(self, logits: Tensor, rows: LogitRows) -> Tensor:
        """Apply all that a request asks for, but the temperatures, which are returned."""
        if rows.processed:
            self.adjust(logits, rows)
            if top_ks := [rows.sequences[i].sampling.top_k for i in rows.where(truncates)]:
                self._truncate(logits, rows.temperature, rows.owners, max(1, *top_ks))
        return rows.temperature

    def _truncate(
        self, logits: Tensor, temperature: Tensor, owners: Tensor, num_candidates: int = 0
    ) -> None:
        settings = self._table.top_k, self._table.top_p, self._table.min_p
        top_k, top_p, min_p = (each.index_select(0, owners) for each in settings)
        if logits.shape[1] == self._vocab_size:
            self._ops.truncate(logits, temperature, top_k, top_p, min_p)
        else:
            self._truncate_shard(logits, num_candidates, temperature, top_k, top_p, min_p)

    def _needs_all_logits(self, sampling: Sampling) -> bool:
        """Top-k, and top-p after it, need only each rank's best k; min-p only the very best."""
        if sampling.temperature and sampling.top_k:
            return sampling.top_k > self._most_candidates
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
