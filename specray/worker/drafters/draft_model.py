"""A draft model on its actor: it catches up with the committed tokens, and then drafts.

Unlike a rank, it manages its own blocks, with the engine's cache manager.
"""

from collections import abc
from collections.abc import Callable
from contextlib import suppress
from operator import itemgetter

import numpy as np

from specray.engine.block_table import RequestBlocks
from specray.engine.cache_manager import CacheManager
from specray.errors import InvalidRequestError
from specray.protocol.drafts import MAX_NODES, Draft, DraftOrder
from specray.protocol.plans import DraftPlan, Result
from specray.worker.batch import Inputs, Segments
from specray.worker.checks.graphs import check_graphs
from specray.worker.drafters.ahead import draft_ahead
from specray.worker.drafters.chain import ChainDrafter
from specray.worker.grammar import Constraint, Grammars
from specray.worker.runner import Runner
from specray.worker.sequence import Sequence
from specray.worker.warm_up import drafter_warm_up

_Resident = tuple[int, DraftOrder, Sequence, RequestBlocks]  # the first is its tokens to read


class DraftModel(ChainDrafter):
    def __init__(self, runner: Runner) -> None:
        self.grammars = Grammars(runner.model.spec)
        self._constraints: dict[int, Constraint] = {}  # by seq_id
        super().__init__(runner, "draft", self._constraints)
        self.cache = CacheManager(runner.num_blocks, runner.settings.block_size)
        self.blocks: dict[int, RequestBlocks] = {}  # by seq_id; without blocks if preempted
        self._sequences = runner.table.sequences
        self._guesses: dict[int, abc.Sequence[int]] = {}  # nodes whose KV follows the tokens'
        self._unsettled: list[tuple[Sequence, int]] = []  # with the tokens that the last plan read
        self._drafts: list[Draft] = []  # of the last plan, until it is settled
        runner.set_epilogues((), self.ranker.epilogues)
        if runner.settings.checks_at_start:
            check_graphs(runner, verifies=False)
        for plan in drafter_warm_up(runner):
            self.execute(plan)

    def execute(self, plan: DraftPlan) -> Result:
        with self.runner.step():
            return self._execute(plan)

    def _execute(self, plan: DraftPlan) -> Result:
        table = self.runner.table
        self.settle()
        table.staging.reset()
        for seq_id in plan.released:
            self._preempt(seq_id)
            table.remove(seq_id)
            del self.blocks[seq_id]
            self._constraints.pop(seq_id, None)
        for admission in plan.admitted:
            table.add(admission)
            self.blocks[admission.seq_id] = RequestBlocks(admission.cache_salt, admission.seq_id)
            if admission.sampling.grammar:
                with suppress(InvalidRequestError):  # its tokenizer may not suit; it drafts anyway
                    self._constraints[admission.seq_id] = self.grammars.start(admission)
        for seq_id, token_ids in plan.committed:
            self._commit(self._sequences[seq_id], token_ids)
        if plan.num_branches:
            return Result((), self._draft_ahead(plan.orders, plan.num_branches))
        self._drafts = self.draft(plan.orders)()
        return Result((), self._drafts)

    def draft(self, orders: abc.Sequence[DraftOrder]) -> Callable[[], list[Draft]]:
        """A request that the step's budget or a snapshot leaves behind gets no draft yet."""
        budget, fitted, num_read = self.runner.settings.max_num_batched_tokens, [], []
        # Later passes of a recurrent model hold the whole draft, and must fit the budget too.
        longest = budget // len(orders) if self.runner.is_recurrent and orders else MAX_NODES
        for num_uncomputed, order, sequence, blocks in self._resident(orders):
            count, length = num_uncomputed, min(order.num_tokens, longest)
            self.cache.snapshot(blocks, sequence.num_computed)
            most = min([budget, *(at - sequence.num_computed for at in blocks.snapshot_points)])
            if count > most:
                count, length = most, 0
            # The last draft token needs no slot: nothing is computed from it.
            end = sequence.num_computed + count - 1
            if not self.cache.grow(blocks, end + length):
                length = self.cache.capacity(blocks) - end
                self.cache.grow(blocks, end + length)
            if count:
                fitted.append(order.at_most(length))
                num_read.append(count)
                self._unsettled.append((sequence, count))
                budget -= count
        self.runner.apply_blocks(self.cache.take_updates(), self.cache.take_copies())
        return self._launch(fitted, num_read) if fitted else lambda: []

    def settle(self) -> None:
        """The last plan's bookkeeping. Its drafts need not wait for it, but the next plan must."""
        for sequence, num_read in self._unsettled:
            sequence.num_computed += num_read
            self.cache.commit(
                self.blocks[sequence.seq_id], sequence.token_ids, sequence.num_computed
            )
            if self.runner.is_recurrent:  # its state stays before the last token
                sequence.num_computed = min(sequence.num_computed, len(sequence.token_ids) - 1)
        if not self.runner.is_recurrent:
            for draft in self._drafts:
                self._guesses[draft.seq_id] = draft.as_chain().token_ids[:-1]
        self._unsettled, self._drafts = [], []

    def _draft_ahead(self, orders: abc.Sequence[DraftOrder], num_branches: int) -> list[Draft]:
        """The branches are a tree, which a recurrent model cannot compute."""
        if self.runner.is_recurrent:
            return []
        budget = most = self.runner.settings.max_num_batched_tokens
        fitted = []
        for num_uncomputed, order, sequence, blocks in self._resident(orders):
            end = len(sequence.token_ids) + len(order.assumed)
            room = min(MAX_NODES - len(order.assumed), self.cache.capacity(blocks) - end)
            count = min(num_branches, most // len(orders), room // order.num_tokens)
            if count > 0 and end - sequence.num_computed <= budget:
                self.cache.grow(blocks, end + count * order.num_tokens)
                fitted.append((order, count))
                budget -= end - sequence.num_computed
                self._unsettled.append((sequence, num_uncomputed))
                self._guesses[order.seq_id] = order.assumed
        self.runner.apply_blocks(self.cache.take_updates(), self.cache.take_copies())
        return draft_ahead(self.runner, self._sampler, fitted) if fitted else []

    def _commit(self, sequence: Sequence, token_ids: list[int]) -> None:
        """Keep the KV of the guesses that came true, but leave one token to get logits from."""
        num_computed, guesses = sequence.num_computed, self._guesses.pop(sequence.seq_id, ())
        for guess, token_id in zip(guesses, token_ids, strict=False):
            if guess != token_id:
                break
            num_computed += 1
        self.runner.table.append(sequence, token_ids)
        if constraint := self._constraints.get(sequence.seq_id):
            constraint.commit(token_ids)
        sequence.num_computed = num_computed - (num_computed == len(sequence.token_ids))

    def _after_reading(
        self, inputs: Inputs, sequences: list[Sequence], num_read: list[int]
    ) -> None:
        if self.runner.is_recurrent:
            num_kept = np.zeros(len(inputs.batch.rows), np.int32)
            before_last = [sequence.num_uncomputed - 1 for sequence in sequences]
            num_kept[: len(sequences)] = np.minimum(num_read, before_last)
            self.runner.commit_states(inputs, self.runner.staging.upload(num_kept))

    def _segments(self, rows: list[int], num_read: list[int], depth: int) -> Segments:
        """A recurrent state cannot be rewound, so each pass starts again from the last token."""
        if not self.runner.is_recurrent:
            return super()._segments(rows, num_read, depth)
        offsets = [count - 1 for count in num_read]
        return Segments(rows, offsets, [depth + 1] * len(rows), [1] * len(rows))

    def _resident(self, orders: abc.Sequence[DraftOrder]) -> list[_Resident]:
        """Those that have or can get blocks. The ones with the fewest tokens to read come first, so
        that a long prompt costs no other request its draft."""
        resident = []
        for order in orders:
            sequence, blocks = self._sequences[order.seq_id], self.blocks[order.seq_id]
            length = len(sequence.token_ids)
            if length <= blocks.num_slots or self._make_room(sequence, orders):
                resident.append((length - sequence.num_computed, order, sequence, blocks))
        self.runner.table.write_lengths([each[2] for each in resident])
        return sorted(resident, key=itemgetter(0))

    def _make_room(self, sequence: Sequence, orders: abc.Sequence[DraftOrder]) -> bool:
        """If need be, preempt requests that this plan does not name, the newest first."""
        blocks = self.blocks[sequence.seq_id]
        budget = self.runner.settings.max_num_batched_tokens
        while True:
            if not blocks.num_slots:
                sequence.num_computed = self.cache.admit(blocks, sequence.token_ids) or 0
            needed = min(len(sequence.token_ids), sequence.num_computed + budget)
            if blocks.num_slots and self.cache.grow(blocks, needed):
                return True
            named = {order.seq_id for order in orders}
            others = [i for i, each in self.blocks.items() if each.num_slots and i not in named]
            if not others:
                return False
            self._preempt(others[-1])

    def _preempt(self, seq_id: int) -> None:
        self.cache.release(self.blocks[seq_id])
        self._guesses.pop(seq_id, None)
