"""Drafts a chain with one pass for each token, by a head or by a draft model."""

import math
from collections import abc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from specray.models.parallel import Group
from specray.protocol.drafts import Distribution, Draft, DraftOrder, confidence_bin
from specray.worker.batch import Inputs, Segment
from specray.worker.drafters.base import Drafter
from specray.worker.logit_rows import LogitRows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.sequence import Sequence


class _Pass(NamedTuple):
    """What one pass leaves on the device, for its R rows."""

    owners: list[int]  # the index of each row's order
    ids: Tensor  # [R, n]; the drafted token is the first
    scores: Tensor  # [R, n], or under `rejection` the probabilities of `sampled_from`
    sampled_from: Tensor | None = None  # [R, n]


class ChainDrafter(Drafter):
    """Tokens stay on the device from pass to pass. Only an order that may stop early is read."""

    def __init__(self, runner: Runner, name: str) -> None:
        self.runner = runner
        self._name = name
        self._sampler = Sampler(runner.model, runner.table, Group())  # it is given whole rows

    def draft(self, orders: abc.Sequence[DraftOrder]) -> Callable[[], list[Draft]]:
        """After a verdict, all of a request's tokens but the last are computed."""
        return self._launch(orders, [1] * len(orders))

    def _launch(
        self, orders: abc.Sequence[DraftOrder], num_read: list[int]
    ) -> Callable[[], list[Draft]]:
        """The first pass computes `num_read` committed tokens for each order."""
        table = self.runner.table
        sequences = [table.sequences[order.seq_id] for order in orders]
        segments = []
        for sequence, order, count in zip(sequences, orders, num_read, strict=True):
            table.write_parents(sequence.row)
            segments.append(Segment(sequence.row, 0, count, min(order.num_tokens, 1)))
        inputs, logits = self.runner.draft(0, segments)
        self._after_reading(inputs, segments)
        rows = LogitRows(sequences, segments, inputs.batch)
        active = [index for index, order in enumerate(orders) if order.num_tokens]
        passes: list[_Pass] = []
        survivals = [1.0] * len(orders)
        while active:
            passes.append(self._sample(logits, rows, active))
            depth = len(passes)
            table.tensors.draft_ids[rows.owners, depth - 1] = passes[-1].ids[:, 0]
            active = _still_drafting(passes[-1], depth, orders, survivals)
            if active:
                segments = [self._segment(sequences[i].row, num_read[i], depth) for i in active]
                inputs, logits = self.runner.draft(depth, segments)
                rows = LogitRows([sequences[i] for i in active], segments, inputs.batch)
        return partial(self._read, sequences, passes)

    def _after_reading(self, inputs: Inputs, segments: list[Segment]) -> None:
        """The first pass has been launched."""

    def _segment(self, row: int, num_read: int, depth: int) -> Segment:
        """For the pass that follows `depth` nodes."""
        return Segment(row, num_read + depth - 1, 1, 1)

    def _sample(self, logits: Tensor, rows: LogitRows, owners: list[int]) -> _Pass:
        if self.runner.settings.rejection:
            token_ids, (ids, probs) = self._sampler.sample_from_top(logits, rows)
            return _Pass(owners, token_ids[:, None], probs, ids)
        scores, ids = self._sampler.top_candidates(logits, rows, 2)
        return _Pass(owners, ids, scores)

    def _read(self, sequences: list[Sequence], passes: list[_Pass]) -> list[Draft]:
        if not passes:
            self.runner.synchronize()
        token_ids: list[list[int]] = [[] for _ in sequences]
        confidences: list[list[float]] = [[] for _ in sequences]
        distributions: list[list[Distribution]] = [[] for _ in sequences]
        for owners, ids, scores, sampled_from in passes:
            for owner, own_ids in zip(owners, ids.tolist(), strict=True):
                token_ids[owner].append(own_ids[0])
            if sampled_from is None:
                for owner, (best, second) in zip(owners, scores.tolist(), strict=True):
                    confidences[owner].append(confidence(best - second))
                continue
            for owner, *own in zip(owners, sampled_from.tolist(), scores.tolist(), strict=True):
                if sequences[owner].sampling.temperature:  # a greedy target just compares tokens
                    distributions[owner].append(Distribution(*own))
        return [
            Draft(sequence.seq_id, len(sequence.token_ids), ids, sure, self._name, (), sources)
            for sequence, ids, sure, sources in zip(
                sequences, token_ids, confidences, distributions, strict=True
            )
            if ids
        ]


def _still_drafting(
    last: _Pass, depth: int, orders: abc.Sequence[DraftOrder], survivals: list[float]
) -> list[int]:
    """The orders that want more than `depth` tokens. It updates `survivals`."""
    active, scores = [], None
    for row, index in enumerate(last.owners):
        _, num_tokens, min_survivals, chances, _ = orders[index]
        if num_tokens > depth and min_survivals:
            scores = scores or last.scores.tolist()
            survivals[index] *= chances[confidence_bin(confidence(scores[row][0] - scores[row][1]))]
        if num_tokens > depth and (
            not min_survivals or survivals[index] >= min_survivals[depth - 1]
        ):
            active.append(index)
    return active


def confidence(margin: float) -> float:
    """From the best token's lead in logits. It is a first estimate, which calibration corrects."""
    return 0.3 + 0.7 * math.tanh(margin / 3) if margin > 0 else 0.3
