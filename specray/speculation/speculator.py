"""Joins proposers, planner and history into the engine's `Speculator`."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specray.engine.request import Request
from specray.engine.speculator import Load, Outcome, Proposal, Speculator, Step, Totals
from specray.protocol.drafts import Draft, DraftOrder
from specray.speculation.history import AcceptanceHistory
from specray.speculation.ordering import DrafterTraits
from specray.speculation.planner import Planner
from specray.speculation.proposers.base import HostProposer
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.speculation.selection import DraftSelector, draft_limit
from specray.speculation.sources import HeadSource, ModelSource
from specray.speculation.timing import StepTimer

# About how long the ranks are idle between two steps if the next plan waits for the last result.
_HOST_S, _HOST_S_PER_REQUEST = 5e-4, 3e-5
_MIN_HOST_SHARE = 0.01  # of a step; for less, overlap is not worth delaying new requests by a step


class AdaptiveSpeculator(Speculator):
    def __init__(
        self,
        planner: Planner,
        proposers: Mapping[str, HostProposer],
        traits: DrafterTraits | None = None,
        client: DraftModelClient | None = None,  # without one, `traits` are those of a head
        overlaps: bool = False,  # whether the ranks work while the engine does
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.planner = planner
        self.totals = Totals()
        self.overlaps = overlaps
        name, drafts_ahead = (traits.name, traits.drafts_ahead) if traits else ("", False)
        self.history = history = AcceptanceHistory(name, grades_all=drafts_ahead)
        self.selector = DraftSelector(planner, history, proposers, self.totals.num_proposed)
        self.head = HeadSource(planner, history, traits) if traits and not client else None
        self.model = (
            ModelSource(planner, history, traits, client, clock) if traits and client else None
        )
        self._timer = StepTimer(planner, self.totals)
        self._clock = clock
        self._drafting_s = 0.0  # for the step that is being planned
        self._should_overlap = False
        self._new_drafts: list[Draft] = []  # from the drafter, since the last `prepare`
        self._running: dict[int, Request] = {}  # by seq_id, those that may speculate

    def propose(self, decoding: list[Request], load: Load) -> Mapping[Request, Proposal]:
        if self.model:
            self.model.send_orders(may_wait=True)
        since = self._clock()
        self.selector.begin(decoding, load)
        if self.model:
            drafts, self._drafting_s = self.model.wait(since)
            self.selector.offer(drafts, self.model.orders.traits.rejection)
            self._new_drafts += drafts
            self._timer.note_wait(self._drafting_s)
        elif self.head:
            self.head.offer(self.selector)
            self._drafting_s = self.head.drafting_s
        return self.selector.select(load, self._drafting_s)

    def token_budget(self, most: int, load: Load) -> int:
        return self.planner.token_budget(most, load, self._drafting_s)

    def order_from_head(self, sampling: list[Request], next_load: Load) -> Sequence[DraftOrder]:
        assert self.head
        return self.head.order(sampling, next_load, self.selector.host_drafts)

    def prepare(self, step: Step, next_load: Load) -> None:
        self._learn(step.plan.released)
        for request in (*step.prefilling, *step.sampling):
            if request.job.speculation.proposers:
                self._running[request.seq_id] = request
        for request in filter(draft_limit, step.prefilling):
            for name in self.selector.proposers.keys() & request.job.speculation.proposers:
                self.selector.proposers[name].prefill(request)
        if self.model:
            running = list(self._running.values())
            self.model.prepare(step, running, next_load, self.selector.host_drafts)
        elif self.head:
            self.head.note_sent(step)
        self._should_overlap = self.overlaps and self._overlap_pays(step)

    def can_overlap(self) -> bool:
        return self._should_overlap

    def order_from_model(self) -> None:
        if self.model:
            self.model.send_orders(may_wait=False)

    def finish(self, outcome: Outcome, is_target_idle: bool) -> None:
        if self.head:
            self.head.note_result(outcome, is_target_idle)
            self._new_drafts += outcome.result.drafts
        if source := self.model or self.head:
            source.orders.probes.note_step(outcome.seconds)
        for request in outcome.ended:
            self.history.note_ending(request)
        self._timer.note_step(outcome)

    def limit_steps(self, max_step_s: float) -> None:
        self.planner.max_step_s = max_step_s

    def describe_costs(self) -> dict[str, Any]:
        return self.planner.costs.describe()

    def explain_resting(self) -> dict[str, str]:
        source = self.model or self.head
        reason = source and source.explain_rest()
        return {source.orders.traits.name: reason} if source and reason else {}

    def _learn(self, released: Sequence[int]) -> None:
        """From the earlier steps. It comes before the release, so that last drafts count too."""
        self._timer.update_costs()
        for draft in self._new_drafts:
            if request := self._running.get(draft.seq_id):
                profile = request.job.speculation.profile
                self.totals.num_proposed[profile, draft.proposer] += len(draft.token_ids)
                self.history.add(request, draft)
        self._new_drafts = []
        self.history.grade()
        if released:
            for seq_id in released:
                self._running.pop(seq_id, None)
            self.history.release(released)
            for proposer in self.selector.proposers.values():
                proposer.release(released)

    def _overlap_pays(self, step: Step) -> bool:
        """Overlap saves the host's time, but the next drafts must do without this step's tokens."""
        if self.model and self.model.planned:
            return False
        host_s = _HOST_S + _HOST_S_PER_REQUEST * len(step.sampling)
        host_share = host_s / float(self.planner.verify_seconds(step.load))
        if host_share < max(_MIN_HOST_SHARE, self.selector.share_lost_by_overlap()):
            return False
        for request in step.sampling:
            proposers, num_tokens, _ = request.job.speculation
            # Forced tokens come with a verdict. A fixed length asks for every draft that there is.
            if "grammar" in proposers or (num_tokens and self._relies_on_host(proposers)):
                return False
        return True

    def _relies_on_host(self, proposers: tuple[str, ...]) -> bool:
        return "head" not in proposers and not self.selector.proposers.keys().isdisjoint(proposers)
