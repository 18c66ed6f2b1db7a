"""The draft model at work: it catches up with the committed tokens, then runs ahead of them."""

import torch

from specray.engine.block_pool import BlockPool
from specray.engine.messages import Draft, DraftOrder, DraftPlan
from specray.proposers.ahead import draft_ahead
from specray.proposers.draft_sequence import DraftSequence
from specray.worker.draft_loop import Work, run_passes
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.warm_up import warm_up

Orders = dict[DraftSequence, DraftOrder]


class Drafter:
    def __init__(self, runner: Runner) -> None:
        self.pool = BlockPool(runner.num_blocks, runner.settings.block_size)
        self.sequences: dict[int, DraftSequence] = {}  # by lease
        self.runner = runner
        self._sampler = Sampler(runner.model, runner.staging)
        warm_up(runner, self._sampler, drafts=True)

    @torch.inference_mode()
    def execute(self, plan: DraftPlan) -> list[Draft]:
        for lease in plan.released:
            self.pool.release(self.sequences.pop(lease).table)
        for admission in plan.admitted:
            self.sequences[admission.lease] = DraftSequence(admission)
        orders = {self.sequences[order.lease]: order for order in plan.orders}
        for sequence, order in orders.items():
            sequence.commit(order.new_token_ids)
            if not sequence.table.blocks:
                sequence.num_computed = self.pool.reuse(sequence.table, sequence.token_ids)
        # Small gaps go first, so that a long prompt costs no other request its draft.
        orders = dict(sorted(orders.items(), key=lambda item: item[0].gap))

        self.runner.staging.reset()
        drafts = self._ahead(orders, plan.num_branches) if plan.num_branches else self._now(orders)
        for sequence in orders:
            self.pool.seal(sequence.table, sequence.token_ids, sequence.num_computed)
        return drafts

    def _now(self, orders: Orders) -> list[Draft]:
        """A sequence that the budget leaves behind gets no draft yet."""
        budget, work = self.runner.settings.max_num_batched_tokens, []
        for sequence, order in orders.items():
            self._make_room(sequence, orders)
            # The last draft token needs no slot: nothing is computed from it.
            room = self.pool.reach(sequence.table) - len(sequence.token_ids) + 1
            length, num_read = min(order.num_tokens, room), min(sequence.gap, budget)
            if budget and sequence.grow(self.pool, max(length - 1, 0)):
                length = length if num_read == sequence.gap else 0
                span = sequence.num_computed, num_read
                work.append(Work(sequence, *span, length, order.floors, order.chances))
                budget -= num_read
        drafts = run_passes(self.runner, self._sampler, work) if work else []
        for item in work:
            self.sequences[item.sequence.lease].num_computed += item.num_read
        for draft in drafts:
            self.sequences[draft.lease].guessed = draft.token_ids[:-1]
        return drafts

    def _ahead(self, orders: Orders, num_branches: int) -> list[Draft]:
        budget, fitting = self.runner.settings.max_num_batched_tokens, {}
        for sequence, order in orders.items():
            num_assumed = len(order.assumed or ())
            if sequence.gap + num_assumed <= budget and sequence.grow(self.pool, num_assumed):
                fitting[sequence] = order
                budget -= sequence.gap + num_assumed
        if not fitting:
            return []
        return draft_ahead(self.runner, self._sampler, self.pool, fitting, num_branches)

    def _make_room(self, sequence: DraftSequence, orders: Orders) -> None:
        """Preempt sequences that this plan does not name, the newest first."""
        for other in reversed(self.sequences.values()):
            if self.pool.reach(sequence.table) >= len(sequence.token_ids):
                return
            if other not in orders:
                self.pool.release(other.table)
                other.num_computed, other.guessed = 0, []
