"""Chooses a proposer and a draft length for each request."""

from collections.abc import Mapping
from typing import Protocol

from specray.engine.messages import Draft
from specray.engine.request import Request

DEFAULT_NUM_TOKENS = 4


class Proposer(Protocol):
    def propose(self, lengths: Mapping[Request, int], last_resort: set[Request]) -> list[Draft]:
        """At most one draft for each request, from its last committed token on. Never raises.

        Requests outside `last_resort` have another proposer to turn to, so deserve no weak guess.
        """

    def prefill(self, requests: list[Request]) -> None:
        """The target has begun on these prompts; a proposer may do likewise, without waiting."""

    def release(self, leases: list[int]) -> None: ...


class Speculator:
    def __init__(self, proposers: Mapping[str, Proposer]) -> None:
        self._proposers = proposers  # the cheapest first

    def may_draft(self, request: Request) -> bool:
        speculation = request.job.speculation
        return bool(speculation.proposers) and speculation.num_tokens != 0

    def propose(self, requests: list[Request]) -> list[Draft]:
        lengths = {
            request: min(
                request.job.speculation.num_tokens or DEFAULT_NUM_TOKENS, request.max_draft_len
            )
            for request in requests
            if self.may_draft(request) and request.max_draft_len > 0
        }
        drafts: dict[int, Draft] = {}
        later = set(self._proposers)
        for name, proposer in self._proposers.items():
            later.remove(name)
            asking = {
                request: length
                for request, length in lengths.items()
                if name in request.job.speculation.proposers and request.lease not in drafts
            }
            if asking:
                last = {each for each in asking if later.isdisjoint(each.job.speculation.proposers)}
                drafts |= {draft.lease: draft for draft in proposer.propose(asking, last)}
        return list(drafts.values())

    def prefill(self, requests: list[Request]) -> None:
        requests = [each for each in requests if self.may_draft(each) and each.max_draft_len > 0]
        for name, proposer in self._proposers.items():
            proposer.prefill([each for each in requests if name in each.job.speculation.proposers])

    def release(self, leases: list[int]) -> None:
        for proposer in self._proposers.values():
            proposer.release(leases)
