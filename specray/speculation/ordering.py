"""Decides what to order from the draft model or the head, one step before the draft is needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specray.engine.request import Request
from specray.engine.speculator import Load
from specray.protocol.drafts import DraftOrder
from specray.speculation.history import AcceptanceHistory
from specray.speculation.order_sizes import Candidate, OrderSizer
from specray.speculation.planner import Planner, expected_accepted
from specray.speculation.selection import draft_limit

_PROBE_SHARE = 0.015  # of the time in which the drafter is not used
_PROBE_LEN = 3
_BEST_PROBE_CHANCE = 0.85  # the best acceptance that a probe could plausibly find

Lag = Callable[[Request], int | None]  # tokens that a drafter must read first; None if it cannot


@dataclass(frozen=True)
class DrafterTraits:
    name: str  # draft or head; an engine has one of them at most
    max_depth: int | None = None  # the longest draft that it can make
    rejection: bool = False  # its drafts are sized beforehand, and never cut by what they hold
    stops_early: bool = False  # it sees each confidence at once; a GPU would have to be waited for
    drafts_ahead: bool = False  # it has a device of its own


class PlannedOrder(NamedTuple):
    order: DraftOrder
    length: int  # that is expected; an order that may stop early allows more
    lag: int
    num_expected: float  # of those tokens, to be accepted


class OrderPlanner:
    def __init__(
        self, planner: Planner, history: AcceptanceHistory, traits: DrafterTraits, lag: Lag
    ) -> None:
        self.traits = traits
        self._planner = planner
        self._sizer = OrderSizer(planner)
        self._history = history
        self._lag = lag
        self._probe_credit_s = 0.0

    def plan(
        self,
        requests: Sequence[Request],
        load: Load,
        host_chances: Mapping[Request, Sequence[float]],
        exposed: float = 1.0,
    ) -> dict[Request, PlannedOrder]:
        """`exposed` is the share of drafting that the target would have to wait for."""
        requests, candidates = self._candidates(requests, host_chances)
        if not any(candidate.chance for candidate in candidates):
            return {}
        lengths, min_gains = self._sizer.size(candidates, load, exposed)
        if not any(lengths):
            lengths, min_gains = self._probe(requests, candidates, load), []
        planned = {}
        for request, candidate, length in zip(requests, candidates, lengths, strict=True):
            if length:
                order = self._order(request, candidate, length, min_gains)
                num_expected = expected_accepted([candidate.chance] * length)
                planned[request] = PlannedOrder(order, length, candidate.lag, num_expected)
                self._probe_credit_s = 0.0
        return planned

    def would_use(self, running: Sequence[Request], load: Load, exposed: float) -> set[Request]:
        """Those that the drafter would serve, if all of these were decoding now."""
        requests, candidates = self._candidates(running, {})
        lengths = self._sizer.size(candidates, load, exposed).lengths if requests else []
        return {request for request, length in zip(requests, lengths, strict=True) if length}

    def note_time(self, seconds: float) -> None:
        self._probe_credit_s += _PROBE_SHARE * seconds

    def _candidates(
        self, requests: Sequence[Request], host_chances: Mapping[Request, Sequence[float]]
    ) -> tuple[list[Request], list[Candidate]]:
        chosen, candidates = [], []
        for request in requests:
            if limit := draft_limit(request):
                proposers, num_tokens, _ = request.job.speculation
                lag = self._lag(request) if self.traits.name in proposers else None
                chosen.append(request)
                candidates.append(
                    Candidate(
                        min(limit, self.traits.max_depth or limit),
                        num_tokens is not None,
                        host_chances.get(request, ())[:limit],
                        0.0 if lag is None else self._history.drafter_chance(request),
                        lag or 0,
                        self._history.remaining(request),
                    )
                )
        return chosen, candidates

    def _order(
        self, request: Request, candidate: Candidate, length: int, min_gains: list[float]
    ) -> DraftOrder:
        if candidate.fixed or not min_gains or self.traits.rejection or not self.traits.stops_early:
            return DraftOrder(request.seq_id, length)
        # It may go further than its average would justify, since it stops when it is unsure.
        min_survivals = [gain / candidate.chance for gain in min_gains[1 : candidate.limit]]
        chances = list(self._history.calibration(request).table)
        return DraftOrder(request.seq_id, 1 + len(min_survivals), min_survivals, chances)

    def _probe(self, requests: list[Request], candidates: list[Candidate], load: Load) -> list[int]:
        """Now and then, order one short draft, to see whether the drafter has become useful."""
        planner, lengths = self._planner, [0] * len(requests)
        able = [index for index, candidate in enumerate(candidates) if candidate.chance]
        index = min(able, key=lambda index: candidates[index].lag)
        length = min(_PROBE_LEN, candidates[index].limit)
        seconds = planner.drafting_seconds([length], load)
        seconds += float(planner.reading_seconds([candidates[index].lag])[0])
        seconds += float(planner.verify_seconds(load, 1) - planner.verify_seconds(load))
        if seconds > self._probe_credit_s:
            return lengths
        self._probe_credit_s = 0.0
        best_case = [
            each._replace(chance=each.chance and _BEST_PROBE_CHANCE) for each in candidates
        ]
        # If even a good drafter would not pay under this load, a probe could change nothing.
        if self._sizer.size(best_case, load).lengths[index]:
            self._history.decay(requests[index])
            lengths[index] = length
        return lengths
