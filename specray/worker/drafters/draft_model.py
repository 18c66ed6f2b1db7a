"""A draft model on its actor: it catches up with the committed tokens, and then drafts.

Unlike a rank, it manages its own blocks, with the engine's cache manager.
"""

from collections import abc
from collections.abc import Callable

import numpy as np
import torch

from specray.engine.block_table import RequestBlocks
from specray.engine.cache_manager import CacheManager
from specray.protocol.drafts import MAX_NODES, Draft, DraftOrder
from specray.protocol.plans import DraftPlan, Result
from specray.worker.batch import Inputs, Segment
from specray.worker.drafters.ahead import draft_ahead
from specray.worker.drafters.chain import ChainDrafter
from specray.worker.runner import Runner
from specray.worker.sequence import Sequence
from specray.worker.warm_up import drafter_warm_up


class DraftModel(ChainDrafter):
    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, "draft")
        self.cache = CacheManager(runner.num_blocks, runner.settings.block_size)
        self.blocks: dict[int, RequestBlocks] = {}  # by seq_id; without blocks if preempted
        self._sequences = runner.table.sequences
        self._guesses: dict[int, abc.Sequence[int]] = {}  # nodes whose KV follows the tokens'
        for plan in drafter_warm_up(runner):
            self.execute(plan)

    @torch.inference_mode()
    def execute(self, plan: DraftPlan) -> Result:
        table = self.runner.table
        table.staging.reset()
        for seq_id in plan.released:
            self._preempt(seq_id)
            table.remove(seq_id)
            del self.blocks[seq_id]
        for admission in plan.admitted:
            table.add(admission)
            self.blocks[admission.seq_id] = RequestBlocks(admission.cache_salt, admission.seq_id)
        for seq_id, token_ids in plan.committed:
            self._commit(self._sequences[seq_id], token_ids)
        if plan.num_branches:
            return Result((), self._draft_ahead(plan.orders, plan.num_branches))
        return Result((), self.draft(plan.orders)())

    def draft(self, orders: abc.Sequence[DraftOrder]) -> Callable[[], list[Draft]]:
        """A request that the step's budget leaves behind gets no draft yet."""
        budget, fitted, num_read = self.runner.settings.max_num_batched_tokens, [], []
        # Later passes of a recurrent model hold the whole draft, and must fit the budget too.
        longest = budget // len(orders) if self.runner.is_recurrent and orders else MAX_NODES
        for sequence, order in self._resident(orders):
            blocks, count = self.blocks[order.seq_id], min(sequence.num_uncomputed, budget)
            length = min(order.num_tokens, longest) if count == sequence.num_uncomputed else 0
            end = sequence.num_computed + count
            # The last draft token needs no slot: nothing is computed from it.
            if end + length - 1 > blocks.num_slots:
                length = min(length, self.cache.capacity(blocks) - end + 1)
                self.cache.grow(blocks, end + length - 1)
            if count:
                fitted.append(
                    order if length == order.num_tokens else order._replace(num_tokens=length)
                )
                num_read.append(count)
                budget -= count
        self.runner.apply_blocks(self.cache.take_updates(), self.cache.take_copies())
        if not fitted:
            return lambda: []
        read = self._launch(fitted, num_read)

        def finish() -> list[Draft]:
            drafts = read()
            for order, count in zip(fitted, num_read, strict=True):
                self._advance(self._sequences[order.seq_id], count)
            self._guesses.update((draft.seq_id, draft.token_ids[:-1]) for draft in drafts)
            return drafts

        return finish

    def _draft_ahead(self, orders: abc.Sequence[DraftOrder], num_branches: int) -> list[Draft]:
        """The branches are a tree, which a recurrent model cannot compute."""
        if self.runner.is_recurrent:
            return []
        budget = most = self.runner.settings.max_num_batched_tokens
        fitted = []
        for sequence, order in self._resident(orders):
            blocks, end = self.blocks[order.seq_id], len(sequence.token_ids) + len(order.assumed)
            room = min(MAX_NODES - len(order.assumed), self.cache.capacity(blocks) - end)
            count = min(num_branches, most // len(orders), room // order.num_tokens)
            if count > 0 and end - sequence.num_computed <= budget:
                self.cache.grow(blocks, end + count * order.num_tokens)
                fitted.append((order, count))
                budget -= end - sequence.num_computed
        self.runner.apply_blocks(self.cache.take_updates(), self.cache.take_copies())
        drafts = draft_ahead(self.runner, self._sampler, fitted) if fitted else []
        for order, _ in fitted:
            sequence = self._sequences[order.seq_id]
            self._advance(sequence, sequence.num_uncomputed)
            self._guesses[order.seq_id] = order.assumed
        return drafts

    def _commit(self, sequence: Sequence, token_ids: list[int]) -> None:
        """Keep the KV of the guesses that came true, but leave one token to get logits from."""
        guesses = self._guesses.pop(sequence.seq_id, ())
        for guess, token_id in zip(guesses, token_ids, strict=False):
            if guess != token_id or self.runner.is_recurrent:
                break
            sequence.num_computed += 1
        self.runner.table.append(sequence, token_ids)
        sequence.num_computed = min(sequence.num_computed, len(sequence.token_ids) - 1)

    def _advance(self, sequence: Sequence, num_read: int) -> None:
        sequence.num_computed += num_read
        self.cache.commit(self.blocks[sequence.seq_id], sequence.token_ids, sequence.num_computed)
        if self.runner.is_recurrent:  # its state stays before the last token
            sequence.num_computed = min(sequence.num_computed, len(sequence.token_ids) - 1)

    def _after_reading(self, inputs: Inputs, segments: list[Segment]) -> None:
        if self.runner.is_recurrent:
            by_row = {sequence.row: sequence for sequence in self._sequences.values()}
            num_kept = np.zeros(len(inputs.batch.rows), np.int32)
            for index, (row, _, num_read, _) in enumerate(segments):
                num_kept[index] = min(num_read, by_row[row].num_uncomputed - 1)
            self.runner.commit_states(inputs, self.runner.staging.upload(num_kept))

    def _segment(self, row: int, num_read: int, depth: int) -> Segment:
        """A recurrent state cannot be rewound, so each pass starts again from the last token."""
        if self.runner.is_recurrent:
            return Segment(row, num_read - 1, depth + 1, 1)
        return Segment(row, num_read + depth - 1, 1, 1)

    def _resident(self, orders: abc.Sequence[DraftOrder]) -> list[tuple[Sequence, DraftOrder]]:
        """Those that have or can get blocks. The ones with the fewest tokens to read come first, so
        that a long prompt costs no other request its draft."""
        resident = []
        for order in orders:
            sequence = self._sequences[order.seq_id]
            if self._make_room(sequence, orders):
                self.runner.table.write_lengths(sequence)
                resident.append((sequence, order))
        return sorted(resident, key=lambda pair: pair[0].num_uncomputed)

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
