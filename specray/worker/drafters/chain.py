"""Drafts one position after another, by a head or by a draft model.

Each pass follows the best token of the pass before. Its other choices make the draft a tree.
"""

from collections import abc, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specray.models.parallel import Group
from specray.protocol.drafts import Distribution, Draft, DraftOrder, confidence_bin
from specray.worker.batch import Inputs, Segments
from specray.worker.drafters.base import Drafter
from specray.worker.drafters.choices import NUM_RANKED, Choices, build_draft, read_choices
from specray.worker.drafters.ranker import Ranker
from specray.worker.grammar import Constraint, allow_all
from specray.worker.logit_bias import apply_masks
from specray.worker.logit_rows import LogitRows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.sequence import Sequence

# The logit of a token that the grammar forbids. It is finite, so that a head whose vocabulary has
# no allowed token still has a distribution.
_FORBIDDEN = -1e4


class _Launched(NamedTuple):
    """A pass whose logits have yet to be sampled."""

    owners: list[int]  # the index of each row's order
    inputs: Inputs
    logits: Tensor
    rows: LogitRows


@dataclass
class _Pass:
    """What one pass leaves on the device, for its R rows."""

    owners: list[int]  # the index of each row's order
    ids: Tensor  # [R, n]; the drafted token is the first
    scores: Tensor  # [R, n], or under `rejection` the probabilities of `sampled_from`
    sampled_from: Tensor | None = None  # [R, n]
    confidences: Tensor | None = None  # [R] in the drafted tokens, if the head gives them

    @cached_property
    def choices(self) -> dict[int, Choices]:
        """By owner. It waits for the device."""
        if self.sampled_from is None:
            rows = read_choices(self.scores, self.ids, self.confidences)
        else:
            rows = [Choices(ids, []) for ids in self.ids.tolist()]
        return dict(zip(self.owners, rows, strict=True))


class ChainDrafter(Drafter):
    """Tokens stay on the device from pass to pass, unless an order may stop early or has a grammar.

    `constraints` are by seq_id, and must have seen all committed tokens.
    """

    def __init__(self, runner: Runner, name: str, constraints: Mapping[int, Constraint]) -> None:
        self.runner = runner
        self._name = name
        self._constraints = constraints
        self._reads_draft = not runner.settings.head or runner.settings.head.reads_draft
        self._sampler = Sampler(runner.model, runner.table, Group())  # it is given whole rows
        self.ranker = Ranker(runner, self._sampler)

    def draft(self, orders: abc.Sequence[DraftOrder]) -> Callable[[], list[Draft]]:
        """After a verdict, all of a request's tokens but the last are computed."""
        return self._launch(orders, [1] * len(orders))

    def _launch(
        self, orders: abc.Sequence[DraftOrder], num_read: list[int]
    ) -> Callable[[], list[Draft]]:
        """The first pass computes `num_read` committed tokens for each order."""
        runner = self.runner
        sequences = [runner.table.sequences[order.seq_id] for order in orders]
        lengths = [order.num_tokens for order in orders]
        survivals = {index: 1.0 for index, order in enumerate(orders) if order.min_survivals}
        launched = self._launch_passes(sequences, num_read, lengths)
        is_common = runner.graphs and any(lengths) and not (survivals or runner.settings.rejection)
        if is_common and not any(sequence.sampling.grammar for sequence in sequences):
            return self._rank_in_graphs(orders, sequences, launched)
        passes: list[_Pass] = []
        for depth, (owners, inputs, logits, rows) in enumerate(launched):
            self._follow_grammars(logits, rows, owners, passes)
            confidences = runner.draft_confidences(depth, inputs)
            passes.append(self._sample(logits, rows, owners, confidences))
            runner.model.ops.set_nodes(runner.table.tensors, inputs.batch, passes[-1].ids, depth)
            if survivals:
                _stop_unsure(passes[-1], depth + 1, orders, survivals, lengths)
        return partial(self._read, orders, sequences, passes)

    def _launch_passes(
        self, sequences: list[Sequence], num_read: list[int], lengths: list[int]
    ) -> Iterator[_Launched]:
        """Before it takes the next pass, the caller sets the new nodes, and may cut `lengths`."""
        rows = [sequence.row for sequence in sequences]
        self.runner.table.write_chains(rows)
        wanted = [int(length > 0) for length in lengths]
        inputs, logits = self.runner.draft(0, Segments(rows, [0] * len(rows), num_read, wanted))
        self._after_reading(inputs, sequences, num_read)
        logit_rows, depth = LogitRows(sequences, wanted, inputs.batch), 0
        active = [index for index, is_wanted in enumerate(wanted) if is_wanted]
        while active:
            yield _Launched(active, inputs, logits, logit_rows)
            depth += 1
            if active := [index for index in active if lengths[index] > depth]:
                own_rows, own_read = [rows[i] for i in active], [num_read[i] for i in active]
                segments = self._segments(own_rows, own_read, depth)
                inputs, logits = self.runner.draft(depth, segments)
                own = [sequences[index] for index in active]
                logit_rows = LogitRows(own, segments.num_logits, inputs.batch)

    def _rank_in_graphs(
        self,
        orders: abc.Sequence[DraftOrder],
        sequences: list[Sequence],
        launched: Iterator[_Launched],
    ) -> Callable[[], list[Draft]]:
        self.ranker.start()
        owners = []  # by pass
        for each in launched:
            self.ranker.rank(each.inputs, each.logits, each.rows)
            owners.append(each.owners)
        wait = self.ranker.download(len(owners), len(owners[0]))

        def read() -> list[Draft]:
            passes = (dict(zip(*each, strict=False)) for each in zip(owners, wait(), strict=True))
            return list(self._build_drafts(orders, sequences, passes).values())

        return read

    def _after_reading(
        self, inputs: Inputs, sequences: list[Sequence], num_read: list[int]
    ) -> None:
        """The first pass has been launched."""

    def _segments(self, rows: list[int], num_read: list[int], depth: int) -> Segments:
        """For the pass that follows `depth` nodes."""
        ones = [1] * len(rows)
        return Segments(rows, [count + depth - 1 for count in num_read], ones, ones)

    def _follow_grammars(
        self, logits: Tensor, rows: LogitRows, owners: list[int], passes: list[_Pass]
    ) -> None:
        if not (indexes := rows.where(lambda sampling: sampling.grammar)):
            return
        masks, masked = allow_all(len(indexes), logits.shape[1]), [rows.starts[i] for i in indexes]
        for mask, index, row in zip(masks, indexes, masked, strict=True):
            if constraint := self._constraints.get(rows.sequences[index].seq_id):
                drafted = [each.choices[owners[row]].token_ids[0] for each in passes]
                mask[:] = constraint.mask_after(drafted)
        group, upload = self.runner.model.group, self.runner.staging.upload
        on_device = upload(masks)
        if group.size > 1:  # only rank 0 has matchers, and all ranks must draft alike
            on_device = group.gather(on_device)[0]
        apply_masks(logits, upload(np.array(masked)), on_device, _FORBIDDEN)

    def _sample(
        self, logits: Tensor, rows: LogitRows, owners: list[int], confidences: Tensor | None
    ) -> _Pass:
        if self.runner.settings.rejection:
            token_ids, (ids, probs) = self._sampler.sample_from_top(logits, rows)
            return _Pass(owners, token_ids[:, None], probs, ids)
        scores, ids = self._sampler.top_candidates(logits, rows, NUM_RANKED)
        return _Pass(owners, ids, scores, None, confidences)

    def _read(
        self, orders: abc.Sequence[DraftOrder], sequences: list[Sequence], passes: list[_Pass]
    ) -> list[Draft]:
        if not passes:
            self.runner.synchronize()
        drafts = self._build_drafts(orders, sequences, (each.choices for each in passes))
        distributions: dict[int, list[Distribution]] = defaultdict(list)  # by owner
        for each in passes:
            if each.sampled_from is None:
                continue
            rows = zip(each.owners, each.sampled_from.tolist(), each.scores.tolist(), strict=True)
            for owner, *own in rows:
                if sequences[owner].sampling.temperature:  # a greedy target just compares tokens
                    distributions[owner].append(Distribution(*own))
        for owner, sampled_from in distributions.items():
            drafts[owner] = drafts[owner]._replace(distributions=sampled_from)
        return list(drafts.values())

    def _build_drafts(
        self,
        orders: abc.Sequence[DraftOrder],
        sequences: list[Sequence],
        passes: abc.Iterable[dict[int, Choices]],
    ) -> dict[int, Draft]:
        """Both each pass's choices and the result are by owner."""
        positions: dict[int, list[Choices]] = defaultdict(list)
        for each in passes:
            for owner, choices in each.items():
                positions[owner].append(choices)
        return {
            owner: build_draft(
                orders[owner], len(sequences[owner].token_ids), own, self._name, self._reads_draft
            )
            for owner, own in positions.items()
        }


def _stop_unsure(
    last: _Pass,
    depth: int,
    orders: abc.Sequence[DraftOrder],
    survivals: dict[int, float],  # of the orders that may stop early
    lengths: list[int],
) -> None:
    """Update `survivals` by the last pass, and end at `depth` the drafts that are too unlikely."""
    for index, choices in last.choices.items():
        if lengths[index] > depth and index in survivals:
            order = orders[index]
            survivals[index] *= order.chances.best[confidence_bin(choices.confidences[0])]
            if survivals[index] < order.min_survivals[depth - 1]:
                lengths[index] = depth
