"""The engine's side of the draft model: it orders drafts, and outlives any drafter."""

import logging
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from itertools import takewhile

from specray.engine.calibration import Tally
from specray.engine.messages import Admission, Draft, DraftOrder, DraftPlan, Executor
from specray.engine.proposers import ModelProposer, Order
from specray.engine.request import Request

logger = logging.getLogger(__name__)

DraftExecutor = Executor[DraftPlan, list[Draft]]
_MAX_SEEN = 1 << 16


class DraftModelProposer(ModelProposer):
    name = "draft"

    def __init__(self, max_model_len: int, block_size: int) -> None:
        self.hit_rate = 0.5
        self.num_hits = self.num_misses = 0  # of drafting ahead
        self.links: dict[int, Link] = {}
        self._max_model_len = max_model_len
        self._block_size = block_size
        self._hits = Tally(memory=100, prior_weight=4)

    def attach(self, index: int, executor: DraftExecutor) -> None:
        """Add a drafter that knows no request, or replace one. Any thread may call this."""
        self.links = {**self.links, index: Link(executor, self._block_size)}

    def lag(self, request: Request) -> int | None:
        links = [link for link in self.links.values() if link.alive]
        if not links or len(request.token_ids) >= self._max_model_len:
            return None
        return len(request.token_ids) - max(link.count_known(request) for link in links)

    def collect(self, requests: Sequence[Request], timeout_s: float) -> list[Draft]:
        deadline, drafts, prepared = time.monotonic() + timeout_s, [], set()
        for link in self.links.values():
            leases, link.ahead_for = link.ahead_for, set()
            prepared |= leases
            drafts += link.collect(deadline) if leases else link.poll()
        usable = _usable(drafts, requests)
        for lease in prepared.intersection(request.lease for request in requests):
            self._hits.add(lease in usable)
            self.num_hits += lease in usable
            self.num_misses += lease not in usable
        self.hit_rate = self._hits.share(0.5)
        return list(usable.values())

    def propose(self, orders: Mapping[Request, Order], timeout_s: float) -> list[Draft]:
        deadline, asked = time.monotonic() + timeout_s, []
        for link, share in self._share_out(orders).items():
            link.collect(deadline)  # it may still be reading a prompt
            if link.send(share):
                asked.append(link)
        drafts = [draft for link in asked for draft in link.collect(deadline)]
        return list(_usable(drafts, list(orders)).values())

    def send(self, orders: Mapping[Request, Order], num_branches: int = 0) -> None:
        for link, share in self._share_out(orders).items():
            link.poll()
            if link.send(share, num_branches) and num_branches:
                link.ahead_for = {request.lease for request in share}

    def release(self, leases: list[int]) -> None:
        for link in self.links.values():
            link.release(leases)

    def _share_out(self, orders: Mapping[Request, Order]) -> dict["Link", dict[Request, Order]]:
        """A request stays with the drafter that has its KV; a new one takes the least busy."""
        links = [link for link in self.links.values() if link.alive]
        shares: dict[Link, dict[Request, Order]] = {}
        for request, order in orders.items():
            assumed = 0 if order.assumed is None else len(order.assumed) + 1
            room = self._max_model_len - len(request.token_ids) - assumed
            if not links or room <= 0:
                continue
            link = next((link for link in links if request.lease in link.num_sent), None)
            if link is None:
                link = min(links, key=lambda link: (link.late, len(link.num_sent)))
                link.num_sent[request.lease] = 0
            if order.num_tokens > room:
                order = order._replace(num_tokens=room)
            shares.setdefault(link, {})[request] = order
        return shares


class Link:
    """One drafter. It gets one plan at a time, so that a slow one builds up no queue."""

    def __init__(self, executor: DraftExecutor, block_size: int) -> None:
        self.executor = executor
        self.alive = True
        self.late = False  # it missed a deadline, and is not waited for until it answers
        self.num_sent: dict[int, int] = {}  # by lease
        self.ahead_for: set[int] = set()  # the leases that its pending plan drafts ahead for
        self._block_size = block_size
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # digests of the blocks it was sent
        self._pending: Future[list[Draft]] | None = None

    def count_known(self, request: Request) -> int:
        """The request's tokens that this drafter has been sent, or probably has cached."""
        if num_sent := self.num_sent.get(request.lease):
            return num_sent
        digests = request.table.digests
        num_blocks = bisect_left(digests, True, key=lambda digest: digest not in self._seen)
        return min(num_blocks * self._block_size, len(request.token_ids) - 1)

    def send(self, share: Mapping[Request, Order], num_branches: int = 0) -> bool:
        if self._pending or not self.alive:
            return False
        admitted: list[Admission] = []
        orders = []
        for request, order in share.items():
            num_sent = self.num_sent[request.lease]
            if not num_sent:
                admitted.append(request.admission())
            new_token_ids = request.token_ids[num_sent:] if num_sent else []
            orders.append(DraftOrder(request.lease, new_token_ids, *order))
            self.num_sent[request.lease] = len(request.token_ids)
            self._note_seen(request.table.digests)
        self._pending = self.executor.submit(DraftPlan([], admitted, orders, num_branches))
        return True

    def release(self, leases: list[int]) -> None:
        """Sent at once, even to a busy drafter: an idle engine has no later plan to carry it."""
        known = [lease for lease in leases if self.num_sent.pop(lease, 0)]
        if known and self.alive:
            self.executor.submit(DraftPlan(known, [], []))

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

    def _note_seen(self, digests: list[bytes]) -> None:
        for digest in list(takewhile(lambda each: each not in self._seen, reversed(digests))):
            self._seen[digest] = None
        while len(self._seen) > _MAX_SEEN:
            self._seen.popitem(last=False)


def _usable(drafts: list[Draft], requests: Sequence[Request]) -> dict[int, Draft]:
    by_lease = {request.lease: request for request in requests}
    return {
        draft.lease: rest
        for draft in drafts
        if (request := by_lease.get(draft.lease)) and (rest := _remainder(draft, request))
    }


def _remainder(draft: Draft, request: Request) -> Draft | None:
    """What is left of a draft after the tokens committed since it was ordered."""
    since = request.token_ids[draft.position :]
    if not since:
        return draft
    # Under `rejection`, a draft is exact only for the step that it was sampled for.
    if draft.distributions or draft.token_ids[:-1][: len(since)] != since:
        return None
    rest = slice(len(since), None)
    return Draft(
        draft.lease, len(request.token_ids), draft.token_ids[rest], (), draft.confidences[rest]
    )
