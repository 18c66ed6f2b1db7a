"""The engine's client of the draft model's actors. Decoding goes on if one is late or lost."""

import logging
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from itertools import takewhile

from specray.engine.request import Request
from specray.protocol.drafts import Draft, DraftOrder
from specray.protocol.executor import Executor
from specray.protocol.plans import DraftPlan, Result
from specray.speculation.calibration import HitRate

logger = logging.getLogger(__name__)

DraftExecutor = Executor[DraftPlan, Result]
Orders = Mapping[Request, DraftOrder]
_MAX_DIGESTS = 1 << 16


class DraftModelClient:
    def __init__(self, max_model_len: int, block_size: int) -> None:
        self.hit_rate = 0.5
        self.num_hits = self.num_misses = 0  # of drafting ahead
        self.links: dict[int, Link] = {}
        self._max_model_len = max_model_len
        self._block_size = block_size
        self._hits = HitRate(memory=100, prior_weight=4)
        self._asked: list[Link] = []  # by the latest `order`
        self._deadline = 0.0

    @property
    def is_busy(self) -> bool:
        return any(link.is_busy for link in self.links.values())

    def attach(self, index: int, executor: DraftExecutor, num_cache_tokens: int = 1 << 20) -> None:
        """Add a drafter that knows no request, or replace one. Any thread may call this."""
        self.links = {**self.links, index: Link(executor, self._block_size, num_cache_tokens)}

    def lag(self, request: Request) -> int | None:
        """Tokens that a drafter would have to read first; None if none can serve the request."""
        known = [link.count_known(request) for link in self.links.values() if link.alive]
        if not known or request.certain_len >= self._max_model_len:
            return None
        return request.certain_len - max(known)

    def collect_earlier(self, requests: Sequence[Request], timeout_s: float) -> list[Draft]:
        """The drafts that were made ahead, or came late, and fit what has been committed since."""
        deadline, drafts, prepared = time.monotonic() + timeout_s, list[Draft](), set()
        for link in self.links.values():
            seq_ids, link.ahead_for = link.ahead_for, set()
            prepared |= seq_ids
            drafts += link.collect(deadline) if seq_ids else link.poll()
        if not drafts and not prepared:
            return []
        usable = _usable(drafts, requests)
        for seq_id in prepared.intersection(request.seq_id for request in requests):
            self._hits.add(seq_id in usable)
            self.num_hits += seq_id in usable
            self.num_misses += seq_id not in usable
        self.hit_rate = self._hits.estimate(0.5)
        return list(usable.values())

    def order(self, orders: Orders, timeout_s: float) -> None:
        """`collect` then waits for the drafts, until `timeout_s` from now."""
        self._deadline, self._asked = time.monotonic() + timeout_s, []
        for link, share in self._share_out(orders).items():
            link.collect(self._deadline)  # it may still be reading a prompt
            if link.send(share):
                self._asked.append(link)

    def collect(self, requests: Sequence[Request]) -> list[Draft]:
        drafts = [draft for link in self._asked for draft in link.collect(self._deadline)]
        return list(_usable(drafts, requests).values())

    def send(self, orders: Orders, num_branches: int = 0) -> None:
        """Orders that nobody waits for: a prompt to read, or drafts to make ahead."""
        for link, share in self._share_out(orders, num_extra=bool(num_branches)).items():
            link.poll()
            if link.send(share, num_branches) and num_branches:
                link.ahead_for = {request.seq_id for request in share}

    def release(self, seq_ids: Sequence[int]) -> None:
        for link in self.links.values():
            link.release(seq_ids)

    def _share_out(
        self, orders: Orders, num_extra: int = 0
    ) -> dict["Link", dict[Request, DraftOrder]]:
        """A request stays with the drafter that has its KV; a new one takes the least busy."""
        links = [link for link in self.links.values() if link.alive]
        shares: dict[Link, dict[Request, DraftOrder]] = {link: {} for link in links}
        for request, order in orders.items():
            room = self._max_model_len - len(request.token_ids) - len(order.assumed) - num_extra
            if not links or room <= 0:
                continue
            for link in links:
                if request.seq_id in link.num_sent:
                    break
            else:
                link = min(links, key=lambda link: (link.late, len(link.num_sent)))
                link.num_sent[request.seq_id] = 0
            shares[link][request] = order.at_most(room)
        return {link: share for link, share in shares.items() if share}


class Link:
    """One drafter. It gets one plan at a time, so that a slow one builds up no queue."""

    def __init__(self, executor: DraftExecutor, block_size: int, num_cache_tokens: int) -> None:
        self.executor = executor
        self.alive = True
        self.late = False  # it missed a deadline, and is not waited for until it answers
        self.num_sent: dict[int, int] = {}  # tokens, by seq_id
        self.ahead_for: set[int] = set()  # the seq_ids that its pending plan drafts ahead for
        self._block_size = block_size
        self._digests: OrderedDict[bytes, None] = OrderedDict()  # of the blocks that it was sent
        # Twice what its cache holds, since the cache keeps the blocks that are used again.
        self._max_digests = min(_MAX_DIGESTS, 2 * num_cache_tokens // block_size)
        self._pending: Future[Result] | None = None

    @property
    def is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def count_known(self, request: Request) -> int:
        """The request's tokens that this drafter has been sent, or probably has cached."""
        if num_sent := self.num_sent.get(request.seq_id):
            return num_sent
        digests = request.blocks.digests
        num_blocks = bisect_left(digests, True, key=lambda digest: digest not in self._digests)
        return min(num_blocks * self._block_size, len(request.token_ids) - 1)

    def send(self, share: Orders, num_branches: int = 0) -> bool:
        if self._pending or not self.alive:
            return False
        admitted, committed = [], []
        for request in share:
            if num_sent := self.num_sent[request.seq_id]:
                committed.append((request.seq_id, request.token_ids[num_sent:]))
            else:
                admitted.append(request.admission())
            self.num_sent[request.seq_id] = len(request.token_ids)
        plan = DraftPlan((), admitted, committed, list(share.values()), num_branches)
        self._pending = self.executor.submit(plan)
        for request in share:
            self._note_digests(request.blocks.digests)
        return True

    def release(self, seq_ids: Sequence[int]) -> None:
        """Sent at once, even to a busy drafter: an idle engine has no later plan to carry it."""
        known = [seq_id for seq_id in seq_ids if self.num_sent.pop(seq_id, 0)]
        if known and self.alive:
            self.executor.submit(DraftPlan(known))

    def poll(self) -> Sequence[Draft]:
        return self.collect(0) if self._pending and self._pending.done() else ()

    def collect(self, deadline: float) -> Sequence[Draft]:
        if self._pending is None:
            return ()
        drafts: Sequence[Draft] = ()
        try:
            drafts = self._pending.result(0 if self.late else deadline - time.monotonic()).drafts
        except TimeoutError:
            self.late = True
            return ()
        except Exception as error:
            logger.warning("Decoding goes on without a drafter, which failed: %r", error)
            self.alive = False
        self._pending, self.late = None, False
        return drafts

    def _note_digests(self, digests: list[bytes]) -> None:
        for digest in list(takewhile(lambda each: each not in self._digests, reversed(digests))):
            self._digests[digest] = None
        while len(self._digests) > self._max_digests:
            self._digests.popitem(last=False)


def _usable(drafts: Sequence[Draft], requests: Sequence[Request]) -> dict[int, Draft]:
    by_seq_id = {request.seq_id: request for request in requests}
    return {
        draft.seq_id: rest
        for draft in drafts
        if (request := by_seq_id.get(draft.seq_id)) and (rest := draft.after(request.token_ids))
    }
