"""Gathers each step's drafts from the proposers, as far as the planner says that they pay."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from specray.engine.messages import Draft
from specray.engine.planner import Drafting, Load, Planner, Prospect, count_rows, worth
from specray.engine.proposers import FreeProposer, ModelProposer, Order
from specray.engine.request import Request
from specray.engine.track_record import TrackRecord

_MAX_AUTO_LEN = 16
_PROBE_SHARE = 0.015  # of the time in which the draft model is not used
_PROBE_LEN, _PROBE_CHANCE = 3, 0.85  # a probe's tokens, and the most that it could hope to find
_PATIENCE = 4  # a draft may take this many times as long as planned
_FIXED_TIMEOUT_S = 2.0  # whoever fixes the length wants the draft more than the speed
_IDLE_TURNS, _REST_STEPS = 4, 8  # after that many turns without a draft, skip that many


@dataclass(frozen=True)
class Drafters:
    """The draft model or the head, and what its placement allows."""

    proposer: ModelProposer
    rejection: bool = False  # its drafts are sized beforehand, and never cut by what they hold
    stops_early: bool = False  # it sees each confidence at once; a GPU would have to be waited for
    drafts_ahead: bool = False  # it has a device of its own


@dataclass
class _Offer:
    """One request's drafts in this step."""

    request: Request
    limit: int
    drafts: list[Draft] = field(default_factory=list)
    best: Draft | None = None
    chances: list[float] = field(default_factory=list)  # of the best

    @property
    def fixed(self) -> bool:
        return self.request.job.speculation.num_tokens is not None

    @property
    def has_choice(self) -> bool:
        """With one proposer and a fixed length, there is nothing to weigh or to learn."""
        return not self.fixed or len(self.request.job.speculation.proposers) > 1


class Speculator:
    def __init__(
        self,
        planner: Planner,
        free: Mapping[str, FreeProposer],
        drafters: Drafters | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.planner = planner
        self.drafters = drafters
        self.clock = clock
        self.drafting_s = 0.0  # in the latest step
        self.num_proposed: Counter[tuple[str, str]] = Counter()  # by profile and proposer
        self._free = free
        self._record = TrackRecord(drafters.proposer.name if drafters else "")
        self._offers: list[_Offer] = []
        self._probe_credit_s = 0.0
        self._num_idle_turns = self._num_rested = 0

    def needs_turn(self, requests: list[Request]) -> bool:
        """Whether the next step must wait for this one's tokens, in order to be drafted for."""
        resting = self._num_idle_turns >= _IDLE_TURNS and self._num_rested < _REST_STEPS
        return not resting and any(map(_limit, requests))

    def propose(self, requests: list[Request], load: Load) -> list[Draft]:
        self.drafting_s, self._num_rested = 0.0, 0
        self._offers = offers = [
            _Offer(each, limit) for each in requests if (limit := _limit(each))
        ]
        if not offers:
            return []
        for offer in offers:
            for name in offer.request.job.speculation.proposers:
                if name in self._free:
                    self._add(offer, self._free[name].propose(offer.request, offer.limit))
        if self.drafters:
            start = self.clock()
            self._run_draft_model(self.drafters, offers, load)
            self.drafting_s = self.clock() - start

        drafts = self._admit(offers, load) if any(offer.best for offer in offers) else []
        idle = not drafts and not any(offer.fixed for offer in offers)
        self._num_idle_turns = self._num_idle_turns + 1 if idle else 0
        return drafts

    def prefill(self, requests: list[Request], running: list[Request]) -> None:
        """The target has begun on these prompts; so may the proposers that will be wanted."""
        requests = [request for request in requests if _limit(request)]
        for request in requests:
            for name in self._free.keys() & request.job.speculation.proposers:
                self._free[name].prefill(request)
        if self.drafters and requests:
            lengths = self._foresee(self.drafters, running)
            self.drafters.proposer.send({r: Order(0) for r in requests if lengths.get(r)})

    def draft_ahead(self, verifying: Mapping[Request, list[int]], load: Load) -> None:
        """While the target verifies these drafts, have the next ones made for likely outcomes."""
        if not self.drafters or not self.drafters.drafts_ahead or not verifying:
            return
        lengths = self._foresee(self.drafters, list(verifying))
        orders = {
            request: Order(length, (), self._table(request), verifying[request])
            for request, length in lengths.items()
            if length
        }
        if orders:
            num_verified = sum(map(len, verifying.values()))
            wanted = [order.num_tokens for order in orders.values()]
            if num_branches := self.planner.branches(wanted, num_verified, load):
                self.drafters.proposer.send(orders, num_branches)

    def learn(self, ended: list[Request], seconds: float) -> None:
        """After each step's commit."""
        for offer in self._offers:
            for draft in offer.drafts if offer.has_choice else ():
                self._record.grade(offer.request, draft)
        for request in ended:
            self._record.note_ending(request)
        self._offers = []
        self._probe_credit_s += _PROBE_SHARE * seconds
        self._num_rested += 1

    def release(self, leases: list[int]) -> None:
        self._record.release(leases)
        for proposer in self._free.values():
            proposer.release(leases)
        if self.drafters:
            self.drafters.proposer.release(leases)

    def _add(self, offer: _Offer, draft: Draft | None, preferred: bool = False) -> None:
        if draft:
            draft = draft.first(offer.limit)
            offer.drafts.append(draft)
            profile = offer.request.job.speculation.profile
            self.num_proposed[profile, draft.proposer] += len(draft.token_ids)
            chances = self._record.chances(offer.request, draft)
            if preferred or not offer.best or worth(chances) > worth(offer.chances):
                offer.best, offer.chances = draft, chances

    def _admit(self, offers: list[_Offer], load: Load) -> list[Draft]:
        sized = [offer.fixed or bool(offer.best and offer.best.distributions) for offer in offers]
        lengths = self.planner.admit(
            [each.chances for each in offers], sized, load, self.drafting_s
        )
        return [
            offer.best.first(length)
            for offer, length in zip(offers, lengths, strict=True)
            if offer.best and length
        ]

    def _run_draft_model(self, drafters: Drafters, offers: list[_Offer], load: Load) -> None:
        model, by_lease = drafters.proposer, {offer.request.lease: offer for offer in offers}
        step_s = float(self.planner.costs.verify(load.num_tokens, load.context))
        grace_s = _FIXED_TIMEOUT_S if any(offer.fixed for offer in offers) else step_s
        served = set()
        for draft in model.collect([offer.request for offer in offers], grace_s):
            self._add(by_lease[draft.lease], draft)
            served.add(draft.lease)
        prospects = [self._prospect(drafters, o, o.request.lease not in served) for o in offers]
        drafting = self.planner.order(prospects, load, self._exposed(drafters))
        if any(drafting.lengths):
            orders = self._orders(drafters, offers, prospects, drafting)
        else:
            orders = self._probe(offers, prospects, load)
        if served or orders:
            self._probe_credit_s = 0.0
        if not orders:
            return

        lags = [each.lag for each, o in zip(prospects, offers, strict=True) if o.request in orders]
        planned_s = self.planner.drafting_seconds(
            [order.num_tokens for order in orders.values()], load
        )
        planned_s += float(self.planner.reading_seconds([sum(lags)])[0])
        start = self.clock()
        drafts = model.propose(orders, _PATIENCE * planned_s + grace_s)
        if len(drafts) == len(orders) and min(lags) > 0 and max(lags) <= _MAX_AUTO_LEN + 1:
            self._note_drafting_time(drafts, load, self.clock() - start)
        for draft in drafts:
            # Choosing between drafts by what they hold would bias the `rejection` rule.
            self._add(by_lease[draft.lease], draft, preferred=drafters.rejection)

    def _prospect(self, drafters: Drafters, offer: _Offer, wanted: bool = True) -> Prospect:
        request = offer.request
        wanted = wanted and drafters.proposer.name in request.job.speculation.proposers
        lag = drafters.proposer.lag(request) if wanted else None
        chance = 0.0 if lag is None else self._record.model_chance(request)
        remaining = self._record.remaining(request)
        limit = min(offer.limit, drafters.proposer.max_depth or offer.limit)
        return Prospect(limit, offer.fixed, offer.chances, chance, lag or 0, remaining)

    def _orders(
        self,
        drafters: Drafters,
        offers: list[_Offer],
        prospects: list[Prospect],
        drafting: Drafting,
    ) -> dict[Request, Order]:
        orders = {}
        for offer, prospect, length in zip(offers, prospects, drafting.lengths, strict=True):
            if length and drafters.stops_early and not drafters.rejection and not offer.fixed:
                # It may then go further than its average would justify, since it stops if unsure.
                floors = [floor / prospect.chance for floor in drafting.floors[1 : prospect.limit]]
                orders[offer.request] = Order(1 + len(floors), floors, self._table(offer.request))
            elif length:
                orders[offer.request] = Order(length)
        return orders

    def _probe(
        self, offers: list[_Offer], prospects: list[Prospect], load: Load
    ) -> dict[Request, Order]:
        """Now and then, see whether a draft model that did badly has become useful again."""
        able = [index for index, prospect in enumerate(prospects) if prospect.chance]
        if not able:
            return {}
        index = min(able, key=lambda index: prospects[index].lag)
        length, verify = min(_PROBE_LEN, prospects[index].limit), self.planner.costs.verify
        seconds = self.planner.drafting_seconds([length], load)
        seconds += float(self.planner.reading_seconds([prospects[index].lag])[0])
        seconds += float(verify(load.num_tokens + 1) - verify(load.num_tokens))
        if seconds > self._probe_credit_s:
            return {}
        hopeful = [each._replace(chance=each.chance and _PROBE_CHANCE) for each in prospects]
        if not self.planner.order(hopeful, load).lengths[index]:
            self._probe_credit_s = 0.0  # the load is the obstacle, which no probe could change
            return {}
        self._record.doubt(offers[index].request)
        return {offers[index].request: Order(length)}

    def _foresee(self, drafters: Drafters, requests: list[Request]) -> dict[Request, int]:
        """What would be ordered from the draft model, if these requests were decoding now."""
        offers = [_Offer(each, limit) for each in requests if (limit := _limit(each))]
        load = Load(len(requests), sum(len(request.token_ids) for request in requests))
        prospects = [self._prospect(drafters, offer) for offer in offers]
        lengths = self.planner.order(prospects, load, self._exposed(drafters)).lengths
        return {offer.request: length for offer, length in zip(offers, lengths, strict=True)}

    def _table(self, request: Request) -> list[float]:
        return list(self._record.calibration(request).table)

    def _exposed(self, drafters: Drafters) -> float:
        return 1 - drafters.proposer.hit_rate if drafters.drafts_ahead else 1.0

    def _note_drafting_time(self, drafts: list[Draft], load: Load, seconds: float) -> None:
        assert self.planner.costs.draft
        passes = count_rows([len(draft.token_ids) for draft in drafts])
        self.planner.costs.draft.observe(
            passes, load.context * passes[0] // load.num_tokens, seconds
        )


def _limit(request: Request) -> int:
    """The longest draft that the request allows."""
    speculation = request.job.speculation
    length = _MAX_AUTO_LEN if speculation.num_tokens is None else speculation.num_tokens
    return max(0, min(length, request.max_draft_len)) if speculation.proposers else 0
