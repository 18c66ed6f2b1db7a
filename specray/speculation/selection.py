"""Chooses one draft for each request of a step, and how much of it the target verifies."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specray.engine.request import Request
from specray.engine.speculator import Load, Proposal
from specray.protocol.drafts import Draft
from specray.speculation.history import AcceptanceHistory
from specray.speculation.planner import Planner, expected_accepted
from specray.speculation.proposers.base import HostProposer

MAX_AUTO_LEN = 16


class HostDraft(NamedTuple):
    """A request's best draft from the host. It is longer than a step can verify, so that its end
    shows what the next step's would be, before that is looked up."""

    draft: Draft
    chances: list[float]

    def chances_after(self, request: Request) -> list[float]:
        """Of the tokens that are left, if all those committed since were as it had guessed."""
        since = request.token_ids[self.draft.position :]
        return self.chances[len(since) :] if self.draft.token_ids[: len(since)] == since else []


@dataclass(slots=True)
class _Choice:
    """The best draft so far for one request."""

    request: Request
    limit: int
    is_fixed: bool  # its length is not the planner's to cut
    draft: Draft | None = None  # None if the ranks hold it
    chances: Sequence[float] = ()
    is_from_host: bool = False
    num_on_device: int = 0  # tokens that the ranks' head will have drafted, unseen so far


def draft_limit(request: Request) -> int:
    """The longest draft that the request allows."""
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
        self._planner = planner
        self._history = history
        self._num_proposed = num_proposed
        self._choices: dict[int, _Choice] = {}  # by seq_id
        self._is_all_fixed = True
        self._lengths: list[int] = []
        self._prices: list[float] = []

    def begin(self, decoding: list[Request], load: Load) -> None:
        """Ask the host's proposers, and price the step. A drafter may be working meanwhile."""
        self._choices, self.host_drafts = {}, {}
        for request in decoding:
            if limit := draft_limit(request):
                is_fixed = request.job.speculation.num_tokens is not None
                self._choices[request.seq_id] = choice = _Choice(request, limit, is_fixed)
                self._ask_host(choice)
        choices = self._choices.values()
        self._is_all_fixed = all(choice.is_fixed for choice in choices)
        if not self._is_all_fixed:
            self._prices = self._planner.price_drafts(load, sum(each.limit for each in choices))

    def offer(self, drafts: Sequence[Draft], rejection: bool, is_on_device: bool = False) -> None:
        """A drafter's drafts. `is_on_device` says that the ranks have them already."""
        for draft in drafts:
            if not (choice := self._choices.get(draft.seq_id)):
                continue
            if self._is_all_fixed and not choice.chances:  # only its length matters
                chances = [1.0] * min(len(draft.token_ids), choice.limit)
            else:
                chances = self._history.chances(choice.request, draft)[: choice.limit]
            # Choosing between drafts by what they hold would bias the `rejection` rule.
            if rejection or not choice.chances or _is_better(chances, choice.chances):
                choice.draft, choice.chances = None if is_on_device else draft, chances
                choice.is_from_host = False
                choice.is_fixed |= bool(draft.distributions)

    def offer_in_flight(self, seq_id: int, num_tokens: int) -> None:
        """A draft that the head will make in the step in flight. It was sized when ordered."""
        if choice := self._choices.get(seq_id):
            choice.num_on_device = min(num_tokens, choice.limit)
            chances = [self._history.drafter_chance(choice.request)] * choice.num_on_device
            if not _is_better(choice.chances, chances):
                choice.draft, choice.chances = None, chances
                choice.is_from_host, choice.is_fixed = False, True

    def select(self, load: Load, spent_s: float) -> dict[Request, Proposal]:
        choices = self._choices.values()
        chances, fixed = [each.chances for each in choices], [each.is_fixed for each in choices]
        self._lengths = self._planner.choose_lengths(chances, fixed, load, self._prices, spent_s)
        return {
            choice.request: (max(length, choice.num_on_device), choice.draft if length else None)
            for choice, length in zip(choices, self._lengths, strict=True)
            if length or choice.num_on_device
        }

    def share_lost_by_overlap(self) -> float:
        """The share of the latest step's tokens that would be lost if the host's drafts were made
        one step early. Each would then have to guess one more token before its first."""
        total, lost = 1.0 * len(self._choices), 0.0
        for choice, length in zip(self._choices.values(), self._lengths, strict=True):
            gain = expected_accepted(choice.chances[:length])
            total += gain
            if choice.is_from_host and gain:
                lost += gain * (1 - choice.chances[0])
        return lost / total if total else 0.0

    def _ask_host(self, choice: _Choice) -> None:
        request, limit = choice.request, choice.limit
        # With a plan in flight, a draft starts with guesses at what that plan will commit.
        first = request.num_placeholders
        length = first + request.num_unverified + 2 * limit + 1
        for name in request.job.speculation.proposers:
            if name in self.proposers and (draft := self.proposers[name].propose(request, length)):
                all_chances = self._history.chances(request, draft)
                chances = all_chances[first : first + limit]
                self._history.add(request, draft)
                self._num_proposed[request.job.speculation.profile, draft.proposer] += len(chances)
                if not choice.chances or _is_better(chances, choice.chances):
                    choice.draft, choice.chances, choice.is_from_host = draft, chances, True
                    self.host_drafts[request] = HostDraft(draft, all_chances)


def _is_better(chances: Sequence[float], others: Sequence[float]) -> bool:
    return expected_accepted(chances) > expected_accepted(others)
