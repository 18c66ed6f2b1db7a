"""Logits to tokens. Target and drafter share this code, so that they shape logits alike."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specray.engine.messages import Distribution, Sampling
from specray.models.decoder import Decoder
from specray.models.parallel import Group
from specray.worker.penalties import apply_bias, apply_masks, apply_penalties
from specray.worker.rows import Rows, Stream
from specray.worker.staging import Staging

DRAFT_TOP_K = 32  # a `rejection` drafter samples from this many tokens, and sends them all
_MAX_EXCHANGED = 256  # the largest top-k for which ranks exchange candidates, not all logits


class Sampler:
    """Takes this rank's columns of the logits, and overwrites them. It never waits for a GPU."""

    def __init__(self, model: Decoder, staging: Staging, group: Group | None = None) -> None:
        self._ops = model.ops
        self._group = group or model.group
        self._staging = staging
        self._vocab_size = model.spec.vocab_size
        self._first_id = self._group.share(self._vocab_size).start

    def sample(
        self,
        logits: Tensor,
        rows: Rows,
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
            apply_masks(logits, masks, self._staging)
        temperature = self._shape(logits, first_id, rows)
        if drafted:
            self._reject(logits, rows, temperature, drafted)
        scores, ids = self._ops.sample(
            logits, temperature, self._keys(rows, Stream.TOKEN), first_id
        )
        if constrained and self._group.rank:
            scores.fill_(-torch.inf)
        return self._group.best(scores, ids)

    def rank(self, logits: Tensor, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
        """[R, count] scores and ids, in the order in which the target's noise would pick them.

        The scores are scaled like logits, so that a lead means the same at any temperature.
        """
        temperature, keys = self._shape(logits, 0, rows), self._keys(rows, Stream.TOKEN)
        picks = [self._ops.sample(logits, temperature, keys, 0)]
        while len(picks) < count:
            logits.scatter_(1, picks[-1][1][:, None].long(), -torch.inf)
            picks.append(self._ops.sample(logits, temperature, keys, 0))
        scores, ids = (torch.stack(column, dim=1) for column in zip(*picks, strict=True))
        return scores * temperature.where(temperature > 0, 1)[:, None], ids

    def sample_from_top(self, logits: Tensor, rows: Rows) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """[R] tokens for the `rejection` rule, and the [R, n] ids and probabilities behind them."""
        temperature = self._shape(logits, 0, rows)
        top, ids = logits.topk(min(DRAFT_TOP_K, logits.shape[1]))
        _, column = self._ops.sample(top, temperature, self._keys(rows, Stream.DRAFT), 0)
        probs = (top / temperature.where(temperature > 0, 1)[:, None]).softmax(dim=1)
        return ids.gather(1, column[:, None].long())[:, 0].int(), (ids, probs)

    def gather(self, logits: Tensor) -> Tensor:
        """[R, V] from each rank's columns."""
        return self._group.gather_columns(logits, self._vocab_size)

    def _shape(self, logits: Tensor, first_id: int, rows: Rows) -> Tensor:
        """Apply all that a request asks for, but the temperatures, which are returned."""
        upload = self._staging.upload
        apply_bias(logits, first_id, rows, self._staging)
        apply_penalties(logits, first_id, rows, self._staging)
        temperature = upload(rows.setting("temperature"))
        if rows.where(_truncates):
            top_k = upload(rows.setting("top_k", np.int32))
            top_p, min_p = upload(rows.setting("top_p")), upload(rows.setting("min_p"))
            if logits.shape[1] == self._vocab_size:
                self._ops.truncate(logits, temperature, top_k, top_p, min_p)
            else:
                count = max(rows.sequences[i].sampling.top_k for i in rows.where(_truncates))
                self._truncate_shard(logits, max(count, 1), temperature, top_k, top_p, min_p)
        return temperature

    def _needs_all_logits(self, sampling: Sampling) -> bool:
        """Top-k, and top-p after it, need only each rank's best k; min-p only the very best."""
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

    def _keys(self, rows: Rows, stream: Stream) -> Tensor:
        if not rows.where(lambda sampling: sampling.temperature):
            return torch.empty(len(rows), dtype=torch.int64, device=self._ops.device)
        return self._staging.upload(rows.keys(stream))

    def _reject(
        self,
        logits: Tensor,
        rows: Rows,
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
        self._ops.reject(logits, temperature, self._keys(rows, Stream.ACCEPT), *draft)


def _truncates(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)
