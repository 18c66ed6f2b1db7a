"""The draft model at work: it catches up with the committed tokens, then runs ahead of them."""

from array import array

import torch
from torch import Tensor

from specray.engine.block_pool import BlockPool, BlockTable
from specray.engine.messages import Admission, Distribution, Draft, DraftPlan
from specray.worker.batch import Segment
from specray.worker.rows import Rows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.sequence import Sequence
from specray.worker.warm_up import warm_up


class _DraftSequence(Sequence):
    def __init__(self, admission: Admission) -> None:
        super().__init__(admission)
        self.table = BlockTable()
        self.num_computed = 0
        self.guessed: list[int] = []  # draft tokens whose KV follows the computed tokens'

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.num_computed

    def commit(self, token_ids: list[int]) -> None:
        """Keep the KV of the guesses that came true, but leave one token to get logits from."""
        for guess, token_id in zip(self.guessed, token_ids, strict=False):
            if guess != token_id:
                break
            self.num_computed += 1
        self.guessed = []
        self.token_ids += token_ids
        self.num_computed = min(self.num_computed, len(self.token_ids) - 1)


class Drafter:
    def __init__(self, runner: Runner) -> None:
        self.pool = BlockPool(runner.num_blocks, runner.settings.block_size)
        self.sequences: dict[int, _DraftSequence] = {}  # by lease
        self._runner = runner
        self._sampler = Sampler(runner.model, runner.staging)
        warm_up(runner, self._sampler, drafts=True)

    @torch.inference_mode()
    def execute(self, plan: DraftPlan) -> list[Draft]:
        for lease in plan.released:
            self.pool.release(self.sequences.pop(lease).table)
        for admission in plan.admitted:
            self.sequences[admission.lease] = _DraftSequence(admission)
        for order in plan.orders:
            self.sequences[order.lease].commit(order.new_token_ids)
        work = self._schedule({self.sequences[o.lease]: o.num_tokens for o in plan.orders})
        if not work:
            return []
        drafts = self._draft(work)
        for sequence, num_tokens, _ in work:
            sequence.num_computed += num_tokens
            self.pool.seal(sequence.table, sequence.token_ids, sequence.num_computed)
        for draft in drafts:
            self.sequences[draft.lease].guessed = draft.token_ids[:-1]
        return drafts

    def _schedule(self, wanted: dict[_DraftSequence, int]) -> list[tuple[_DraftSequence, int, int]]:
        """For each sequence, the tokens to compute and to draft; the longest drafts first.

        One that the budget leaves behind gets no draft yet. Small gaps go first, so that a long
        prompt costs no other request its draft.
        """
        for sequence in wanted:
            if not sequence.table.blocks:
                sequence.num_computed = self.pool.reuse(sequence.table, sequence.token_ids)
        budget = self._runner.settings.max_num_batched_tokens
        work = []
        for sequence in sorted(wanted, key=lambda sequence: sequence.gap):
            num_known, length = len(sequence.token_ids), wanted[sequence]
            self._make_room(sequence, wanted)
            # The last draft token needs no slot: nothing is computed from it.
            length = min(length, self.pool.reach(sequence.table) - num_known + 1)
            if not budget or not self.pool.grow(sequence.table, num_known + max(length - 1, 0)):
                continue
            sequence.blocks = array("i", sequence.table.blocks)
            num_tokens = min(sequence.gap, budget)
            work.append((sequence, num_tokens, length if num_tokens == sequence.gap else 0))
            budget -= num_tokens
        return sorted(work, key=lambda item: -item[2])

    def _make_room(self, sequence: _DraftSequence, wanted: dict[_DraftSequence, int]) -> None:
        """Preempt sequences that this plan does not name, the newest first."""
        for other in reversed(self.sequences.values()):
            if self.pool.reach(sequence.table) >= len(sequence.token_ids):
                return
            if other not in wanted:
                self.pool.release(other.table)
                other.num_computed, other.guessed = 0, []

    def _draft(self, work: list[tuple[_DraftSequence, int, int]]) -> list[Draft]:
        """Tokens stay on the device from one pass to the next; the host waits once, at the end."""
        self._runner.staging.reset()
        logits = self._runner.forward(
            [s.segment(s.num_computed, count, num_logits=min(k, 1)) for s, count, k in work]
        )
        lengths = {sequence: length for sequence, _, length in work if length}
        if not lengths:
            self._runner.synchronize()
            return []
        tokens = logits.new_zeros(len(lengths), work[0][2], dtype=torch.int32)
        tops: list[tuple[Tensor, Tensor]] = []
        for step in range(tokens.shape[1]):
            active = [sequence for sequence, length in lengths.items() if length > step]
            so_far = tokens[: len(active), :step]
            if step:
                segments = [Segment([0], len(s.token_ids) + step - 1, s.blocks, 1) for s in active]
                logits = self._runner.forward(segments, token_ids=so_far[:, -1])
            rows = Rows.for_drafting(active, so_far)
            if self._runner.settings.rejection:
                tokens[: len(active), step], top = self._sampler.sample_from_top(logits, rows)
                tops.append(top)
            else:
                tokens[: len(active), step] = self._sampler.sample(logits, rows)

        token_ids = tokens.tolist()
        by_step = [list(map(Distribution, ids.tolist(), probs.tolist())) for ids, probs in tops]
        drafts = []
        for row, (sequence, length) in enumerate(lengths.items()):
            steps = by_step[:length] if sequence.sampling.temperature else []
            distributions = tuple(step[row] for step in steps)
            position = len(sequence.token_ids)
            drafts.append(Draft(sequence.lease, position, token_ids[row][:length], distributions))
        return drafts
