"""Spends each step's token budget, and commits what the target says.

A step is planned by `reserve`, `schedule` and `make_plan`, in this order. That may happen while the
last plan is in flight: blocks are then reserved as if all its drafts will be accepted.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from specray.engine.cache_manager import CacheManager
from specray.engine.prefill_queue import Prefill, PrefillQueue
from specray.engine.request import Request
from specray.engine.sizing import CacheSize
from specray.engine.speculator import Proposal
from specray.protocol.caches import Limits
from specray.protocol.drafts import DraftOrder
from specray.protocol.jobs import Output
from specray.protocol.plans import Admission, Chunk, Plan, Verdict

_NO_PROPOSAL: Proposal = 0, None
Appended = tuple[Request, Verdict, int]  # with the request's length before the verdict


class Scheduler:
    def __init__(self, limits: Limits, size: CacheSize, num_draft_slots: int = 0) -> None:
        """A head writes `num_draft_slots` entries, however short its order."""
        self.cache = CacheManager(size.num_blocks, limits.block_size)
        self.num_cache_tokens = size.num_tokens
        self.limits = limits
        self.prefills = PrefillQueue()
        self.running: dict[int, Request] = {}  # by seq_id, oldest first
        self.released: list[int] = []  # seq_ids that the ranks still hold
        self.num_preemptions = 0
        self._num_draft_slots = num_draft_slots
        self._num_logit_rows = size.num_logit_rows or 2 * limits.max_num_batched_tokens  # or ample
        self._num_spare_rows = 0  # of this step's logits, beyond one for each request
        self._seq_ids = itertools.count()
        self._admitted: list[Admission] = []

    @property
    def may_admit(self) -> bool:
        return len(self.running) < self.limits.max_num_seqs

    def add(self, request: Request) -> None:
        if not self.prefills.join(request):
            num_cached = self.cache.find_prefix(request.blocks, request.token_ids)
            self.prefills.add(request, len(request.token_ids) - num_cached)

    def remove(self, request: Request) -> None:
        self.prefills.remove(request)
        if self.running.pop(request.seq_id, None):
            self.cache.release(request.blocks)
            self.released.append(request.seq_id)
            request.seq_id = -1

    def reserve(self, may_preempt: bool = True) -> list[Request] | None:
        """Find a slot for each running request's next token, and return those that are decoding.

        This comes before any drafting, so a draft is never the reason for a preemption. With a plan
        in flight the counts are too high to preempt by; None then says that blocks are missing.
        """
        for request in list(self.running.values()):
            needed = min(request.num_scheduled + request.num_unverified + 1, request.max_len)
            while request.seq_id >= 0 and not self.cache.grow(request.blocks, needed):
                if not may_preempt:
                    return None
                running = self.running.values()
                if not sum(self.cache.shrink(each.blocks, each.certain_len) for each in running):
                    self._preempt(next(reversed(running)))
        for prefill in [each for each in self.prefills.running if each.num_left == 1]:
            self._fork(prefill)
        return [r for r in self.running.values() if r.num_uncomputed == 1 and r.max_draft_len >= 0]

    def schedule(
        self, decoding: list[Request], proposals: Mapping[Request, Proposal], most_tokens: int
    ) -> list[Chunk]:
        """Chunks for the requests from `reserve`, with their drafts, and then for prompts.

        Prompts fill the step up to `most_tokens`, but always advance a little.
        """
        budget = self.limits.max_num_batched_tokens - len(decoding)
        has_prompts = self.prefills.running or (self.prefills and self.may_admit)
        num_requests = self.limits.max_num_seqs if has_prompts else len(decoding)
        spare_rows = self._num_logit_rows - num_requests
        has_scored = any(each.request.scores_prompt for each in self.prefills.running)
        # Drafts leave half of the tokens to prompts, and half of the logits to scored ones.
        left = budget // 2 if has_prompts else budget
        for_drafts = left = min(left, spare_rows // 2 if has_scored else spare_rows)
        chunks, is_recurrent = [], self.cache.is_recurrent
        for request in decoding:
            length, draft = proposals.get(request, _NO_PROPOSAL)
            length = min(length, left)
            if request.num_scheduled + request.num_unverified + length >= request.blocks.num_slots:
                length = self._fit_draft(request, length)
            if is_recurrent:
                self.cache.snapshot(request.blocks, request.num_scheduled)
                draft = draft and draft.as_chain()
            left -= length
            request.num_scheduled += 1
            request.num_placeholders += 1
            request.num_unverified += length
            chunks.append(Chunk(request.seq_id, 1, True, length, draft if length else None))
        if has_prompts:
            budget -= for_drafts - left
            self._num_spare_rows = spare_rows - (for_drafts - left)
            spare = self.limits.max_num_batched_tokens - most_tokens
            chunks += self._schedule_prompts(min(budget, max(1, budget - spare)))
        return chunks

    def make_plan(self, chunks: list[Chunk], orders: Iterable[DraftOrder] = ()) -> Plan:
        """`orders` are for a head. They are shortened to the blocks that are left."""
        fitted = []
        for order in orders:
            request = self.running[order.seq_id]
            # The last draft token needs no slot: nothing is computed from it.
            start, needed = request.reserved_len - 1, max(order.num_tokens, self._num_draft_slots)
            end = self._grow_towards(request, min(start + needed, self.limits.max_model_len))
            if end - start >= max(1, self._num_draft_slots):
                fitted.append(order.at_most(end - start))
        released, admitted, self.released, self._admitted = self.released, self._admitted, [], []
        changes = self.cache.take_updates(), self.cache.take_copies()
        return Plan(released, admitted, *changes, chunks, fitted)

    def append(self, verdicts: Sequence[Verdict]) -> list[Appended]:
        """The urgent part of a commit: a drafter is waiting for these tokens."""
        appended = []
        for verdict in verdicts:
            if request := self.running.get(verdict.seq_id):  # or it ended with the plan in flight
                appended.append((request, verdict, len(request.token_ids)))
                request.append(verdict.token_ids)
                request.forced = verdict.forced
                request.num_placeholders -= 1
        return appended

    def commit(self, chunks: Sequence[Chunk], appended: list[Appended]) -> list[Output]:
        """The rest: update the counts and the prefix cache, and end the requests that are done."""
        for chunk in chunks:
            if request := self.running.get(chunk.seq_id):
                request.num_unverified -= chunk.max_draft_len
                request.num_computed += chunk.num_tokens
                if not chunk.samples:
                    self.cache.commit(request.blocks, request.token_ids, request.num_computed)
        return [self._commit_verdict(*each) for each in appended]

    def _commit_verdict(self, request: Request, verdict: Verdict, start: int) -> Output:
        token_ids = request.token_ids[start:]
        num_accepted = min(len(verdict.token_ids) - 1, len(token_ids))
        request.num_scheduled += num_accepted  # a rollback is only this count not advancing
        request.num_computed = len(request.token_ids) - 1
        self.cache.commit(request.blocks, request.token_ids, request.num_computed)
        if verdict.error:
            request.finish_reason = "error"
        if request.finish_reason:
            self.remove(request)
        return Output(
            request.job.id,
            token_ids,
            verdict.logprobs[: len(token_ids)],
            request.finish_reason,
            verdict.num_drafted,
            num_accepted,
            request.num_cached,
            verdict.proposer,
            verdict.prompt_logprobs,
            verdict.error,
            verdict.proposers,
        )

    def _fit_draft(self, request: Request, length: int) -> int:
        """Shorten a draft to the free blocks. The ranks shorten it to `max_len` themselves."""
        start = request.reserved_len
        end = self._grow_towards(request, min(start + length, request.max_len))
        return length if end == request.max_len else end - start

    def _grow_towards(self, request: Request, num_tokens: int) -> int:
        """Make room for as many of `num_tokens` as possible, and return that number."""
        if num_tokens > request.blocks.num_slots:
            num_tokens = min(num_tokens, self.cache.capacity(request.blocks))
            self.cache.grow(request.blocks, num_tokens)
        return num_tokens

    def _schedule_prompts(self, budget: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        oldest, served = next(iter(self.prefills)), set()
        admits = self._admit(oldest)
        if not admits or oldest.num_left > budget:
            share = budget // 2 if admits else budget
            # Each that passes a waiting one takes memory which that one is waiting for.
            may_pass = self.may_admit and (admits or oldest.num_passed < self.limits.max_num_seqs)
            for short in self.prefills.shorter_than(oldest, may_pass):
                was_waiting = not short.is_running
                if share <= 0 or not self._admit(short):
                    break
                oldest.num_passed += was_waiting and not admits
                served.add(short)
                num_tokens = self._schedule_prompt(short, share, chunks)
                share, budget = share - num_tokens, budget - num_tokens
        for prefill in [each for each in self.prefills if each not in served]:
            if budget <= 0:
                break
            admits = admits and self._admit(prefill)
            if prefill.is_running:
                budget -= self._schedule_prompt(prefill, budget, chunks)
        return chunks

    def _schedule_prompt(self, prefill: Prefill, budget: int, chunks: list[Chunk]) -> int:
        """Returns the number of tokens, which may be 0."""
        request, start = prefill.request, prefill.request.num_scheduled
        if request.scores_prompt:
            budget = min(budget, 1 + self._num_spare_rows)
        # Choices are forked before the last token, whose logits each needs for itself.
        end = min(start + budget, len(request.token_ids) - bool(prefill.siblings))
        end = min([end, *(point for point in request.blocks.snapshot_points if point > start)])
        num_tokens = self._grow_towards(request, end) - start
        if num_tokens > 0:
            self.cache.snapshot(request.blocks, start)
            samples = num_tokens == request.num_uncomputed
            request.num_scheduled += num_tokens
            request.num_placeholders += samples
            self._num_spare_rows -= (num_tokens - 1) * request.scores_prompt
            chunks.append(Chunk(request.seq_id, num_tokens, samples))
            if samples:
                self.prefills.remove(request)
        return num_tokens

    def _admit(self, prefill: Prefill) -> bool:
        """Whether it is running now."""
        request = prefill.request
        if prefill.is_running or not self.may_admit:
            return prefill.is_running
        reuse = not request.scores_prompt
        num_cached = self.cache.admit(request.blocks, request.token_ids, reuse=reuse)
        if num_cached is None:
            return False
        if not request.num_generated:
            request.num_cached = num_cached
        self._start(request, num_cached)
        self.prefills.running.append(prefill)
        return True

    def _fork(self, prefill: Prefill) -> None:
        """All but the prompt's last token is computed: start as many siblings as fit."""
        parent = prefill.request
        for child in list(prefill.siblings):
            if not (
                self.may_admit
                and self.cache.fork(parent.blocks, child.blocks, parent.num_scheduled)
            ):
                break
            self.prefills.remove(child)
            child.num_cached = parent.num_cached
            self._start(child, parent.num_scheduled, parent.seq_id)
        self.prefills.remove(parent)

    def _start(self, request: Request, num_computed: int, forked_from: int | None = None) -> None:
        request.seq_id = request.blocks.seq_id = next(self._seq_ids)
        request.num_computed = request.num_scheduled = num_computed
        self.running[request.seq_id] = request
        self._admitted.append(request.admission(num_computed, forked_from))

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.prefills.add(request, len(request.token_ids), as_oldest=True)
        self.num_preemptions += 1
