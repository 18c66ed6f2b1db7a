"""Makes one draft for each request of a step, and chooses how much of it the target verifies."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specray.engine.request import Request
from specray.engine.speculator import Load, Proposal
from specray.protocol.drafts import MAX_NODES, Draft
from specray.protocol.trees import find_survivals, merge
from specray.speculation.history import AcceptanceHistory
from specray.speculation.planner import Planner
from specray.speculation.proposers.base import HostProposer
from specray.speculation.proposers.lookup import LookupProposer

MAX_AUTO_LEN = 16  # of one proposer's longest path
_MIN_CONTINUED = 0.1  # the survival that a drafter's chain needs, for the host to carry it on


class HostDraft(NamedTuple):
    """A request's best draft from the host. It is longer than a step can verify, so that its end
    shows what the next step's would be, before that is looked up."""

    draft: Draft
    chances: list[float]

    def chances_after(self, request: Request) -> list[float]:
        """Of the tokens that are left, if all those committed since were as it had guessed."""
        since = request.token_ids[self.draft.position :]
        return self.chances[len(since) :] if self.draft.token_ids[: len(since)] == since else []


class _Offer(NamedTuple):
    """What one proposer, or several together, can give a request."""

    draft: Draft  # whose confidences are chances
    survivals: Sequence[float]  # of the nodes that can be verified
    is_from_host: bool = False
    is_on_device: bool = False  # the ranks hold it already


@dataclass(slots=True)
class _Choice:
    request: Request
    limit: int
    is_fixed: bool  # its length is not the planner's to cut
    merges: bool  # it gets all its offers as one draft, and not only the best
    offers: list[_Offer]
    num_on_device: int = 0  # nodes that the ranks' head will have drafted, unseen so far


def draft_limit(request: Request) -> int:
    """The longest chain that the request allows."""
    proposers, num_tokens, _ = request.job.speculation
    if not proposers:
        return 0
    return max(0, min(MAX_AUTO_LEN if num_tokens is None else num_tokens, request.max_draft_len))


class DraftSelector:
    """In each step: `begin`, then the drafter's drafts, if any, and then `select`."""

    def __init__(
        self,
        planner: Planner,
        history: AcceptanceHistory,
        proposers: Mapping[str, HostProposer],
        num_proposed: Counter[tuple[str, str]],
    ) -> None:
        self.proposers = proposers
        self.host_drafts: dict[Request, HostDraft] = {}  # of the latest step
        self.merges = True
        self._planner = planner
        self._history = history
        self._num_proposed = num_proposed
        self._choices: dict[int, _Choice] = {}  # by seq_id
        self._verified: list[tuple[_Offer | None, int]] = []  # with the number of nodes
        self._prices: list[float] = []

    def begin(self, decoding: list[Request], load: Load) -> None:
        """Ask the host's proposers, and price the step. A drafter may be working meanwhile."""
        self._choices, self.host_drafts = {}, {}
        for request in decoding:
            if limit := draft_limit(request):
                is_fixed = request.job.speculation.num_tokens is not None
                # While a plan is in flight, it is not known where its tokens will end.
                merges = self.merges and not is_fixed and not request.num_placeholders
                self._choices[request.seq_id] = _Choice(request, limit, is_fixed, merges, [])
                self._ask_host(self._choices[request.seq_id])
        choices = self._choices.values()
        if not all(choice.is_fixed for choice in choices):
            most = MAX_NODES + sum(choice.limit for choice in choices)
            self._prices = self._planner.price_drafts(load, most)

    def offer(self, drafts: Sequence[Draft], rejection: bool, is_on_device: bool = False) -> None:
        """A drafter's drafts. `is_on_device` says that the ranks have them already."""
        for draft in drafts:
            if not (choice := self._choices.get(draft.seq_id)):
                continue
            request = choice.request
            if rejection:  # choosing between drafts by what they hold would bias that rule
                choice.offers, choice.merges = [], False
                choice.is_fixed |= bool(draft.distributions)
            chances = self._rate(request, draft)
            most = choice.limit if choice.is_fixed else request.max_draft_len
            survivals = find_survivals(draft, chances[:most])
            draft = draft._replace(confidences=chances)
            choice.offers.append(_Offer(draft, survivals, False, is_on_device))
            if choice.merges:
                self._carry_on(choice, draft.as_chain())

    def offer_in_flight(self, seq_id: int, num_nodes: int, num_expected: float) -> None:
        """A draft that the head will make in the step in flight. It was sized when ordered."""
        if choice := self._choices.get(seq_id):
            choice.num_on_device = count = min(num_nodes, choice.request.max_draft_len)
            unseen = Draft(seq_id, 0, [])
            choice.offers.append(_Offer(unseen, [num_expected / count] * count, False, True))

    def select(self, load: Load, spent_s: float) -> dict[Request, Proposal]:
        choices = self._choices.values()
        offers = [self._combine(choice) if choice.offers else None for choice in choices]
        survivals = [offer.survivals if offer else () for offer in offers]
        fixed = [
            choice.is_fixed or bool(choice.num_on_device and offer and offer.is_on_device)
            for choice, offer in zip(choices, offers, strict=True)
        ]
        lengths = self._planner.choose_lengths(survivals, fixed, load, self._prices, spent_s)
        self._verified = list(zip(offers, lengths, strict=True))
        proposals: dict[Request, Proposal] = {}
        for choice, (offer, length) in zip(choices, self._verified, strict=True):
            if choice.num_on_device and self.merges and not choice.is_fixed:
                # The ranks merge the host's draft with their head's tree.
                from_host = _best([each for each in choice.offers if each.is_from_host])
                draft = from_host.draft if from_host else None
            else:
                draft = offer.draft if offer and length and not offer.is_on_device else None
            if num_nodes := max(length, choice.num_on_device):
                proposals[choice.request] = num_nodes, draft
        return proposals

    def share_lost_by_overlap(self) -> float:
        """The share of the latest step's tokens that would be lost if the host's drafts were made
        one step early. Each would then have to guess one more token before its first."""
        total, lost = 1.0 * len(self._verified), 0.0
        for offer, length in self._verified:
            if offer and length:
                gain = sum(offer.survivals[:length])
                total += gain
                lost += gain * (1 - offer.survivals[0]) * offer.is_from_host
        return lost / total if total else 0.0

    def _ask_host(self, choice: _Choice) -> None:
        request, limit = choice.request, choice.limit
        # With a plan in flight, a draft starts with guesses at what that plan will commit.
        first = request.num_placeholders
        length = first + request.num_unverified + 2 * limit + 1
        most_expected = -1.0
        for name in request.job.speculation.proposers:
            if name in self.proposers and (draft := self.proposers[name].propose(request, length)):
                chances = self._rate(request, draft)
                _rule_out_unforced(request, draft, chances)
                survivals = find_survivals(draft, chances[first : first + limit])
                self._history.add(request, draft)
                self._num_proposed[request.job.speculation.profile, name] += len(survivals)
                draft = draft._replace(confidences=chances)
                choice.offers.append(
                    _Offer(draft if first else draft.first(limit), survivals, True)
                )
                if sum(survivals) > most_expected:
                    self.host_drafts[request] = HostDraft(draft, chances)
                    most_expected = sum(survivals)

    def _carry_on(self, choice: _Choice, chain: Draft) -> None:
        """Have lookup go on from the end of a drafter's chain, unless a draft does so already."""
        request, size, lookup = choice.request, len(chain.token_ids), self.proposers.get("lookup")
        if (
            not isinstance(lookup, LookupProposer)
            or "lookup" not in request.job.speculation.proposers
        ):
            return
        if find_survivals(chain, chain.confidences)[-1] < _MIN_CONTINUED:
            return
        drafts = (offer.draft for offer in choice.offers if offer.is_from_host)
        if any(draft.token_ids[:size] == chain.token_ids for draft in drafts):
            return
        if rest := lookup.propose_after(request, chain.token_ids, choice.limit):
            self._history.add(request, rest, chain.token_ids)
            self._num_proposed[request.job.speculation.profile, "lookup"] += len(rest.token_ids)
            # Lookup is no witness to the chain itself, so it gives those tokens no chance.
            chances = [0.0] * size + self._rate(request, rest)
            draft = Draft(*chain[:2], chain.token_ids + rest.token_ids, chances, "lookup")
            choice.offers.append(_Offer(draft, (), True))

    def _rate(self, request: Request, draft: Draft) -> list[float]:
        """Verifying a stop token gains nothing: the target samples it, and nothing follows it."""
        chances, stops = self._history.chances(request, draft), request.job.sampling.stop_token_ids
        if set(stops).isdisjoint(draft.token_ids):
            return chances
        return [0.0 if t in stops else c for t, c in zip(draft.token_ids, chances, strict=True)]

    def _combine(self, choice: _Choice) -> _Offer | None:
        best = _best(choice.offers)
        if not (best and choice.merges and len(choice.offers) > 1):
            return best
        draft = merge([offer.draft for offer in choice.offers])
        if not self._planner.verifies_trees:
            draft = draft.as_chain()
        survivals = find_survivals(draft, draft.confidences[: choice.request.max_draft_len])
        return _Offer(draft, survivals, best.is_from_host)


def _rule_out_unforced(request: Request, chain: Draft, chances: list[float]) -> None:
    """A chain has no chance from where it leaves the tokens that the grammar forces."""
    for node, (token, forced) in enumerate(zip(chain.token_ids, request.forced, strict=False)):
        if token != forced:
            chances[node] = 0.0
            return


def _best(offers: list[_Offer]) -> _Offer | None:
    return max(offers, key=lambda offer: sum(offer.survivals), default=None)
