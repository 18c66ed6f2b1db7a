"""The engine's side of the draft model: it orders drafts, and outlives any drafter."""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future

from specray.engine.messages import Admission, Draft, DraftOrder, DraftPlan, Executor
from specray.engine.request import Request

logger = logging.getLogger(__name__)

DraftExecutor = Executor[DraftPlan, list[Draft]]


class DraftModelProposer:
    def __init__(self, max_model_len: int, timeout_s: float = 5.0) -> None:
        self._max_model_len = max_model_len
        self._timeout_s = timeout_s
        self._links: dict[int, _Link] = {}

    def attach(self, index: int, executor: DraftExecutor) -> None:
        """Add a drafter that knows no request, or replace one. Any thread may call this."""
        self._links = {**self._links, index: _Link(executor)}

    def propose(self, lengths: Mapping[Request, int], last_resort: set[Request]) -> list[Draft]:
        deadline = time.monotonic() + self._timeout_s
        drafts: list[Draft] = []
        asked = []
        for link, share in self._share_out(lengths).items():
            drafts += link.collect(deadline)  # a prefill, or drafts that came too late
            if link.send(share):
                asked.append(link)
        for link in asked:
            drafts += link.collect(deadline)
        requests = {request.lease: request for request in lengths}
        usable = {
            draft.lease: rest.first(lengths[request])
            for draft in drafts
            if (request := requests.get(draft.lease)) and (rest := _remainder(draft, request))
        }
        return list(usable.values())

    def prefill(self, requests: list[Request]) -> None:
        for link, share in self._share_out(dict.fromkeys(requests, 0)).items():
            link.poll()
            link.send(share)

    def release(self, leases: list[int]) -> None:
        for link in self._links.values():
            link.release(leases)

    def _share_out(self, lengths: Mapping[Request, int]) -> dict["_Link", dict[Request, int]]:
        """A request stays with the drafter that has its KV; a new one takes the least busy."""
        links = [link for link in self._links.values() if link.alive]
        shares: dict[_Link, dict[Request, int]] = {}
        for request, length in lengths.items():
            room = self._max_model_len - len(request.token_ids)
            if not links or room <= 0:
                continue
            link = next((link for link in links if request.lease in link.num_sent), None)
            if link is None:
                link = min(links, key=lambda link: (link.late, len(link.num_sent)))
                link.num_sent[request.lease] = 0
            shares.setdefault(link, {})[request] = min(length, room)
        return shares


class _Link:
    """One drafter. It gets one plan at a time, so that a slow one builds up no queue."""

    def __init__(self, executor: DraftExecutor) -> None:
        self.alive = True
        self.late = False  # it missed a deadline, and is not waited for until it answers
        self.num_sent: dict[int, int] = {}  # by lease
        self._executor = executor
        self._pending: Future[list[Draft]] | None = None

    def send(self, lengths: Mapping[Request, int]) -> bool:
        if self._pending or not self.alive:
            return False
        admitted: list[Admission] = []
        orders = []
        for request, length in lengths.items():
            num_sent = self.num_sent[request.lease]
            if not num_sent:
                admitted.append(request.admission())
            new_token_ids = request.token_ids[num_sent:] if num_sent else []
            orders.append(DraftOrder(request.lease, new_token_ids, length))
            self.num_sent[request.lease] = len(request.token_ids)
        self._pending = self._executor.submit(DraftPlan([], admitted, orders))
        return True

    def release(self, leases: list[int]) -> None:
        """Sent at once, even to a busy drafter: an idle engine has no later plan to carry it."""
        known = [lease for lease in leases if self.num_sent.pop(lease, 0)]
        if known and self.alive:
            self._executor.submit(DraftPlan(known, [], []))

    def poll(self) -> list[Draft]:
        return self.collect(0) if self._pending and self._pending.done() else []

    def collect(self, deadline: float) -> list[Draft]:
        if self._pending is None:
            return []
        drafts = []
        try:
            drafts = self._pending.result(0 if self.late else deadline - time.monotonic())
        except TimeoutError:
            self.late = True
            return []
        except Exception as error:
            logger.warning("Decoding goes on without a drafter, which failed: %r", error)
            self.alive = False
        self._pending, self.late = None, False
        return drafts


def _remainder(draft: Draft, request: Request) -> Draft | None:
    """What is left of a draft after the tokens committed since it was ordered."""
    since = request.token_ids[draft.position :]
    if not since:
        return draft
    # Under `rejection`, a draft is exact only for the step that it was sampled for.
    if draft.distributions or draft.token_ids[:-1][: len(since)] != since:
        return None
    return Draft(draft.lease, len(request.token_ids), draft.token_ids[len(since) :])
