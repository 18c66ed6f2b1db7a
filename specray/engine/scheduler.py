"""Spends each step's token budget, and commits what the target says."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from specray.engine.block_pool import BlockPool, BlockTable
from specray.engine.messages import Admission, Chunk, Draft, Plan, Verdict
from specray.engine.request import Output, Request


class Scheduler:
    def __init__(self, pool: BlockPool, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self.pool = pool
        self.waiting: OrderedDict[str, Request] = OrderedDict()  # by job id
        self.running: dict[int, Request] = {}  # by lease, oldest first
        self.released: list[int] = []  # leases that the ranks still hold
        self.num_preemptions = 0
        self._max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self._leases = itertools.count()
        self._num_blocks_sent: dict[int, int] = {}  # by lease

    def add(self, request: Request) -> None:
        self.waiting[request.job.id] = request

    def remove(self, request: Request) -> None:
        if self.waiting.pop(request.job.id, None) is None:
            self._release(request)

    def reserve(self) -> list[Request]:
        """Find a slot for each decoding request's next token, and return those requests.

        This comes before any drafting, so a draft is never the reason for a preemption.
        """
        for request in list(self.running.values()):
            while self._decodes(request) and not self.pool.grow(request.table, request.num_known):
                self._preempt(next(reversed(self.running.values())))
        return [request for request in self.running.values() if self._decodes(request)]

    def count_prefill_tokens(self, num_decoding: int) -> int:
        """About how many tokens of prompts the next step will hold."""
        gaps = sum(request.gap for request in self.running.values() if request.gap > 1)
        if self.waiting and len(self.running) < self._max_num_seqs:
            num_tokens = len(next(iter(self.waiting.values())).token_ids)
            gaps += num_tokens if num_tokens <= self.pool.reach(BlockTable()) else 0
        return min(gaps, self.max_num_batched_tokens - num_decoding)

    def schedule(self, decoding: list[Request], drafts: Iterable[Draft], most: int) -> Plan:
        """Plan a step for the requests from `reserve`, their drafts, and then the prompts.

        Prompts fill the step up to `most` tokens, but always advance a little.
        """
        prefilling = [request for request in self.running.values() if request.gap > 1]
        budget = self.max_num_batched_tokens - len(decoding)
        can_admit = self.waiting and len(self.running) < self._max_num_seqs
        fitted = self._fit(drafts, budget // 2 if prefilling or can_admit else budget)
        budget -= sum(len(draft.token_ids) for draft in fitted.values())
        budget = min(budget, max(1, budget - self.max_num_batched_tokens + most))
        chunks = [self._advance(request, 1, fitted.get(request.lease)) for request in decoding]

        admitted: list[Admission] = []
        while budget > 0:
            request = prefilling.pop(0) if prefilling else self._admit(admitted)
            if request is None:
                break
            chunks.append(self._advance(request, min(request.gap, budget), None))
            budget -= chunks[-1].num_tokens
        released, self.released = self.released, []
        return Plan(released, admitted, chunks)

    def commit(self, plan: Plan, verdicts: list[Verdict]) -> list[Output]:
        by_lease = {verdict.lease: verdict for verdict in verdicts}
        outputs = []
        for chunk in plan.chunks:
            request = self.running.get(chunk.lease)
            if request is None:  # it ended, or was preempted, while the plan ran
                continue
            if chunk.samples:
                outputs.append(self._commit_verdict(request, chunk, by_lease[chunk.lease]))
            else:
                self.pool.seal(request.table, request.token_ids, chunk.start + chunk.num_tokens)
        return outputs

    def _commit_verdict(self, request: Request, chunk: Chunk, verdict: Verdict) -> Output:
        token_ids, finish_reason = request.commit(verdict.token_ids)
        finish_reason, request.forced = "error" if verdict.error else finish_reason, verdict.forced
        num_accepted = min(len(verdict.token_ids) - 1, len(token_ids))
        request.num_awaited -= 1
        request.num_scheduled += num_accepted  # a rollback is only this count not advancing
        self.pool.seal(request.table, request.token_ids, len(request.token_ids) - 1)
        if finish_reason:
            self._release(request)
        elif chunk.draft:
            self.pool.shrink(request.table, request.num_known)
            self._num_blocks_sent[chunk.lease] = len(request.table.blocks)
        return Output(
            request.job.id,
            token_ids,
            verdict.logprobs[: len(token_ids)],
            finish_reason,
            len(chunk.draft.token_ids) if chunk.draft else 0,
            num_accepted,
            request.num_cached,
            chunk.draft.proposer if chunk.draft else "",
            verdict.prompt_logprobs,
            verdict.error,
        )

    def _decodes(self, request: Request) -> bool:
        return request.lease in self.running and request.gap == 1 and request.max_draft_len >= 0

    def _fit(self, drafts: Iterable[Draft], budget: int) -> dict[int, Draft]:
        """Shorten drafts to the budget and the free blocks."""
        fitted = {}
        for draft in drafts:
            request = self.running[draft.lease]
            room = self.pool.reach(request.table) - request.num_known
            length = min(len(draft.token_ids), request.max_draft_len, room, budget)
            if length > 0:
                self.pool.grow(request.table, request.num_known + length)
                fitted[draft.lease] = draft.first(length)
                budget -= length
        return fitted

    def _advance(self, request: Request, num_tokens: int, draft: Draft | None) -> Chunk:
        start, samples = request.num_scheduled, num_tokens == request.gap
        request.num_scheduled += num_tokens
        request.num_awaited += samples
        first_block, blocks = self._num_blocks_sent[request.lease], request.table.blocks
        self._num_blocks_sent[request.lease] = len(blocks)
        new_blocks = blocks[first_block:]
        return Chunk(request.lease, start, num_tokens, first_block, new_blocks, samples, draft)

    def _admit(self, admitted: list[Admission]) -> Request | None:
        """Take the next request if all its tokens fit, so that a prefill never preempts."""
        if not self.waiting or len(self.running) == self._max_num_seqs:
            return None
        request = next(iter(self.waiting.values()))
        needs_logits = request.job.sampling.prompt_logprobs and not request.num_generated
        num_cached = 0 if needs_logits else self.pool.reuse(request.table, request.token_ids)
        if not self.pool.grow(request.table, len(request.token_ids)):
            self.pool.release(request.table)
            return None
        if not request.num_generated:
            request.num_cached = num_cached
        request.lease, request.num_scheduled, request.num_awaited = (
            next(self._leases),
            num_cached,
            0,
        )
        self.running[request.lease] = self.waiting.pop(request.job.id)
        self._num_blocks_sent[request.lease] = 0
        admitted.append(request.admission())
        return request

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.add(request)
        self.waiting.move_to_end(request.job.id, last=False)
        self.num_preemptions += 1

    def _release(self, request: Request) -> None:
        self.pool.release(request.table)
        del self.running[request.lease], self._num_blocks_sent[request.lease]
        self.released.append(request.lease)
