"""Drafts a chain with one pass for each token, by a head or by a draft model."""

import math
from collections import abc, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from torch import Tensor

from specray.models.parallel import Group
from specray.protocol.drafts import Distribution, Draft, DraftOrder, confidence_bin
from specray.worker.batch import Inputs, Segments
from specray.worker.drafters.base import Drafter
from specray.worker.logit_rows import LogitRows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.sequence import Sequence


@dataclass
class _Pass:
    """What one pass leaves on the device, for its R rows."""

    owners: list[int]  # the index of each row's order
    ids: Tensor  # [R, n]; the drafted token is the first
    scores: Tensor  # [R, n], or under `rejection` the probabilities of `sampled_from`
    sampled_from: Tensor | None = None  # [R, n]

    @cached_property
    def confidences(self) -> list[float]:
        """It waits for the device."""
        return [confidence(best - second) for best, second in self.scores.tolist()]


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
        table, ops = self.runner.table, self.runner.model.ops
        sequences = [table.sequences[order.seq_id] for order in orders]
        rows = [sequence.row for sequence in sequences]
        table.write_chains(rows)
        wanted = [int(order.num_tokens > 0) for order in orders]
        segments = Segments(rows, [0] * len(rows), num_read, wanted)
        inputs, logits = self.runner.draft(0, segments)
        self._after_reading(inputs, sequences, num_read)
        logit_rows = LogitRows(sequences, wanted, inputs.batch)
        active = [index for index, is_wanted in enumerate(wanted) if is_wanted]
        passes: list[_Pass] = []
        lengths = [order.num_tokens for order in orders]
        survivals = {index: 1.0 for index in active if orders[index].min_survivals}
        while active:
            passes.append(self._sample(logits, logit_rows, active))
            depth = len(passes)
            ops.set_nodes(table.tensors, inputs.batch, passes[-1].ids, depth - 1)
            if survivals:
                _stop_unsure(passes[-1], depth, orders, survivals, lengths)
            if active := [index for index in active if lengths[index] > depth]:
                own_rows, own_read = [rows[i] for i in active], [num_read[i] for i in active]
                segments = self._segments(own_rows, own_read, depth)
                inputs, logits = self.runner.draft(depth, segments)
                own = [sequences[index] for index in active]
                logit_rows = LogitRows(own, segments.num_logits, inputs.batch)
        return partial(self._read, sequences, passes)

    def _after_reading(
        self, inputs: Inputs, sequences: list[Sequence], num_read: list[int]
    ) -> None:
        """The first pass has been launched."""

    def _segments(self, rows: list[int], num_read: list[int], depth: int) -> Segments:
        """For the pass that follows `depth` nodes."""
        ones = [1] * len(rows)
        return Segments(rows, [count + depth - 1 for count in num_read], ones, ones)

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
        distributions: dict[int, list[Distribution]] = defaultdict(list)
        for each in passes:
            for owner, ids in zip(each.owners, each.ids.tolist(), strict=True):
                token_ids[owner].append(ids[0])
            if each.sampled_from is None:
                for owner, value in zip(each.owners, each.confidences, strict=True):
                    confidences[owner].append(value)
                continue
            rows = zip(each.owners, each.sampled_from.tolist(), each.scores.tolist(), strict=True)
            for owner, *own in rows:
                if sequences[owner].sampling.temperature:  # a greedy target just compares tokens
                    distributions[owner].append(Distribution(*own))
        name, drafts = self._name, []
        for owner, (sequence, ids) in enumerate(zip(sequences, token_ids, strict=True)):
            if ids:
                fields = confidences[owner], name, (), distributions.get(owner, ())
                drafts.append(Draft(sequence.seq_id, len(sequence.token_ids), ids, *fields))
        return drafts


def _stop_unsure(
    last: _Pass,
    depth: int,
    orders: abc.Sequence[DraftOrder],
    survivals: dict[int, float],  # of the orders that may stop early
    lengths: list[int],
) -> None:
    """Update `survivals` by the last pass, and end at `depth` the drafts that are too unlikely."""
    for index, value in zip(last.owners, last.confidences, strict=True):
        if lengths[index] > depth and index in survivals:
            _, _, min_survivals, chances, _ = orders[index]
            survivals[index] *= chances[confidence_bin(value)]
            if survivals[index] < min_survivals[depth - 1]:
                lengths[index] = depth


def confidence(margin: float) -> float:
    """From the best token's lead in logits. It is a first estimate, which calibration corrects."""
    return 0.3 + 0.7 * math.tanh(margin / 3) if margin > 0 else 0.3
